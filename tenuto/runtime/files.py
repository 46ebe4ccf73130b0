"""Read text files within size limits, and write files atomically."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from tenuto.runtime.messages import TenutoError

PARTIAL = ".partial"
BLOCK = 2**16  # shorter than any limit on a line


def read_text(path: Path, limit: int, line_limit: int | None = None) -> str:
    with path.open("rb") as file:
        return decode(read_within(file, str(path), limit, line_limit))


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


def decode(raw: bytes) -> str:
    """UTF-8 with or without a byte-order mark, UTF-16 or UTF-32, or else Windows-1252."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32", errors="replace")
    for order, pattern in (("le", rb"([\t-~]\0){4}"), ("be", rb"(\0[\t-~]){4}")):
        if re.match(pattern, raw):  # it has no mark, but opens with plain letters
            return raw.decode(f"utf-16-{order}", errors="replace")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, that file is flushed to disk and renamed to `path`."""
    temporary = path.with_name(f".{path.name}{PARTIAL}")
    temporary.unlink(missing_ok=True)  # a leftover may be a hard link to a file that is in use
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
