"""Finding the usable clips of the user's sources, and splitting them into training and validation sets."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from tenuto.data.audio import AudioError
from tenuto.data.clips.corpus import Clip, Corpus, choose_held_out
from tenuto.data.clips.entries import Entry
from tenuto.data.clips.inspection import AudioStats, inspect_all
from tenuto.data.clips.sources import Source, find_clips
from tenuto.runtime.messages import TenutoError, note, plural, shorten, warn
from tenuto.runtime.progress_bar import counted

MAX_OVERLAP = 0.1  # seconds that a training span may share with a validation span, as adjacent subtitles often do
MAX_WARNINGS = 200  # about skipped clips, for each source
REPEATED = "it was already named once"
Accept = Callable[[Clip], Clip]  # may add to a clip, or reject it by raising AudioError
Screen = Callable[[Corpus], list[tuple[int, str]]]  # gives the indices of the clips to leave out, each with a reason


class Listing(NamedTuple):
    """A folder or a list that the user named, with the entries found in it."""

    source: Path
    entries: Iterable[Entry]


def recordings(argument: str | Path) -> Listing:
    """The recordings of a --data source, as a vocoder reads them."""
    source = Source.parse(argument)
    if source.language:
        raise TenutoError(f"{argument}: a vocoder has no languages. Give --data the path without one.")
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
    stored = set(previous)  # up to format 4, a clip's name did not end with its channel
    names = {name for name in corpus.names() if name in stored or name.rpartition("#")[0] in stored}
    drawn = choose_held_out(corpus, fraction)
    for name in sorted(stored - names - {name.rpartition("#")[0] for name in names}):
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
