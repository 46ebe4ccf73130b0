"""Batches for a voice: whole clips with their token ids, padded to the shapes of the length buckets."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tenuto.data.audio import AudioError, Edit, Span, Wave, read_whole
from tenuto.data.batches.buckets import GROUP_COST, Buckets, Group, shard
from tenuto.data.batches.loader import EVERY_ROW, Batch, DataConfig, load_batches
from tenuto.data.batches.shape import Shape
from tenuto.data.clips.corpus import Clip, Corpus
from tenuto.data.text.vocabulary import Vocabulary, count_tokens

Array = TypeVar("Array")


class TTSBatch(NamedTuple, Generic[Array]):
    """A group of clips padded to one shape. All fields but the first two have shape (B,)."""

    audio: Array  # (B, F x hop)
    ids: Array  # (B, L)
    frames: Array  # each clip's length before padding
    tokens: Array
    speakers: Array
    languages: Array
    starts: Array  # the first frame of the segment to decode


class Utterance(NamedTuple):
    """What a loader worker needs to read one clip."""

    path: Path
    ids: list[int]
    speaker: int
    language: int
    position: float
    span: Span | None = None
    edit: Edit | None = None


BatchSpec = list[tuple[Shape, list[Utterance]]]


def count_frames(clip: Clip, sample_rate: int, hop: int) -> int:
    """The clip's length in frames, rounded up. The last hop is padded with zeros."""
    return -(-clip.kept_samples * sample_rate // (clip.sample_rate * hop))


class UtteranceLoader:
    def __init__(
        self,
        corpus: Corpus,
        vocabulary: Vocabulary,
        data: DataConfig,
        batch_size: int,
        seed: int,
        sample_rate: int,
        hop: int,
        share: slice = EVERY_ROW,
        group_cost: int = GROUP_COST,
    ) -> None:
        """`share` selects this rank's clips of each batch."""
        self.corpus = corpus
        self.vocabulary = vocabulary
        self.seed = seed
        self.hop = hop
        self.share = share
        self._read = partial(read_utterances, sample_rate=sample_rate, hop=hop, segment=data.segment // hop)
        self._speakers = {name: row for row, name in enumerate(vocabulary.speakers)}
        frames = np.array([max(count_frames(clip, sample_rate, hop), data.segment // hop) for clip in corpus])
        tokens = np.array([count_tokens(clip.symbols, vocabulary.special_tokens) for clip in corpus])
        self.buckets = Buckets(frames, tokens, np.array(_weights(corpus, data.balance)), batch_size, group_cost)
        self.steps_per_epoch = self.buckets.steps_per_epoch
        self.shapes: list[Shape] = []
        for shape in self.buckets.shapes:
            for extra in {0, share.step - 1}:  # a rank's part of a group is rounded down or up
                own = shape._replace(rows=(shape.rows + extra) // share.step)
                if own.rows and own not in self.shapes:
                    self.shapes.append(own)

    def plans(self, first_epoch: int, first_batch: int) -> Iterator[BatchSpec]:
        for groups in self.buckets.batches(self.seed, first_epoch, first_batch):
            yield [(group.shape, list(self._utterances(group))) for group in shard(groups, self.share)]

    def _utterances(self, group: Group) -> Iterator[Utterance]:
        for index, position in zip(group.clips, group.positions, strict=True):
            clip = self.corpus[index]
            speaker = self._speakers[clip.speaker]
            language = self.vocabulary.languages.index(clip.language)
            yield Utterance(
                clip.path, self.vocabulary.ids(clip.symbols), speaker, language, position, clip.span, clip.edit
            )

    def batches(self, first_epoch: int, first_batch: int, workers: int) -> Generator[Batch]:
        return load_batches(self._read, self.plans(first_epoch, first_batch), workers)

    def worst_batches(self, micro_batch_of: Callable[[Shape], Shape]) -> Iterator[Batch]:
        """Dummy batches for the dry run, with each micro-batch shape that could set the peak of memory.

        A shape is left out if another has at least as many clips and at least the same memory cost.
        """
        shapes = set(map(micro_batch_of, self.shapes))
        worst: list[Shape] = []
        for shape in sorted(shapes, key=lambda shape: (shape.size, shape), reverse=True):
            if not worst or shape.rows > worst[-1].rows:
                worst.append(shape)
        # A batch that is not split keeps the generator's graph in memory during the discriminator update.
        if worst[-1].rows >= self.buckets.batch_size // self.share.step:
            yield Batch([self._dummy_group(worst.pop())], [], {})
        if worst:  # the largest is repeated, so that it also runs while accumulated gradients take up memory
            yield Batch([self._dummy_group(shape) for shape in (*worst, worst[0])], [], {})

    def _dummy_group(self, shape: Shape) -> TTSBatch[np.ndarray]:
        row = Utterance(Path(), [0] * shape.tokens, 0, 0, 0), np.zeros(shape.frames * self.hop, np.float32)
        return _collate([row] * shape.rows, shape, self.hop, 1)


def _weights(corpus: Corpus, balance: str | None) -> list[float]:
    """Sampling weights that balance languages, speakers, or languages and then the speakers within each."""
    by_language = balance in ("language", "both")
    by_speaker = balance in ("speaker", "both")
    groups = [(clip.language if by_language else "", clip.speaker if by_speaker else "") for clip in corpus]
    clips = Counter(groups)
    speakers = Counter(language for language, _ in clips)
    return [1 / (clips[group] * speakers[group[0]]) for group in groups]


def read_utterances(plan: BatchSpec, sample_rate: int, hop: int, segment: int) -> Batch:
    """Read one TTSBatch per group. An unusable clip is replaced by another of the batch that fits the same shape."""
    problems: dict[Path, str] = {}
    decoded: list[list[tuple[Utterance, Wave]]] = [[] for _ in plan]
    for (shape, utterances), rows in zip(plan, decoded, strict=True):
        for utterance in utterances:
            try:
                rows.append((utterance, _read(utterance, sample_rate, hop, shape.frames)))
            except AudioError as error:
                problems[utterance.path] = str(error)

    groups, paths = [], []
    for (shape, utterances), rows in zip(plan, decoded, strict=True):
        others = (row for other in decoded for row in other)
        rows = rows or [row for row in others if len(row[0].ids) <= shape.tokens and len(row[1]) <= shape.frames * hop]
        # If nothing could be read, NaN makes the trainer skip this step. Many such steps in a row end the run.
        rows = rows or [(utterance, np.full(shape.frames * hop, np.nan, np.float32)) for utterance in utterances]
        rows = [rows[row % len(rows)] for row in range(shape.rows)]
        groups.append(_collate(rows, shape, hop, segment))
        paths += [utterance.path for utterance, _ in rows]
    return Batch(groups, paths, problems)


def _read(utterance: Utterance, sample_rate: int, hop: int, max_frames: int) -> Wave:
    max_samples = max_frames * hop
    wave = read_whole(utterance.path, sample_rate, max_samples / sample_rate + 1, utterance.span, utterance.edit)[
        :max_samples
    ]
    if not wave.any():
        raise AudioError(utterance.path, "it is silent")
    frames = math.ceil(len(wave) / hop)
    if frames < len(utterance.ids):
        raise AudioError(utterance.path, f"it decodes to {frames:,} frames, too few for {len(utterance.ids):,} tokens")
    return wave


def _collate(rows: list[tuple[Utterance, Wave]], shape: Shape, hop: int, segment: int) -> TTSBatch[np.ndarray]:
    audio = np.zeros((shape.rows, shape.frames * hop), np.float32)
    ids = np.zeros((shape.rows, shape.tokens), np.int64)
    numbers = np.zeros((5, shape.rows), np.int64)
    for row, (utterance, wave) in enumerate(rows):
        audio[row, : len(wave)] = wave
        ids[row, : len(utterance.ids)] = utterance.ids
        frames = math.ceil(len(wave) / hop)
        start = int(utterance.position * (max(frames - segment, 0) + 1))
        numbers[:, row] = frames, len(utterance.ids), utterance.speaker, utterance.language, start
    return TTSBatch(audio, ids, *numbers)
