"""Finding the recordings that a folder or a list names."""

import csv
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tenuto.data.audio import SUFFIXES
from tenuto.data.tables import Record, Table
from tenuto.messages import TenutoError, plural, warn

OTHER_AUDIO = {".aac", ".aif", ".aiff", ".m4a", ".mp4", ".sph", ".webm", ".wma"}
AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")  # beside a list


class Entry(NamedTuple):
    path: Path
    name: str  # the path below the folder or beside the list, which moving the corpus does not change
    origin: str = ""  # "list:line: ", to open a message with
    problem: str = ""  # why it is left out, where that is known already
    text: str = ""
    speaker: str = ""
    language: str = ""


def find_recordings(source: Path) -> Iterator[Entry]:
    """The entries of a folder at any depth, of a list, or of one audio file. They may prove unreadable."""
    if source.is_dir():
        return walk(source)
    if not source.exists():
        raise TenutoError(f"{source} does not exist. Give a folder of recordings or a list of files.")
    return _read_list(source) if is_list(source) else iter([_entry(source, source.parent)])


def is_list(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() not in SUFFIXES | OTHER_AUDIO


def _entry(path: Path, root: Path, origin: str = "") -> Entry:
    name = path.relative_to(root) if path.is_relative_to(root) else path
    return Entry(path, unicodedata.normalize("NFC", name.as_posix()), origin)


def walk(root: Path, suffixes: set[str] = SUFFIXES) -> Iterator[Entry]:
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
    table = Table(source)
    if (records := table.named_records()) is not None:
        yield from (listed(source, number, record) for number, record in records)
        return
    for number, line in table.lines.items():
        # A name may itself hold a comma, so the whole line comes before any first column.
        columns = [next(csv.reader([line.strip()[:4096]], delimiter=mark))[0] for mark in "|\t,;"]
        yield _locate(source, number, [line, *columns])


def listed(source: Path, number: int, record: Record) -> Entry:
    """The entry for a line of a list."""
    if not record.get("audio"):
        return Entry(source, "", problem=f"{source}:{number}: {record.get('problem', 'it names no recording')}")
    entry = _locate(source, number, [record["audio"]])
    return entry._replace(problem=f"{entry.origin}{entry.path}: {record['problem']}") if "problem" in record else entry


def _locate(source: Path, number: int, spellings: list[str]) -> Entry:
    """The first of the spellings that is a file. An id may lack its suffix and its folder, as in LJSpeech's list."""
    root = source.parent.resolve()
    names = [name.strip().replace("\\", "/") for name in dict.fromkeys(spellings)]
    folders = (root, *(root / folder for folder in AUDIO_FOLDERS), Path.cwd())
    suffixes = ("", *sorted(SUFFIXES, reverse=True), *sorted(suffix.upper() for suffix in SUFFIXES))
    paths = (os.path.join(folder, name + suffix) for suffix in suffixes for folder in folders for name in names)  # noqa: PTH118
    found = next(filter(os.path.isfile, paths), None)  # pathlib is slower, and raises on a long name
    return _entry(Path(found) if found else root / min(names, key=len)[:200], root, f"{source}:{number}: ")
