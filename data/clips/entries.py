"""Turn the names and times that a list gives into entries: the clips, before their audio is opened."""

import math
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tenuto.data.audio import OTHER_SUFFIXES, USUAL_SUFFIXES, AudioError, probe
from tenuto.data.clips.tables import Record
from tenuto.runtime.units import timestamp

AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips", "kss")  # where recordings are looked for, next to a list


class Times(NamedTuple):
    """A span in seconds."""

    start: float
    end: float  # infinite if it is the recording's
    channel: int | None = None


class Entry(NamedTuple):
    path: Path
    name: str  # the path relative to the folder or the list, so it survives moving the corpus
    origin: tuple[Path, int] | None = None  # the list, and the line
    problem: str = ""  # why the clip must be skipped, if that is already known
    text: str = ""
    speaker: str = ""
    language: str = ""
    times: Times | None = None


def entry_of(path: Path, root: Path, origin: tuple[Path, int] | None = None) -> Entry:
    name = unicodedata.normalize("NFC", path.as_posix().removeprefix(root.as_posix().rstrip("/") + "/"))
    return Entry(path, name, origin)


def annotated(entry: Entry, record: Record) -> Entry:
    """Add a record's text, speaker, language and times to an entry."""
    labels: dict[str, Any] = {role: record.get(role, "") for role in ("text", "speaker", "language")}
    entry = entry._replace(problem=record.get("problem", entry.problem), **labels)
    try:
        times = _times(record)
    except ValueError as error:
        return entry._replace(problem=entry.problem or str(error))
    if not times:
        return entry
    channel = "" if times.channel is None else f"#{times.channel}"
    return entry._replace(name=f"{entry.name}@{times.start:.3f}{channel}", times=times)


def _times(record: Record) -> Times | None:
    if "start" not in record:
        if "end" in record or "duration" in record:
            raise ValueError("its span has no start")
        return None
    start = timestamp(record["start"])
    length = timestamp(record["duration"]) if "duration" in record else math.inf
    end = timestamp(record["end"]) if record.get("end") else start + length
    if end <= start:
        raise ValueError(f"its span starts at {start:g} s and ends at {end:g} s")
    return Times(start, end, int(record["channel"]) if "channel" in record else None)


class Finder:
    """Resolves the names in a list to files. A name may lack its suffix and its folder, as LJSpeech's ids do."""

    def __init__(self, source: Path, more_folders: Iterable[Path] = ()) -> None:
        self.source = source
        self.root = source.parent.resolve()
        folders = (self.root, *(self.root / folder for folder in AUDIO_FOLDERS), Path.cwd(), *more_folders)
        self._folders = [str(folder) for folder in folders if folder.is_dir()]
        self._suffixes = ("", *USUAL_SUFFIXES, *OTHER_SUFFIXES)  # `_in_any_case` finds those in capitals
        self._files_in = cache(_by_folded_name)

    def from_record(self, number: int, record: Record) -> Entry:
        if not record.get("audio"):
            return Entry(self.source, "", (self.source, number), record.get("problem", "it names no recording"))
        return annotated(self.locate(number, [record["audio"]]), record)

    def seconds(self, name: str) -> float:
        """The length of a recording, or 0 if it cannot be opened."""
        with suppress(AudioError):
            samples, sample_rate = probe(self.locate(0, [name]).path)
            return samples / sample_rate
        return 0

    def locate(self, number: int, candidates: list[str]) -> Entry:
        """Find the first candidate that names a file. If none does, try again ignoring letter case."""
        names = [name.strip().replace("\\", "/") for name in dict.fromkeys(candidates)]
        found = next(filter(os.path.isfile, self._paths(names)), None)
        found = found or next(filter(None, map(self._in_any_case, self._paths(names))), None)
        path = Path(found) if found else self.root / min(names, key=len)[:200]
        return entry_of(path, self.root, (self.source, number))

    def _paths(self, names: list[str]) -> Iterator[str]:
        for suffix, folder, name in product(self._suffixes, self._folders, names):
            yield os.path.join(folder, name + suffix)  # noqa: PTH118 (pathlib is slower, and raises on a long name)

    def _in_any_case(self, path: str) -> str | None:
        """Find the file that Windows or macOS would open under this name, if there is exactly one."""
        folder, name = os.path.split(path)
        return self._files_in(folder).get(_folded(name))


def _by_folded_name(folder: str) -> dict[str, str | None]:
    files: dict[str, str | None] = {}
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in filter(os.DirEntry.is_file, entries):
            files[_folded(entry.name)] = None if _folded(entry.name) in files else entry.path
    return files


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
