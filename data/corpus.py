"""The index of usable recordings, and its split into training and held-out clips."""

import hashlib
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tenuto.data.audio import AudioError, probe
from tenuto.data.lists import Entry, find_recordings
from tenuto.messages import TenutoError, warn

MAX_HELD_OUT = 100  # keeps validation short on a large corpus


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


def scan(
    listings: Sequence[Listing], exclude: Iterable[Path] = (), admit: Callable[[Clip], Clip] | None = None
) -> Corpus:
    """Index the entries from their headers alone, naming whatever is left out. Nothing in `exclude` is taken.

    `admit` may complete a clip, or refuse it with an AudioError.
    """
    excluded = {path.resolve() for path in exclude}
    seen: set[str] = set()

    def clips(source: Path, entries: Iterable[Entry]) -> Iterator[Clip]:
        problems = []
        usable = False
        for path, name, origin, problem, text, speaker, language in entries:
            real = path.resolve()
            if excluded and not excluded.isdisjoint([real, *real.parents]):
                usable = True
            elif problem:
                problems.append(problem)
            elif str(real) in seen:
                usable = True
                problems.append(f"{origin}{path}: it was already named once")
            else:
                try:
                    clip = Clip(path, name, *probe(path), text, speaker, language)
                    yield admit(clip) if admit else clip
                except AudioError as error:
                    problems.append(f"{origin}{error}")
                else:
                    usable = True
                    seen.add(str(real))
        if not usable:
            detail = f" The first problem of {len(problems):,}: {problems[0]}." if problems else ""
            raise TenutoError(f"{source} holds no usable WAV, FLAC, MP3 or Ogg recording.{detail}")
        for problem in problems:
            warn(f"left out {problem}.")

    return Corpus(clip for listing in listings for clip in clips(*listing))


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
