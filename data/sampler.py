"""Which crops make up each batch: a pure function of the seed, the epoch and the position in it."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenuto.data.corpus import Corpus

SECONDS_PER_CROP = 10


class Crop(NamedTuple):
    path: Path
    position: float


class Sampler:
    """An epoch takes one crop from each clip, or one for every whole ten seconds of a long recording.

    Its last batch is filled up with further crops, so no clip is dropped and the batch size never changes.
    """

    def __init__(self, corpus: Corpus, batch_size: int, seed: int) -> None:
        self.corpus, self.batch_size, self.seed = corpus, batch_size, seed
        crops = np.asarray(corpus.samples) // (SECONDS_PER_CROP * np.asarray(corpus.sample_rates))
        self.clips = np.repeat(np.arange(len(corpus)), np.maximum(crops, 1))
        self.steps_per_epoch = -(-len(self.clips) // batch_size)

    def batches(self, first_epoch: int, first_batch: int) -> Iterator[list[Crop]]:
        """All batches from that position on, without end."""
        shape = (self.steps_per_epoch, self.batch_size)
        for epoch in count(first_epoch):
            random = np.random.default_rng([self.seed, epoch])
            order, positions = np.resize(random.permutation(self.clips), shape), random.random(shape)
            for batch in range(first_batch if epoch == first_epoch else 0, self.steps_per_epoch):
                pairs = zip(order[batch].tolist(), positions[batch].tolist(), strict=True)
                yield [Crop(self.corpus[index].path, position) for index, position in pairs]
