"""Find the recordings in a folder or in a list file."""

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
AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")  # where recordings are looked for, next to a list


class Entry(NamedTuple):
    """A clip as a folder or a list describes it, before its audio is opened."""

    path: Path
    name: str  # the path relative to the folder or the list, so it survives moving the corpus
    origin: tuple[Path, int] | None = None  # the list, and the line
    problem: str = ""  # why the clip must be skipped, if that is already known
    text: str = ""
    speaker: str = ""
    language: str = ""


def find_recordings(source: Path) -> Iterator[Entry]:
    """List the recordings in a folder and its subfolders, in a list file, or a single audio file."""
    if source.is_dir():
        return map(_check_format, walk(source, SUFFIXES | OTHER_AUDIO))
    if not source.exists():
        raise TenutoError(f"{source} does not exist. Give a folder of recordings or a list of files.")
    return _read_list(source) if is_list(source) else iter([_check_format(_entry(source, source.parent))])


def is_list(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() not in SUFFIXES | OTHER_AUDIO


def _entry(path: Path, root: Path, origin: tuple[Path, int] | None = None) -> Entry:
    name = path.as_posix().removeprefix(root.as_posix().rstrip("/") + "/")
    return Entry(path, unicodedata.normalize("NFC", name), origin)


def _check_format(entry: Entry) -> Entry:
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
        if real in visited:  # a symbolic link to a folder that was already searched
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
    """Read the recordings' names from the column that a header or JSON key names, or else from the first column."""
    table, finder = Table(source), Finder(source)
    if (records := table.named_records()) is not None:
        yield from (finder.from_record(number, record) for number, record in records)
        return
    for number, line in table.lines.items():
        # A file name may contain a comma, so the whole line is tried before its first column.
        columns = [
            next(csv.reader([line.strip()[:4096]], delimiter=delimiter))[0]
            for delimiter in "|\t,;"
            if delimiter in line
        ]
        yield finder.locate(number, [line, *columns, line.strip().strip('"')])


class Finder:
    """Resolves the names in a list to files. A name may lack its suffix and its folder, as LJSpeech's ids do."""

    def __init__(self, source: Path) -> None:
        self.source, self.root = source, source.parent.resolve()
        folders = (self.root, *(self.root / folder for folder in AUDIO_FOLDERS), Path.cwd())
        suffixes = ("", *sorted(SUFFIXES, reverse=True), *sorted(suffix.upper() for suffix in SUFFIXES))
        self._folders_and_suffixes = [
            (str(folder), suffix) for suffix in suffixes for folder in folders if folder.is_dir()
        ]
        self._folders: dict[str, dict[str, str | None]] = {}

    def from_record(self, number: int, record: Record) -> Entry:
        if not record.get("audio"):
            return Entry(self.source, "", (self.source, number), record.get("problem", "it names no recording"))
        entry = self.locate(number, [record["audio"]])
        return entry._replace(problem=record["problem"]) if "problem" in record else entry

    def locate(self, number: int, candidates: list[str]) -> Entry:
        """Find the first candidate that names a file. If none does, try again ignoring letter case."""
        names = [name.strip().replace("\\", "/") for name in dict.fromkeys(candidates)]

        def paths() -> Iterator[str]:  # pathlib is slower, and raises on a long name
            for folder, suffix in self._folders_and_suffixes:
                yield from (os.path.join(folder, name + suffix) for name in names)  # noqa: PTH118

        found = next(filter(os.path.isfile, paths()), None) or next(filter(None, map(self._in_any_case, paths())), None)
        path = Path(found) if found else self.root / min(names, key=len)[:200]
        return _check_format(_entry(path, self.root, (self.source, number)))

    def _in_any_case(self, path: str) -> str | None:
        """Find the file that Windows or macOS would open under this name, if there is exactly one."""
        folder, name = os.path.split(path)
        if folder not in self._folders:
            files = self._folders[folder] = {}
            with suppress(OSError, ValueError), os.scandir(folder) as entries:
                for entry in filter(os.DirEntry.is_file, entries):
                    files[_folded(entry.name)] = None if _folded(entry.name) in files else entry.path
        return self._folders[folder].get(_folded(name))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
