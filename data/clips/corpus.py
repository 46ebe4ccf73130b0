"""The index of usable clips, and its split into training and validation sets."""

import hashlib
import json
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from tenuto.data.audio import AudioError, Edit, Span, Wave, read_pieces, read_whole
from tenuto.data.clips.entries import Entry
from tenuto.data.clips.inspection import AudioStats, inspect_all
from tenuto.data.clips.sources import Source, find_clips
from tenuto.runtime.messages import TenutoError, counted, note, plural, shorten, warn

MAX_HELD_OUT = 100  # keeps validation short on a large corpus
MAX_OVERLAP = 0.1  # seconds that a training span may share with a validation span, as adjacent subtitles often do
MAX_WARNINGS = 200  # about skipped clips, for each source
REPEATED = "it was already named once"


class Clip(NamedTuple):
    path: Path
    name: str
    samples: int
    sample_rate: int
    text: str = ""  # this field and the next three are used only by voices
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


Accept = Callable[[Clip], Clip]  # may add to a clip, or reject it by raising AudioError
Screen = Callable[["Corpus"], list[tuple[int, str]]]  # gives the indices of the clips to leave out, each with a reason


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

    def select(self, keep: Iterable[bool]) -> "Corpus":
        return Corpus(self._unpack(index, str) for index in compress(range(len(self)), keep))

    def __iter__(self) -> Iterator[Clip]:
        return (self[index] for index in range(len(self)))

    @property
    def seconds(self) -> float:
        return sum(samples / sample_rate for samples, sample_rate in zip(self.samples, self.sample_rates, strict=True))


def _pack(*fields: object) -> bytes:
    return "\0".join(map(str, fields)).encode(errors="surrogatepass")


class Listing(NamedTuple):
    """A folder or a list that the user named, with the entries found in it."""

    source: Path
    entries: Iterable[Entry]


def recordings(argument: str | Path) -> Listing:
    """The recordings of a --data source, as a vocoder reads them."""
    source = Source.parse(argument)
    if source.speaker or source.language:
        raise TenutoError(f"{argument}: a vocoder has no speakers or languages. Give --data the path alone.")
    return Listing(source.path, find_clips(source))


class Skipped(NamedTuple):
    """A clip that is left out, with the list and the line that named it."""

    path: str
    list: str | None
    line: int | None
    reason: str

    def __str__(self) -> str:
        place = f"{self.list}:{self.line}: " if self.list else ""
        return place + ("" if self.path == self.list else f"{self.path}: ") + self.reason


def clip_of(entry: Entry, stats: AudioStats) -> Clip:
    fields = entry.path, entry.name, stats.samples, stats.sample_rate, entry.text, entry.speaker, entry.language
    return Clip(*fields, offset=stats.offset, digest=int(stats.digest, 16), channel=entry.times and entry.times.channel)


def scan_clips(
    entries: Iterable[Entry], accept: Accept | None, skipped: list[Skipped], seen: set[int], exclude: Sequence[Path]
) -> Iterator[tuple[Clip, AudioStats]]:
    """Decode and filter the entries. Training and `tenuto check` both use this, so they agree on what is usable.

    Files and folders in `exclude` are ignored. `seen` collects the accepted clips, to find repeats across calls.
    """
    real_folder = lru_cache(1024)(os.path.realpath)
    excluded = {os.path.realpath(path) for path in exclude}
    folders = tuple(path + os.sep for path in excluded if Path(path).is_dir())

    @lru_cache(1024)  # each entry is resolved before and after it is inspected
    def resolve(path: Path) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else real_folder(folder) + os.sep + name  # noqa: PTH114

    if excluded:
        entries = (entry for entry in entries if resolve(entry.path) not in excluded)
        entries = (entry for entry in entries if not resolve(entry.path).startswith(folders))
    for entry, stats in counted(inspect_all(entries), "Reading recordings"):
        try:
            if stats.problem:
                raise AudioError(entry.path, stats.problem)
            identity = hash((resolve(entry.path), entry.times))
            if identity in seen:
                cure = "for spans of one recording, give the list a header with start and end"
                if entry.times:
                    cure = "correct this line's start and end, or delete it"
                raise AudioError(entry.path, f"{REPEATED}; {cure}")
            clip = clip_of(entry, stats)
            yield accept(clip) if accept else clip, stats
            seen.add(identity)
        except AudioError as error:
            source, line = entry.origin or (None, None)
            skipped.append(Skipped(str(entry.path), str(source) if source else None, line, error.reason))


def scan(listings: Sequence[Listing], exclude: Sequence[Path] = (), accept: Accept | None = None) -> Corpus:
    """Index the clips that `scan_clips` accepts, and warn about the others."""
    return Corpus(_usable_clips(listings, exclude, accept))


