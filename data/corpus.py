"""The index of usable recordings, and its split into training and held-out clips."""

import hashlib
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from tenuto.data.audio import AudioError, Wave, read_crop, read_pieces
from tenuto.data.inspection import AudioStats, inspected
from tenuto.data.lists import Entry, find_recordings
from tenuto.runtime.messages import TenutoError, counted, warn

MAX_HELD_OUT = 100  # keeps validation short on a large corpus
MAX_NAMED = 200  # clips that are left out of one source
REPEATED = "it was already named once"


class Clip(NamedTuple):
    path: Path
    name: str
    samples: int
    sample_rate: int
    text: str = ""  # these four are a voice's
    speaker: str = ""
    language: str = ""
    symbols: str = ""

    @property
    def seconds(self) -> float:
        return self.samples / self.sample_rate

    @property
    def label(self) -> str:
        """How messages and reports name this clip."""
        return str(self.path)

    def read_pieces(self, sample_rate: int) -> Iterator[Wave]:
        return read_pieces(self.path, sample_rate)

    def read_start(self, sample_rate: int, samples: int) -> Wave:
        return read_crop(self.path, sample_rate, samples, 0)


class Corpus:
    """Clips packed into arrays: no Python object per clip outlives the scan."""

    def __init__(self, clips: Iterable[Clip]) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        self.samples, self.sample_rates = array("q"), array("i")
        digest = hashlib.sha256()
        for clip in clips:
            self._text += _pack(clip.path, clip.name, clip.text, clip.speaker, clip.language, clip.symbols)
            self._ends.append(len(self._text))
            self.samples.append(clip.samples)
            self.sample_rates.append(clip.sample_rate)
            digest.update(_pack(clip.name, clip.samples, clip.speaker, clip.language, clip.symbols, ""))
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Clip:
        packed = self._text[self._ends[index] : self._ends[index + 1]]
        path, name, *said = packed.decode(errors="surrogatepass").split("\0")
        return Clip(Path(path), name, self.samples[index], self.sample_rates[index], *said)

    def __iter__(self) -> Iterator[Clip]:
        return (self[index] for index in range(len(self)))

    @property
    def seconds(self) -> float:
        return sum(samples / rate for samples, rate in zip(self.samples, self.sample_rates, strict=True))


def _pack(*fields: object) -> bytes:
    return "\0".join(map(str, fields)).encode(errors="surrogatepass")


class Listing(NamedTuple):
    source: Path
    entries: Iterable[Entry]


def recordings(source: Path) -> Listing:
    return Listing(source, find_recordings(source))


class Skipped(NamedTuple):
    path: Path
    list: str | None
    line: int | None
    reason: str

    def __str__(self) -> str:
        place = f"{self.list}:{self.line}: " if self.list else ""
        return place + ("" if str(self.path) == self.list else f"{self.path}: ") + self.reason


def scan_clips(
    listings: Sequence[Listing],
    exclude: Iterable[Path],
    admit: Callable[[Clip], Clip] | None,
    seen: set[int] | None = None,
) -> Iterator[tuple[Clip, AudioStats] | Skipped]:
    """The one admission check. `admit` may complete a clip, or refuse it with an AudioError.

    Nothing in `exclude`, a file or a folder, is looked at.
    """
    real_folder, seen = lru_cache(1024)(os.path.realpath), set() if seen is None else seen
    excluded = {os.path.realpath(path) for path in exclude}
    below = tuple(path + os.sep for path in excluded if Path(path).is_dir())

    def real(path: Path) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else real_folder(folder) + os.sep + name  # noqa: PTH114

    entries = (entry for listing in listings for entry in listing.entries)
    wanted = (entry for entry in entries if not ((path := real(entry.path)) in excluded or path.startswith(below)))
    for entry, stats in counted(inspected(wanted if excluded else entries), "Reading recordings"):
        try:
            if stats.problem or (identity := hash(real(entry.path))) in seen:
                raise AudioError(entry.path, stats.problem or REPEATED)
            said = entry.text, entry.speaker, entry.language
            clip = Clip(entry.path, entry.name, stats.samples, stats.sample_rate, *said)
            yield admit(clip) if admit else clip, stats
            seen.add(identity)
        except AudioError as error:
            source, line = entry.origin or (None, None)
            yield Skipped(entry.path, str(source) if source else None, line, error.reason)


def scan(
    listings: Sequence[Listing], exclude: Iterable[Path] = (), admit: Callable[[Clip], Clip] | None = None
) -> Corpus:
    """Index the clips that pass `survey`, and name those that do not."""
    exclude, seen = list(exclude), set[int]()

    def clips(listing: Listing) -> Iterator[Clip]:
        problems, count, usable, entries = list[Skipped](), 0, False, iter(listing.entries)
        first = list(islice(entries, 1))
        for found in scan_clips([listing._replace(entries=chain(first, entries))], exclude, admit, seen):
            usable |= not isinstance(found, Skipped) or found.reason == REPEATED
            if not isinstance(found, Skipped):
                yield found[0]
            elif (count := count + 1) <= MAX_NAMED:
                problems.append(found)
        if not usable and (problems or not first):
            detail = f" The first problem of {count:,}: {problems[0]}." if problems else ""
            raise TenutoError(f"{listing.source} holds no usable WAV, FLAC, MP3 or Ogg recording.{detail}")
        for problem in problems:
            warn(f"left out {problem}.")
        if count > MAX_NAMED:
            warn(f"left out {count - MAX_NAMED:,} more. `tenuto check {listing.source}` names them all.")

    return Corpus(clip for listing in listings for clip in clips(listing))


def choose_held_out(corpus: Corpus, fraction: float) -> set[str]:
    """The names whose hash falls in the lowest `fraction`: at least one, and at most MAX_HELD_OUT.

    A name's hash depends on nothing else, so adding files never moves a training clip into the held-out set.
    """
    ranked = sorted({clip.name for clip in corpus}, key=_draw)
    spare = ranked[1:-1][: MAX_HELD_OUT - 1]  # the last name is always left to train on
    return {ranked[0], *(name for name in spare if _draw(name) < fraction)}


class Split(NamedTuple):
    training: Corpus
    validation: Corpus
    held_out: list[str]  # the names drawn from the training sources; none when validation has its own source


def load_split(
    sources: Sequence[Listing],
    validation: Listing | None,
    fraction: float,
    pinned: Sequence[str],
    run_folder: Path | None,
    admit: Callable[[Clip], Clip] | None = None,
) -> Split:
    """Scan and split. `pinned` are the names that this run held out before: they stay its held-out set."""
    if validation is not None:
        chosen = scan([validation])
        training = scan(sources, [*filter(None, [run_folder]), *(clip.path for clip in chosen)], admit)
        if not training:
            raise TenutoError(f"--validation {validation.source} takes every clip of --data. Leave some to train on.")
        return Split(training, chosen, [])
    corpus = scan(sources, filter(None, [run_folder]), admit)
    if not corpus:
        raise TenutoError(f"--data lies inside --out {run_folder}. Give the run a folder of its own.")
    names = set(pinned).intersection(clip.name for clip in corpus)
    for name in sorted(set(pinned) - names):
        warn(f"the held-out clip {name} is no longer in --data.")
    names = names or choose_held_out(corpus, fraction)
    training = Corpus(clip for clip in corpus if clip.name not in names)
    if not training:
        warn("there are too few clips to hold one out, so val/mel is measured on training audio. See --validation.")
    return Split(training or corpus, Corpus(clip for clip in corpus if clip.name in names), sorted(names))


def _draw(name: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8]) / 2**64
