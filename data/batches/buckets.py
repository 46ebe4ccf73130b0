"""Length bucketing: batches of whole clips with few distinct shapes and little padding.

An epoch has one slot for every clip that it draws. The slots are sorted from the longest clip to the shortest and cut
into batches. Consecutive slots form a bucket, whose clips are padded to one shape. Where a bucket ends inside a batch,
that batch consists of several groups with different shapes. A rare long clip therefore adds padding only to its own
group. The batches do not depend on the micro-batch size.
"""

import math
from collections.abc import Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.data.batches.shape import Shape

MAX_SHAPES = 16
GROUP_COST = 200  # the overhead of one more group in a batch, in frames of padding
CUDA_GROUP_COST = 10_000  # the same on CUDA, where each group launches thousands of kernels whatever its size
IntArray = NDArray[np.int64]


class Group(NamedTuple):
    shape: Shape
    clips: list[int]
    positions: list[float]  # where each clip's decoder segment starts, in [0, 1)


class Buckets:
    def __init__(
        self,
        frames: IntArray,
        tokens: IntArray,
        weights: NDArray[np.float64],
        batch_size: int,
        group_cost: int = GROUP_COST,
    ) -> None:
        """Clips are drawn in proportion to `weights`. With equal weights, every epoch has each clip at least once."""
        self.batch_size = batch_size
        self.steps_per_epoch = math.ceil(len(frames) / batch_size)
        slots = self.steps_per_epoch * batch_size
        self._order = np.argsort(-frames, kind="stable")
        # Systematic sampling: each clip gets an interval of [0, slots) in proportion to its weight, and slot k
        # takes the clip whose interval contains k + offset. The offset is drawn once per epoch.
        self._ends = np.cumsum(weights[self._order] * (slots / weights.sum())).round(6)[:-1]
        frames, tokens = frames[self._order], tokens[self._order]
        first = np.searchsorted(self._ends, np.arange(slots), "right")
        last = np.searchsorted(self._ends, np.arange(slots) + 1, "left")
        self._edges = _choose_edges(frames[first], batch_size, group_cost)
        self.shapes: list[Shape] = []
        for start, end in pairwise(self._edges):
            most_tokens = tokens[first[start] : last[end - 1] + 1].max()
            self.shapes.append(Shape(math.gcd(batch_size, start, end), int(frames[first[start]]), int(most_tokens)))
        padded = np.repeat([shape.frames for shape in self.shapes], np.diff(self._edges))
        self.longest_batch = padded[:batch_size].copy()  # the frames of each of its clips
        self.padding = float(1 - np.average(frames, weights=weights[self._order]) * slots / padded.sum())

    def batches(self, seed: int, first_epoch: int, first_batch: int) -> Iterator[list[Group]]:
        """Yield batches endlessly from the given position. They depend only on the seed and the position."""
        for epoch in count(first_epoch):
            random = np.random.default_rng([seed, epoch])
            slots = np.arange(self._edges[-1])
            clips = self._order[np.searchsorted(self._ends, slots + random.uniform(1e-6, 1 - 1e-6), "right")]
            for start, end in pairwise(self._edges):
                random.shuffle(clips[start:end])
            positions = random.random(len(slots))
            for batch in random.permutation(self.steps_per_epoch)[first_batch if epoch == first_epoch else 0 :]:
                groups = []
                slot = batch * self.batch_size
                while slot < (batch + 1) * self.batch_size:
                    shape = self.shapes[np.searchsorted(self._edges, slot, "right") - 1]
                    rows = slice(slot, slot + shape.rows)
                    slot = rows.stop
                    groups.append(Group(shape, clips[rows].tolist(), positions[rows].tolist()))
                yield groups


def shard(groups: list[Group], share: slice) -> Iterator[Group]:
    """Select one rank's clips of a batch. Ranks take clips in turn, so that all get the same mix of lengths."""
    first = share.start
    for shape, clips, positions in groups:
        if own := clips[first :: share.step]:
            yield Group(shape._replace(rows=len(own)), own, positions[first :: share.step])
        first = (first - shape.rows) % share.step


def _choose_edges(lengths: IntArray, batch_size: int, group_cost: int) -> list[int]:
    """Choose the bucket boundaries for `lengths`, which are sorted in descending order.

    Dynamic programming over a grid of candidate boundaries minimises the padding plus the overhead of small groups.
    """
    slots = len(lengths)
    by_length = np.searchsorted(-lengths, -np.geomspace(lengths[0], lengths[-1], 64))
    likely = np.concatenate([np.arange(min(slots, 64)), np.linspace(0, slots, 64).astype(int), by_length])
    units = {1, *(batch_size // parts for parts in (1, 2, 3, 4, 8) if batch_size % parts == 0)}
    candidates = np.unique([likely // unit * unit for unit in units])
    start, end = candidates[:-1, None], candidates[None]
    per_slot = lengths[start] + group_cost / np.gcd(np.gcd(start, end), batch_size)
    costs = np.where(end > start, (end - start) * per_slot, np.inf)

    best = np.where(candidates == 0, 0, np.inf)
    choices = []
    for _ in range(MAX_SHAPES):  # best[i]: the least cost of covering the slots up to candidates[i]
        options = best[:-1, None] + costs
        choices.append(np.where(options.min(0) < best - 1e-3, options.argmin(0), np.arange(len(candidates))))
        best = np.minimum(best, options.min(0))
    path = [len(candidates) - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return sorted({int(candidates[index]) for index in path})
