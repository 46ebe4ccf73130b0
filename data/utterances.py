"""A voice's batches: whole clips with their tokens, in the shapes that the buckets give."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tenuto.data.audio import AudioError, Wave, read_whole
from tenuto.data.buckets import Buckets, Group, Shape, dealt
from tenuto.data.corpus import Clip, Corpus
from tenuto.data.loader import EVERY_ROW, Batch, DataConfig, load_batches
from tenuto.data.text import Vocabulary, count_tokens

Array = TypeVar("Array")


class TTSBatch(NamedTuple, Generic[Array]):
    """Clips padded to one shape. All fields but the first two are (B,)."""

    audio: Array  # (B, F x hop)
    ids: Array  # (B, L)
    frames: Array
    tokens: Array
    speakers: Array
    languages: Array
    starts: Array  # the first frame of the segment to decode


class Utterance(NamedTuple):
    path: Path
    ids: list[int]
    speaker: int
    language: int
    position: float


BatchSpec = list[tuple[Shape, list[Utterance]]]


def count_frames(clip: Clip, sample_rate: int, hop: int) -> int:
    """Zeros complete the last hop."""
    return -(-clip.samples * sample_rate // (clip.sample_rate * hop))


class UtteranceLoader:
    def __init__(
        self,
        corpus: Corpus,
        vocabulary: Vocabulary,
        data: DataConfig,
        batch_size: int,
        seed: int,
        rate: int,
        hop: int,
        share: slice = EVERY_ROW,
    ) -> None:
        """`share` picks this rank's rows of each batch."""
        self.corpus, self.vocabulary, self.seed, self.hop = corpus, vocabulary, seed, hop
        self._read = partial(read_utterances, sample_rate=rate, hop=hop, segment=data.segment // hop)
        self._speakers = {name: row for row, name in enumerate(vocabulary.speakers)}
        frames = np.array([max(count_frames(clip, rate, hop), data.segment // hop) for clip in corpus])
        tokens = np.array([count_tokens(clip.symbols, vocabulary.frame) for clip in corpus])
        self.buckets = Buckets(frames, tokens, np.array(_weights(corpus, data.balance)), batch_size)
        self.steps_per_epoch = self.buckets.steps_per_epoch
        self.share, ranks = share, share.step
        rounded = ((shape, (shape.rows + extra) // ranks) for shape in self.buckets.shapes for extra in {0, ranks - 1})
        self.shapes = list(dict.fromkeys(shape._replace(rows=rows) for shape, rows in rounded if rows))

    def plans(self, first_epoch: int, first_batch: int) -> Iterator[BatchSpec]:
        for groups in self.buckets.batches(self.seed, first_epoch, first_batch):
            yield [(group.shape, list(self._utterances(group))) for group in dealt(groups, self.share)]

    def _utterances(self, group: Group) -> Iterator[Utterance]:
        for index, position in zip(group.clips, group.positions, strict=True):
            clip = self.corpus[index]
            speaker, language = self._speakers[clip.speaker], self.vocabulary.languages.index(clip.language)
            yield Utterance(clip.path, self.vocabulary.ids(clip.symbols), speaker, language, position)

    def batches(self, first_epoch: int, first_batch: int, workers: int) -> Generator[Batch]:
        return load_batches(self._read, self.plans(first_epoch, first_batch), workers)

    def worst_batches(self, part_of: Callable[[Shape], Shape]) -> Iterator[Batch]:
        """Stand-ins for each micro-batch that no other exceeds both in rows and in size."""
        shapes = set(map(part_of, self.shapes))
        worst: list[Shape] = []
        for shape in sorted(shapes, key=lambda shape: (shape.size, shape), reverse=True):
            if not worst or shape.rows > worst[-1].rows:
                worst.append(shape)
        if worst[-1].rows >= self.buckets.batch_size // self.share.step:  # its graph lives through the critics' update
            yield Batch([self._silence(worst.pop())], [], {})
        if worst:  # the first comes again, to meet the gradients of those before it
            yield Batch([self._silence(shape) for shape in (*worst, worst[0])], [], {})

    def _silence(self, shape: Shape) -> TTSBatch[np.ndarray]:
        row = Utterance(Path(), [0] * shape.tokens, 0, 0, 0), np.zeros(shape.frames * self.hop, np.float32)
        return _collate([row] * shape.rows, shape, self.hop, 1)


def _weights(corpus: Corpus, balance: str | None) -> list[float]:
    """Equal shares for languages, or for speakers, or for languages and within each for its speakers."""
    by_language, by_speaker = balance in ("language", "both"), balance in ("speaker", "both")
    groups = [(clip.language * by_language, clip.speaker * by_speaker) for clip in corpus]
    clips = Counter(groups)
    speakers = Counter(language for language, _ in clips)
    return [1 / (clips[group] * speakers[group[0]]) for group in groups]


def read_utterances(plan: BatchSpec, sample_rate: int, hop: int, segment: int) -> Batch:
    """One Speech per group. A clip that cannot be used is replaced by one of its batch that fits its place."""
    problems: dict[Path, str] = {}
    readings: list[list[tuple[Utterance, Wave]]] = [[] for _ in plan]
    for (shape, utterances), rows in zip(plan, readings, strict=True):
        for utterance in utterances:
            try:
                rows.append((utterance, _read(utterance, sample_rate, hop, shape.frames)))
            except AudioError as error:
                problems[utterance.path] = str(error)

    groups, paths = [], []
    for (shape, utterances), rows in zip(plan, readings, strict=True):
        others = (row for other in readings for row in other)
        rows = rows or [row for row in others if len(row[0].ids) <= shape.tokens and len(row[1]) <= shape.frames * hop]
        # With nothing to read, NaN makes the step skip this batch, and stops the run if it goes on.
        rows = rows or [(utterance, np.full(shape.frames * hop, np.nan, np.float32)) for utterance in utterances]
        rows = [rows[row % len(rows)] for row in range(shape.rows)]
        groups.append(_collate(rows, shape, hop, segment))
        paths += [utterance.path for utterance, _ in rows]
    return Batch(groups, paths, problems)


def _read(utterance: Utterance, sample_rate: int, hop: int, room: int) -> Wave:
    wave = read_whole(utterance.path, sample_rate, room * hop / sample_rate + 1)[: room * hop]
    if not wave.any():
        raise AudioError(utterance.path, "it is silent")
    if (frames := -(-len(wave) // hop)) < len(utterance.ids):
        raise AudioError(utterance.path, f"it decodes to {frames:,} frames, too few for {len(utterance.ids):,} tokens")
    return wave


def _collate(rows: list[tuple[Utterance, Wave]], shape: Shape, hop: int, segment: int) -> TTSBatch[np.ndarray]:
    audio = np.zeros((shape.rows, shape.frames * hop), np.float32)
    ids = np.zeros((shape.rows, shape.tokens), np.int64)
    numbers = np.zeros((5, shape.rows), np.int64)
    for row, (utterance, wave) in enumerate(rows):
        frames, tokens = -(-len(wave) // hop), len(utterance.ids)
        audio[row, : len(wave)], ids[row, :tokens] = wave, utterance.ids
        start = int(utterance.position * (max(frames - segment, 0) + 1))
        numbers[:, row] = frames, tokens, utterance.speaker, utterance.language, start
    return TTSBatch(audio, ids, *numbers)
