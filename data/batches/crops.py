"""A vocoder's batches of random crops. They depend only on the seed and the epoch, so a run resumes exactly."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tenuto.data.audio import AudioError, Span, Wave, read_crop
from tenuto.data.batches.augmentation import Augmentation
from tenuto.data.batches.loader import EVERY_ROW, Batch, load_batches
from tenuto.data.batches.shape import Shape
from tenuto.data.clips.corpus import Corpus

if TYPE_CHECKING:
    from tenuto.data.batches.mels import GivenMels, Pairing

SECONDS_PER_CROP = 10


class Crop(NamedTuple):
    path: Path
    position: float  # where in the clip the crop starts, from 0 to 1
    mel: Path | None = None  # an acoustic model's mel of the clip, when fine-tuning on those
    span: Span | None = None  # where the clip lies in the file, if it is only a part of it
    augmentation: Augmentation | None = None


@dataclass
class CropLoader:
    """An epoch takes one crop from each clip, or one for every whole ten seconds of a long recording.

    The last batch of an epoch is filled up with extra crops, so no clip is dropped and the batch size never changes.
    """

    corpus: Corpus
    batch_size: int
    seed: int
    sample_rate: int
    segment: int  # a crop's length in samples
    mels: "GivenMels | None" = None
    shard: slice = field(default_factory=lambda: EVERY_ROW)  # with several processes, this one's part of a batch
    balances_speakers: bool = False  # an epoch then draws its crops so that each speaker is equally likely
    augments: bool = False

    def __post_init__(self) -> None:
        crops = np.asarray(self.corpus.samples) // (SECONDS_PER_CROP * np.asarray(self.corpus.sample_rates))
        self.clips = np.repeat(np.arange(len(crops)), np.maximum(crops, 1))  # the clip of each crop in an epoch
        self.steps_per_epoch = math.ceil(len(self.clips) / self.batch_size)
        self.shapes = [Shape(math.ceil(self.batch_size / self.shard.step), frames=0, tokens=0)]
        if self.balances_speakers:
            speakers = np.unique(list(map(hash, self.corpus.speakers())), return_inverse=True)[1][self.clips]
            self.probabilities = 1 / np.bincount(speakers)[speakers] / (speakers.max() + 1)

    def choose_crops(self, first_epoch: int, first_batch: int) -> Iterator[list[Crop]]:
        """Choose the crops of every batch from that position on, without end. No audio is read here."""
        shape = (self.steps_per_epoch, self.batch_size)
        for epoch in count(first_epoch):
            random = np.random.default_rng([self.seed, epoch])
            order = np.resize(random.permutation(self.clips), shape)
            if self.balances_speakers:
                order = random.choice(self.clips, shape, p=self.probabilities)
            positions = random.random(shape)
            for batch in range(first_batch if epoch == first_epoch else 0, self.steps_per_epoch):
                crops = []
                for row in range(self.batch_size)[self.shard]:
                    clip = self.corpus[int(order[batch, row])]
                    mel = self.mels.folder.of(clip) if self.mels else None
                    seed = np.random.SeedSequence([self.seed, epoch], spawn_key=(batch, row))
                    augmentation = Augmentation.draw(np.random.default_rng(seed)) if self.augments else None
                    crops.append(Crop(clip.path, float(positions[batch, row]), mel, clip.span, augmentation))
                yield crops

    def batches(self, first_epoch: int = 0, first_batch: int = 0, workers: int = 0) -> Generator[Batch]:
        pairing = self.mels.pairing if self.mels else None
        read = partial(read_crops, sample_rate=self.sample_rate, segment=self.segment, pairing=pairing)
        return load_batches(read, self.choose_crops(first_epoch, first_batch), workers)

    def worst_batches(self, micro_batch_of: Callable[[Shape], Shape]) -> Iterator[Batch]:
        """A silent batch that takes as much memory as any, for the dry run. Two micro-batches are enough for that."""
        size = min(2 * micro_batch_of(self.shapes[0]).rows, self.shapes[0].rows)
        yield Batch(np.zeros((size, self.segment), np.float32), [], {})


def read_crops(crops: list[Crop], sample_rate: int, segment: int, pairing: "Pairing | None" = None) -> Batch:
    """Read the crops (B, T) and any mels given for them. An unreadable crop is replaced by another of the batch."""
    good: list[tuple[Path, Sequence[Wave]]] = []
    problems = {}
    for path, position, mel, span, augmentation in crops:
        try:
            if pairing and mel:
                good.append((path, pairing.read(path, mel, segment, position)))
            elif augmentation:
                wave = read_crop(path, augmentation.reading_rate(sample_rate), segment, position, None, span)
                good.append((path, [augmentation.equalise(wave)]))
            else:
                good.append((path, [read_crop(path, sample_rate, segment, position, None, span)]))
        except AudioError as error:
            problems[path] = str(error)
    # If none is readable, return NaN. The step is then skipped, and the run stops if that keeps happening.
    good = good or [(crop.path, [np.full(segment, np.nan, np.float32)]) for crop in crops]
    rows = list(islice(cycle(good), len(crops)))
    waves = np.stack([arrays[0] for _, arrays in rows])
    mels = [arrays[1] for _, arrays in rows if len(arrays) > 1]
    return Batch([waves, np.stack(mels)] if mels else waves, [path for path, _ in rows], problems)