def _usable_clips(listings: Sequence[Listing], exclude: Sequence[Path], accept: Accept | None) -> Iterator[Clip]:
    seen: set[int] = set()
    for source, entries in listings:
        skipped: list[Skipped] = []
        count_before = len(seen)
        yield from (clip for clip, _ in scan_clips(entries, accept, skipped, seen, exclude))
        if skipped and len(seen) == count_before and not any(REPEATED in each.reason for each in skipped):
            raise TenutoError(f"{source} has no usable clip. The first problem of {len(skipped):,}: {skipped[0]}.")
        for each in skipped[:MAX_WARNINGS]:
            warn(f"left out {each}.")
        if len(skipped) > MAX_WARNINGS:
            warn(f"left out {len(skipped) - MAX_WARNINGS:,} more. `tenuto check {source}` names them all.")


def choose_held_out(corpus: Corpus, fraction: float) -> set[str]:
    """Choose the validation clips: the names whose hash is in the lowest `fraction` of the range.

    There is at least one, and at most MAX_HELD_OUT. A hash depends only on the name, so adding files never moves a
    training clip into the validation set.
    """
    ranked = sorted(set(corpus.names()), key=_unit_hash)
    eligible = ranked[1:-1][: MAX_HELD_OUT - 1]  # the last name is always left to train on
    return {ranked[0], *(name for name in eligible if _unit_hash(name) < fraction)}


class Split(NamedTuple):
    training: Corpus
    validation: Corpus
    held_out: list[str]  # the names of the validation clips; empty if they came from --validation
    left_out: Sequence[str] = ()  # a line for each clip that the screen rejected, worst first


def load_split(
    sources: Sequence[Listing],
    validation: Listing | None = None,
    fraction: float = 0.05,
    previous: Sequence[str] = (),
    run_folder: Path | None = None,
    accept: Accept | None = None,
    screen: Screen | None = None,
) -> Split:
    """Scan the sources and split them. A resumed run keeps its `previous` validation clips, given by name."""
    exclude = [run_folder] if run_folder else []
    if validation is not None:
        validation_clips = scan([validation])
        whole_files = (clip.path for clip in validation_clips if not clip.span)
        training = scan(sources, [*exclude, *whole_files], accept)
        if not training:
            raise TenutoError(f"--validation {validation.source} takes every clip of --data. Leave some to train on.")
        training, left_out = _screened(training, screen)
        return Split(_without_audio_of(validation_clips, training), validation_clips, [], left_out)
    corpus = scan(sources, exclude, accept)
    if not corpus:
        raise TenutoError(f"--data lies inside --out {run_folder}. Give the run a folder of its own.")
    corpus, left_out = _screened(corpus, screen)
    names = set(previous).intersection(corpus.names() if previous else ())
    drawn = choose_held_out(corpus, fraction)
    for name in sorted(set(previous) - names):
        warn(f"the validation clip {name} is no longer in --data.")
    if names and len(names) != len(drawn):
        note(
            f"data.held_out={fraction:g} has no effect on resume. A new run would hold out {len(drawn):,}, but this "
            f"one keeps its {plural(len(names), 'validation clip')}, so that val/mel stays comparable."
        )
    names = names or drawn
    held_out = [name in names for name in corpus.names()]
    training = corpus.select(not held for held in held_out)
    validation_clips = corpus.select(held_out)
    if not training:
        warn("there are too few clips to hold one out, so val/mel is measured on training audio. See --validation.")
        return Split(corpus, validation_clips, sorted(names), left_out)
    return Split(_without_audio_of(validation_clips, training), validation_clips, sorted(names), left_out)


def _screened(corpus: Corpus, screen: Screen | None) -> tuple[Corpus, list[str]]:
    reasons = dict(screen(corpus)) if screen else {}
    if not reasons:
        return corpus, []
    lines = [
        f"{corpus[index].label}: {reason}. Its text: {corpus[index].text[:200]!r}" for index, reason in reasons.items()
    ]
    return corpus.select(index not in reasons for index in range(len(corpus))), lines


def _without_audio_of(validation: Corpus, training: Corpus) -> Corpus:
    """Drop the training clips that are copies of a validation clip, or that overlap one in the same recording."""
    digests = set(validation.digests)
    real_path = lru_cache(1024)(os.path.realpath)
    spans = defaultdict(list)
    for clip in validation:
        if clip.span:
            spans[real_path(clip.path)].append(clip)

    def overlaps(clip: Clip) -> bool:
        return any(
            min(clip.start + clip.seconds, other.start + other.seconds) - max(clip.start, other.start) > MAX_OVERLAP
            for other in spans.get(real_path(clip.path), ())
            if None in (clip.channel, other.channel) or clip.channel == other.channel
        )

    leaks = [digest in digests or bool(spans and overlaps(training[i])) for i, digest in enumerate(training.digests)]
    if all(leaks):
        warn("every training clip has the audio of a validation clip, so val/mel is measured on training audio.")
    elif any(leaks):
        labels = shorten([training[index].label for index in compress(range(len(leaks)), leaks)], 5)
        warn(f"left out of training, since validation has the same audio: {labels}.")
        return training.select(not leak for leak in leaks)
    return training


def _unit_hash(name: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8]) / 2**64
