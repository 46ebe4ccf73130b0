"""Read text files within size limits, and write files atomically."""

import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from tenuto.runtime import limits
from tenuto.runtime.messages import TenutoError, warn

PARTIAL = ".partial"
BLOCK = 2**16  # shorter than any limit on a line
LINE_BREAK = re.compile(r"\r\n|\r|\n")


def read_text(path: Path, limit: int) -> str:
    """Read a file whose encoding the user cannot name. The path - is standard input."""
    with nullcontext(sys.stdin.buffer) if path == Path("-") else path.open("rb") as file:
        return TextReader(remedy="Save it as UTF-8").decode(_read_within(file, str(path), limit), str(path))


def _read_within(file: BinaryIO, name: str, limit: int, line_limit: int | None = None) -> bytes:
    """Read a file, and raise as soon as it or one of its lines exceeds its limit. Both limits are in bytes."""
    raw = bytearray()
    size = os.fstat(file.fileno()).st_size if isinstance(file, BufferedReader) else 0
    while size <= limit and (block := file.read(BLOCK)):
        raw += block
        size = max(size, len(raw))
        if line_limit and max(map(len, raw[-BLOCK - line_limit :].splitlines())) > line_limit:
            line = len(raw[:-line_limit].splitlines())
            raise TenutoError(f"{name}:{line}: the line is over {line_limit:,} bytes long. Give one clip a line.")
    if size > limit:
        raise TenutoError(f"{name} is over {limit:,} bytes, the limit for a file of its kind. Is it the right one?")
    return bytes(raw)


@dataclass
class TextReader:
    """Reads the lists and transcripts of one --data source. Without an `encoding`, they must be Unicode."""

    encoding: str | None = None
    remedy: str = "Save it as UTF-8, or name its encoding, as in --data PATH,encoding=cp1252"

    def read(self, path: Path, limit: int = limits.LIST, line_limit: int | None = limits.LINE) -> str:
        try:
            if not path.is_file():  # opening a FIFO would block
                raise TenutoError(f"there is no such file as {path}.")
            with path.open("rb") as file:
                return self.decode(_read_within(file, str(path), limit, line_limit), str(path))
        except OSError as error:
            raise TenutoError(f"{path} cannot be read ({error.strerror}).") from None

    def decode(self, raw: bytes, name: str) -> str:
        encoding = self.encoding or json.detect_encoding(raw)  # UTF-8, UTF-16 or UTF-32
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError as error:
            line = len(LINE_BREAK.split(error.object[: error.start].decode(encoding, "replace")))
            problem = f"the byte 0x{error.object[error.start]:02X} is not {encoding.removesuffix('-sig')}"
            raise TenutoError(
                f"{name}:{line}: {problem}. {'Correct that line' if self.encoding else self.remedy}."
            ) from None
        if "\0" in text:
            raise TenutoError(f"{name} is not plain text. {self.remedy}.")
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
