"""Finding the recordings that a folder or a list names."""

import csv
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tenuto.data.audio import SUFFIXES
from tenuto.data.tables import Record, Table
from tenuto.runtime.messages import TenutoError, plural, warn

OTHER_AUDIO = {".aac", ".aif", ".aiff", ".m4a", ".mp4", ".sph", ".webm", ".wma"}
AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")  # beside a list


class Entry(NamedTuple):
    path: Path
    name: str  # the path below the folder or beside the list, which moving the corpus does not change
    origin: tuple[Path, int] | None = None  # the list, and the line
    problem: str = ""  # why it is left out, where that is known already
    text: str = ""
    speaker: str = ""
    language: str = ""


def find_recordings(source: Path) -> Iterator[Entry]:
    """The entries of a folder at any depth, of a list, or of one audio file. They may prove unreadable."""
    if source.is_dir():
        return map(_if_readable, walk(source, SUFFIXES | OTHER_AUDIO))
    if not source.exists():
        raise TenutoError(f"{source} does not exist. Give a folder of recordings or a list of files.")
    return _read_list(source) if is_list(source) else iter([_if_readable(_entry(source, source.parent))])


def is_list(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() not in SUFFIXES | OTHER_AUDIO


def _entry(path: Path, root: Path, origin: tuple[Path, int] | None = None) -> Entry:
    name = path.as_posix().removeprefix(root.as_posix().rstrip("/") + "/")
    return Entry(path, unicodedata.normalize("NFC", name), origin)


def _if_readable(entry: Entry) -> Entry:
    if entry.path.suffix.lower() in OTHER_AUDIO:
        return entry._replace(problem="its format is not supported; convert it to WAV, FLAC, MP3 or Ogg")
    return entry


def walk(root: Path, suffixes: set[str]) -> Iterator[Entry]:
    """The files below `root` with those suffixes, in a fixed order, following links."""
    visited = set()
    others: list[Path] = []
    for folder, subfolders, files in os.walk(
        root, followlinks=True, onerror=lambda error: warn(f"left out {error.filename}: {error.strerror}.")
    ):
        real = Path(folder).resolve()
        if real in visited:  # a link back to where we have been
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        for path in (Path(folder, file) for file in sorted(files)):
            if path.suffix.lower() in suffixes:
                yield _entry(path, root)
            elif path.suffix.lower() in OTHER_AUDIO:
                others.append(path)
    if others:
        warn(f"left out {plural(len(others), 'file')} like {others[0]}: convert them to WAV, FLAC, MP3 or Ogg.")


def _read_list(source: Path) -> Iterator[Entry]:
    """The recording is in the column that a header or a key names, or else in the first."""
    table, finder = Table(source), Finder(source)
    if (records := table.named_records()) is not None:
        yield from (finder.listed(number, record) for number, record in records)
        return
    for number, line in table.lines.items():
        # A name may itself hold a comma, so the whole line comes before any first column.
        columns = [next(csv.reader([line.strip()[:4096]], delimiter=mark))[0] for mark in "|\t,;" if mark in line]
        yield finder.locate(number, [line, *columns, line.strip().strip('"')])


class Finder:
    """Finds the files that a list's lines name. An id may lack its suffix and its folder, as in LJSpeech's list."""

    def __init__(self, source: Path) -> None:
        self.source, self.root = source, source.parent.resolve()
        folders = (self.root, *(self.root / folder for folder in AUDIO_FOLDERS), Path.cwd())
        suffixes = ("", *sorted(SUFFIXES, reverse=True), *sorted(suffix.upper() for suffix in SUFFIXES))
        self._ways = [(str(folder), suffix) for suffix in suffixes for folder in folders if folder.is_dir()]
        self._folders: dict[str, dict[str, str | None]] = {}

    def listed(self, number: int, record: Record) -> Entry:
        if not record.get("audio"):
            return Entry(self.source, "", (self.source, number), record.get("problem", "it names no recording"))
        entry = self.locate(number, [record["audio"]])
        return entry._replace(problem=record["problem"]) if "problem" in record else entry

    def locate(self, number: int, spellings: list[str]) -> Entry:
        """The first of the spellings that is a file, or else that is one in another letter case."""
        names = [name.strip().replace("\\", "/") for name in dict.fromkeys(spellings)]

        def paths() -> Iterator[str]:  # as text: pathlib is slower, and raises on a long name
            return (os.path.join(folder, name + suffix) for folder, suffix in self._ways for name in names)  # noqa: PTH118

        found = next(filter(os.path.isfile, paths()), None) or next(filter(None, map(self._namesake, paths())), None)
        path = Path(found) if found else self.root / min(names, key=len)[:200]
        return _if_readable(_entry(path, self.root, (self.source, number)))

    def _namesake(self, path: str) -> str | None:
        """The one file that Windows or macOS would have opened by that name."""
        folder, name = os.path.split(path)
        if folder not in self._folders:
            files = self._folders[folder] = {}
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                for entry in filter(os.DirEntry.is_file, entries):
                    files[_folded(entry.name)] = None if _folded(entry.name) in files else entry.path
        return self._folders[folder].get(_folded(name))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
