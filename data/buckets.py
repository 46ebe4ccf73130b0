"""Batches of whole clips in few shapes with little padding.

An epoch is a row of slots, sorted from the longest clip to the shortest and cut into batches. Runs of slots form
buckets, each with one padded shape. Where a bucket ends inside a batch, that batch holds groups of several shapes, so
a rare long clip pads nothing but its own group. None of this depends on how much goes into memory at once.
"""

import math
from collections.abc import Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_SHAPES = 16
GROUP_COST = 200  # frames of padding that are worth one more group
TOKEN_PAIRS_PER_FRAME = 1500  # of attention, that take as much memory as a frame does
Integers = NDArray[np.int64]


class Shape(NamedTuple):
    rows: int
    frames: int
    tokens: int

    @property
    def size(self) -> int:
        """The memory that it takes, in frames."""
        return self.rows * (self.frames + self.tokens**2 // TOKEN_PAIRS_PER_FRAME)

    def micro_batch(self, max_rows: int | None, max_frames: int | None) -> "Shape":
        """The largest parts within both limits, or else single clips. They are equal where that costs little."""
        most = max(1, min(self.rows, max_rows or self.rows, (max_frames or self.size) * self.rows // self.size))
        equal = max(rows for rows in range(1, most + 1) if self.rows % rows == 0)
        return self._replace(rows=equal if 3 * equal >= 2 * most else -(-self.rows // -(-self.rows // most)))


class Group(NamedTuple):
    shape: Shape
    clips: list[int]
    positions: list[float]  # of the segments to decode, in [0, 1)


class Buckets:
    def __init__(self, frames: Integers, tokens: Integers, weights: NDArray[np.float64], batch_size: int) -> None:
        """Clips are drawn in proportion to `weights`. If those are equal, each comes at least once an epoch."""
        self.batch_size, self.steps_per_epoch = batch_size, -(-len(frames) // batch_size)
        slots = self.steps_per_epoch * batch_size
        self._order = np.argsort(-frames, kind="stable")
        # Each clip owns a stretch of [0, slots) as long as its weight, and slot k takes the owner of k + an offset.
        self._ends = np.cumsum(weights[self._order] * (slots / weights.sum())).round(6)[:-1]
        frames, tokens = frames[self._order], tokens[self._order]
        first = np.searchsorted(self._ends, np.arange(slots), "right")
        last = np.searchsorted(self._ends, np.arange(slots) + 1, "left")
        self._edges = _choose_edges(frames[first], batch_size)
        self.shapes = [
            Shape(
                math.gcd(batch_size, start, end),
                int(frames[first[start]]),
                int(max(tokens[first[start] : last[end - 1] + 1])),
            )
            for start, end in pairwise(self._edges)
        ]
        padded = np.diff(self._edges) @ [shape.frames for shape in self.shapes]
        self.padding = float(1 - np.average(frames, weights=weights[self._order]) * slots / padded)

    def batches(self, seed: int, first_epoch: int, first_batch: int) -> Iterator[list[Group]]:
        """All batches from that position on, without end: a function of the seed and the position alone."""
        for epoch in count(first_epoch):
            random = np.random.default_rng([seed, epoch])
            slots = np.arange(self._edges[-1])
            clips = self._order[np.searchsorted(self._ends, slots + random.uniform(1e-6, 1 - 1e-6), "right")]
            for start, end in pairwise(self._edges):
                random.shuffle(clips[start:end])
            positions = random.random(len(slots))
            for batch in random.permutation(self.steps_per_epoch)[first_batch if epoch == first_epoch else 0 :]:
                groups, slot = [], batch * self.batch_size
                while slot < (batch + 1) * self.batch_size:
                    shape = self.shapes[np.searchsorted(self._edges, slot, "right") - 1]
                    rows = slice(slot, slot := slot + shape.rows)
                    groups.append(Group(shape, clips[rows].tolist(), positions[rows].tolist()))
                yield groups


def dealt(groups: list[Group], share: slice) -> Iterator[Group]:
    """One rank's rows of a batch. They are dealt in turn, so that all ranks get the same mix of lengths."""
    first = share.start
    for shape, clips, positions in groups:
        if own := clips[first :: share.step]:
            yield Group(shape._replace(rows=len(own)), own, positions[first :: share.step])
        first = (first - shape.rows) % share.step


def _choose_edges(lengths: Integers, batch_size: int) -> list[int]:
    """Cut the falling `lengths` where padding and small groups cost least: a shortest path over likely places."""
    slots = len(lengths)
    by_length = np.searchsorted(-lengths, -np.geomspace(lengths[0], lengths[-1], 64))
    near = np.concatenate([np.arange(min(slots, 64)), np.linspace(0, slots, 64).astype(int), by_length])
    units = {1, *(batch_size // parts for parts in (1, 2, 3, 4, 8) if batch_size % parts == 0)}
    places = np.unique([near // unit * unit for unit in units])
    start, end = places[:-1, None], places[None]
    per_slot = lengths[start] + GROUP_COST / np.gcd(np.gcd(start, end), batch_size)
    costs = np.where(end > start, (end - start) * per_slot, np.inf)

    best, choices = np.where(places == 0, 0, np.inf), []
    for _ in range(MAX_SHAPES):  # best[i]: the least cost of covering the slots up to places[i]
        options = best[:-1, None] + costs
        choices.append(np.where(options.min(0) < best - 1e-3, options.argmin(0), np.arange(len(places))))
        best = np.minimum(best, options.min(0))
    path = [len(places) - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return sorted({int(places[index]) for index in path})
