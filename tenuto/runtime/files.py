"""Read text files within size limits, and write files atomically."""

import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from tenuto.runtime import limits
from tenuto.runtime.messages import TenutoError, warn

PARTIAL = ".partial"
BLOCK = 2**16  # shorter than any limit on a line
# In order of preference. Other code pages must be named: the detector takes Spanish in Windows-1252 for Arabic.
ENCODINGS = ["ascii", "utf_8", "cp1252", "utf_16", "utf_32"]
UNMARKED_UTF16 = ["utf_16_le", "utf_16_be"]


def read_text(path: Path, limit: int) -> str:
    with path.open("rb") as file:
        return decode(read_within(file, str(path), limit), str(path))


def read_within(file: BinaryIO, name: str, limit: int, line_limit: int | None = None) -> bytes:
    """Read a file, and raise as soon as it or one of its lines exceeds its limit. Both limits are in bytes."""
    raw, line_start = bytearray(), 0
    size = os.fstat(file.fileno()).st_size if isinstance(file, BufferedReader) else 0
    while size <= limit and (block := file.read(BLOCK)):
        raw += block
        size, line_end = max(size, len(raw)), re.search(rb"[\r\n]|$", block)
        if line_limit and line_end and len(raw) - len(block) + line_end.start() - line_start > line_limit:
            line = raw.count(b"\n", 0, line_start) + 1
            raise TenutoError(f"{name}:{line}: the line is over {line_limit:,} bytes long. Give one clip a line.")
        line_start = max(raw.rfind(b"\n", line_start) + 1, raw.rfind(b"\r", line_start) + 1, line_start)
    if size > limit:
        raise TenutoError(f"{name} is over {limit:,} bytes, the limit for a file of its kind. Is it the right one?")
    return bytes(raw)


def decode(raw: bytes, name: str = "the text") -> str:
    """Decode a file whose encoding the user cannot name. Warns if that encoding had to be guessed."""
    text, guess = _detect(raw, name, remedy := "Save it as UTF-8")
    if guess:
        warn(f"{name} is not UTF-8, and was read as {guess}. {remedy} if that is wrong.")
    return text


def _detect(raw: bytes, name: str, remedy: str) -> tuple[str, str | None]:
    """Return the text, and its encoding unless that is certain."""
    wide = b"\0" in raw
    matches = charset_normalizer.from_bytes(
        raw, cp_isolation=ENCODINGS + UNMARKED_UTF16 * wide, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise TenutoError(f"{name} is neither Unicode nor Windows-1252. {remedy}.")
    # The library's own ranking can put a code page above valid UTF-8 that has many marks such as ¿.
    match = matches[0] if wide else min(matches, key=lambda match: ENCODINGS.index(match.encoding))
    return str(match), None if match.bom or match.encoding in ("ascii", "utf_8") else match.encoding


class TextReader:
    """Reads the lists and transcripts of one --data source, in the encoding that it names or else a detected one."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding, self._guessed = encoding, set[str]()

    def read(self, path: Path, line_limit: int | None = limits.LINE) -> str:
        with path.open("rb") as file:
            raw = read_within(file, str(path), limits.LIST, line_limit)
        if self.encoding:
            try:
                text = raw.decode(self.encoding)
            except UnicodeDecodeError as error:
                line = len(re.split(r"\r\n|\r|\n", error.object[: error.start].decode(self.encoding, "replace")))
                problem = f"the byte 0x{error.object[error.start]:02X} is not {self.encoding}"
                raise TenutoError(f"{path}:{line}: {problem}. Correct that line.") from None
        else:
            text, guess = _detect(raw, str(path), remedy := "Name its encoding with --data PATH,encoding=NAME")
            if guess and guess not in self._guessed:
                self._guessed.add(guess)
                found = re.search(r"[^\r\n]{0,20}[^\0-~][^\r\n]{0,30}", text)
                example = found[0] if found else text[:50]
                warn(
                    f"{path} is not UTF-8, so it and any files like it are read as {guess}, as in {example!r}. "
                    f"{remedy} if that is wrong. With encoding=utf-8, the first bad line is named."
                )
        # Files that were joined end to end keep their byte-order marks, and may lack the line break between them.
        if "\ufeff" in text:
            text = re.sub(r'(?<=[^\s|,;"])\ufeff(?=[^\s|]+[|\t]|\{)', "\n", text).replace("\ufeff", "")
        return text


@contextmanager
def unless_in_use(path: Path) -> Iterator[None]:
    """Windows cannot replace or delete a file that another program has open. Warn, and leave the file as it is."""
    try:
        yield
    except PermissionError:
        if not path.exists():
            raise
        warn(f"{path} was left as it is, since it cannot be replaced or deleted. Close any program that has it open.")


@contextmanager
def atomic(path: Path, skip_if_in_use: bool = False) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, that file is flushed to disk and renamed to `path`."""
    temporary = path.with_name(f".{path.name[:50]}.{zlib.crc32(os.fsencode(path.name)):x}{PARTIAL}")  # not too long
    temporary.unlink(missing_ok=True)  # a leftover may be a hard link to a file that is in use
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        with unless_in_use(path) if skip_if_in_use else nullcontext():
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
