"""The index of usable clips, and the choice of those to hold out."""

import hashlib
import json
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

from tenuto.data.audio import Edit, Span, Wave, read_pieces, read_whole

MAX_HELD_OUT = 100  # keeps validation short on a large corpus
SPEAKER_CLIPS = 10  # a speaker with this many clips can spare one for validation


class Clip(NamedTuple):
    path: Path
    name: str
    samples: int
    sample_rate: int
    text: str = ""  # only voices use this, the language and the symbols
    speaker: str = ""
    language: str = ""
    symbols: str = ""
    offset: int | None = None  # the first sample, if the clip is a span of its recording
    digest: int = 0  # a hash of the decoded samples
    channel: int | None = None  # of a span, if it is not the mean of all
    edit: Edit | None = None  # what a voice keeps of the clip, and at what gain

    @property
    def seconds(self) -> float:
        return self.samples / self.sample_rate

    @property
    def kept_samples(self) -> int:
        return sum(end - start for start, end in self.edit.parts) if self.edit else self.samples

    @property
    def start(self) -> float:
        """Where the clip starts in its recording, in seconds."""
        return (self.offset or 0) / self.sample_rate

    @property
    def span(self) -> Span | None:
        return None if self.offset is None else Span(self.offset, self.offset + self.samples, self.channel)

    @property
    def label(self) -> str:
        """How messages and reports name this clip."""
        times = f" ({self.start:.2f} to {self.start + self.seconds:.2f} s)" if self.span else ""
        return f"{self.path}{times}"

    def read_pieces(self, sample_rate: int) -> Iterator[Wave]:
        if self.edit:
            return iter([read_whole(self.path, sample_rate, span=self.span, edit=self.edit)])
        return read_pieces(self.path, sample_rate, self.span)

    def read_start(self, sample_rate: int, seconds: float) -> Wave:
        """At most that many seconds."""
        if self.edit:
            return next(self.read_pieces(sample_rate))[: round(seconds * sample_rate)]
        return read_whole(self.path, sample_rate, seconds, self.span)


class Corpus:
    """A sequence of clips, packed into flat arrays so that a large corpus needs no Python object per clip.

    `fingerprint` is a hash of the clips' names, lengths and symbols, and `audio_fingerprint` of their samples. A
    resumed run uses them to notice that its data changed.
    """

    def __init__(self, clips: Iterable[Clip]) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        self.samples = array("q")
        self.sample_rates = array("i")
        self.offsets = array("q")  # -1 for a whole file
        self.digests = array("Q")
        digest = hashlib.sha256()
        for clip in clips:
            rare = json.dumps([clip.channel, clip.edit]) if clip.channel is not None or clip.edit else ""
            self._text += _pack(clip.path, clip.name, clip.text, clip.speaker, clip.language, clip.symbols, rare)
            self._ends.append(len(self._text))
            self.samples.append(clip.samples)
            self.sample_rates.append(clip.sample_rate)
            self.offsets.append(-1 if clip.offset is None else clip.offset)
            self.digests.append(clip.digest)
            digest.update(_pack(clip.name, clip.kept_samples, clip.speaker, clip.language, clip.symbols, ""))
        self.fingerprint = digest.hexdigest()
        self.audio_fingerprint = hashlib.sha256(self.digests).hexdigest()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Clip:
        return self._unpack(index, Path)

    def _unpack(self, index: int, path_type: Callable[[str], Any]) -> Clip:
        """Building a Path takes most of the time, so callers that do not need one pass `str`."""
        packed = self._text[self._ends[index] : self._ends[index + 1]]
        path, name, text, speaker, language, symbols, rare = packed.decode(errors="surrogatepass").split("\0")
        offset = self.offsets[index] if self.offsets[index] >= 0 else None
        fields = path_type(path), name, self.samples[index], self.sample_rates[index], text, speaker, language, symbols
        channel, edit = json.loads(rare) if rare else (None, None)
        return Clip(*fields, offset, self.digests[index], channel, edit and Edit(*edit))

    def names(self) -> Iterator[str]:
        return (self._unpack(index, str).name for index in range(len(self)))

    def speakers(self) -> Iterator[str]:
        """Where a clip names no speaker, its folder stands for one."""
        clips = (self._unpack(index, os.path.dirname) for index in range(len(self)))
        return (clip.speaker or str(clip.path) for clip in clips)

    def select(self, keep: Iterable[bool]) -> "Corpus":
        return Corpus(self._unpack(index, str) for index in compress(range(len(self)), keep))

    def __iter__(self) -> Iterator[Clip]:
        return (self[index] for index in range(len(self)))

    @property
    def seconds(self) -> float:
        return sum(samples / sample_rate for samples, sample_rate in zip(self.samples, self.sample_rates, strict=True))


def _pack(*fields: object) -> bytes:
    return "\0".join(map(str, fields)).encode(errors="surrogatepass")


def choose_held_out(corpus: Corpus, fraction: float) -> set[str]:
    """Choose the validation clips: the names whose hash is in the lowest `fraction`, and each speaker's lowest.

    There is at least one, and at most MAX_HELD_OUT. A hash depends only on the name, so the choice is stable when files
    are added.
    """
    by_speaker = defaultdict(list)
    for speaker, name in zip(corpus.speakers(), corpus.names(), strict=True):
        by_speaker[speaker].append(name)
    lowest = {min(names, key=_unit_hash) for names in by_speaker.values() if len(names) >= SPEAKER_CLIPS}
    ranked = sorted(set(chain(*by_speaker.values())), key=lambda name: (name not in lowest, _unit_hash(name)))
    eligible = ranked[1:-1][: MAX_HELD_OUT - 1]  # the last name is always left to train on
    return {ranked[0], *(name for name in eligible if name in lowest or _unit_hash(name) < fraction)}


def _unit_hash(name: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8]) / 2**64
