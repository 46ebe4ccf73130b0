"""A vocoder's batches. Which crops make up each is a function of the seed, the epoch and the position in it."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tenuto.data.audio import AudioError, read_crop
from tenuto.data.buckets import Shape
from tenuto.data.corpus import Corpus
from tenuto.data.loader import EVERY_ROW, Batch, load_batches
from tenuto.data.mels import GivenMels, Pairing

SECONDS_PER_CROP = 10


class Crop(NamedTuple):
    path: Path
    position: float
    mel: Path | None = None


class CropLoader:
    """An epoch takes one crop from each clip, or one for every whole ten seconds of a long recording.

    Its last batch is filled up with further crops, so no clip is dropped and the batch size never changes.
    """

    def __init__(
        self,
        corpus: Corpus,
        batch_size: int,
        seed: int,
        sample_rate: int,
        segment: int,
        mels: GivenMels | None = None,
        share: slice = EVERY_ROW,
    ) -> None:
        """`share` picks this rank's rows of each batch."""
        self.share, self.shapes = share, [Shape(-(-batch_size // share.step), 0, 0)]
        self.corpus, self.batch_size, self.seed, self.segment, self.mels = corpus, batch_size, seed, segment, mels
        self._read = partial(
            read_crops, sample_rate=sample_rate, segment=segment, pairing=mels.pairing if mels else None
        )
        crops = np.asarray(corpus.samples) // (SECONDS_PER_CROP * np.asarray(corpus.sample_rates))
        self.clips = np.repeat(np.arange(len(corpus)), np.maximum(crops, 1))
        self.steps_per_epoch = -(-len(self.clips) // batch_size)

    def plans(self, first_epoch: int, first_batch: int) -> Iterator[list[Crop]]:
        """All batches from that position on, without end."""
        shape = (self.steps_per_epoch, self.batch_size)
        for epoch in count(first_epoch):
            random = np.random.default_rng([self.seed, epoch])
            order, positions = np.resize(random.permutation(self.clips), shape), random.random(shape)
            for batch in range(first_batch if epoch == first_epoch else 0, self.steps_per_epoch):
                pairs = zip(
                    map(self.corpus.__getitem__, order[batch, self.share].tolist()),
                    positions[batch, self.share].tolist(),
                    strict=True,
                )
                yield [Crop(clip.path, at, self.mels.folder.of(clip) if self.mels else None) for clip, at in pairs]

    def batches(self, first_epoch: int, first_batch: int, workers: int) -> Generator[Batch]:
        return load_batches(self._read, self.plans(first_epoch, first_batch), workers)

    def worst_batches(self, part_of: Callable[[Shape], Shape]) -> Iterator[Batch]:
        """All have one shape. Two micro-batches of it take as much memory as any number."""
        rows = min(2 * part_of(self.shapes[0]).rows, self.shapes[0].rows)
        yield Batch(np.zeros((rows, self.segment), np.float32), [], {})


def read_crops(plan: list[Crop], sample_rate: int, segment: int, pairing: Pairing | None = None) -> Batch:
    """Crops (B, T), with any given mels. One that cannot be read is replaced by another of its batch."""
    good, problems = list[tuple[Any, ...]](), {}
    for path, position, mel in plan:
        try:
            if pairing and mel:
                good.append((path, *pairing.read(path, mel, segment, position)))
            else:
                good.append((path, read_crop(path, sample_rate, segment, position)))
        except AudioError as error:
            problems[path] = str(error)
    # With nothing to read, NaN makes the step skip this batch, and stops the run if it goes on.
    good = good or [(crop.path, np.full(segment, np.nan, np.float32)) for crop in plan]
    paths, waves, *mels = zip(*(good[row % len(good)] for row in range(len(plan))), strict=True)
    return Batch([np.stack(waves), np.stack(mels[0])] if mels else np.stack(waves), list(paths), problems)
