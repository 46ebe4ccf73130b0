"""Finding the recordings that a folder or a list names."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tenuto.data.audio import SUFFIXES
from tenuto.files import read_text
from tenuto.messages import TenutoError, plural, warn

OTHER_AUDIO = {".aac", ".aif", ".aiff", ".m4a", ".mp4", ".sph", ".webm", ".wma"}


class Entry(NamedTuple):
    path: Path
    name: str  # the path below the folder or beside the list, which moving the corpus does not change
    origin: str = ""  # "list:line: ", to open a message with


def find_recordings(source: Path) -> Iterator[Entry]:
    """The entries of a folder at any depth, of a list, or of one audio file. They may prove unreadable."""
    if source.is_dir():
        return walk(source)
    if not source.exists():
        raise TenutoError(f"{source} does not exist. Give a folder of recordings or a list of files.")
    if source.suffix.lower() in SUFFIXES | OTHER_AUDIO:
        return iter([_entry(source, source.parent)])
    return _read_list(source)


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
    """One recording a line, in the first column. Blank lines and lines that start with # are passed over."""
    text = read_text(source)
    if "\0" in text:
        raise TenutoError(f"{source} is neither audio nor a text file. Give a folder, or a list with one path a line.")
    root = source.absolute().parent
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip(' \t,;|"') and not line.lstrip().startswith("#"):
            yield _entry(_locate(line.strip(), root), root, f"{source}:{number}: ")


def _locate(line: str, root: Path) -> Path:
    """The file that a line names. An id without a suffix, as in LJSpeech's list, is also looked for in wavs/."""
    # A name may itself hold a comma, so the whole line comes before any first column.
    columns = [next(csv.reader([line[:4096]], delimiter=mark))[0] for mark in "|\t,;"]
    names = [name.strip().replace("\\", "/") for name in dict.fromkeys([line, *columns])]
    for suffix in ("", *sorted(SUFFIXES, reverse=True)):
        for folder in (root, root / "wavs", Path.cwd()):
            for name in names:
                if os.path.isfile(path := folder / (name + suffix)):  # noqa: PTH113  (pathlib raises on a long name)
                    return path
    return root / min(names, key=len)[:200]
