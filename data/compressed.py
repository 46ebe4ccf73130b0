"""Decoding compressed audio and video with FFmpeg, through PyAV.

A seek in such a file is slow or inexact, so it is always decoded from its start. A short one is decoded into memory at
each read. A long one is decoded once, into a FLAC file in the cache.
"""

import hashlib
import io
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import soundfile
from filelock import FileLock

from tenuto.data.cache import cache_folder
from tenuto.runtime import limits
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import warn
from tenuto.runtime.units import GIB

if TYPE_CHECKING:
    import av

# No other kind of file is opened. A playlist, for one, could make FFmpeg read other files or the network.
CONTAINERS = "aac,aiff,asf,avi,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav"
BLOCK = 2**16  # samples. A codec's own frames are so short that handling each takes longer than decoding it
SHORT_SECONDS = 30
CACHE_BYTES = 20 * GIB
IN_USE_SECONDS = 600  # a file that was read this recently belongs to a running command
MAX_BAD_PACKETS = 8  # a tag between joined files, or the partial frame at the start of a captured stream
TRUNCATED = "it is truncated: it ends before its header says it does"
_damaged: dict[Path, str] = {}  # long files whose fault shows only at their end. Each of their spans would decode them


class DecodingError(Exception):
    """The reason why a file gives no audio."""


def decoded(path: Path) -> io.BytesIO | Path:
    """The file's audio, in a form that soundfile reads and seeks exactly."""
    status = path.stat()
    key = hashlib.sha256(os.fsencode(f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
    cached = cache_folder() / "decoded" / f"{key.hexdigest()[:32]}.flac"
    with suppress(OSError):
        os.utime(cached)  # the files that were read longest ago are deleted first
        return cached
    if cached in _damaged:
        raise DecodingError(_damaged[cached])
    with closing(_frames(path)) as frames:
        start, seconds = [], 0.0
        for frame in frames:
            start.append(frame)
            seconds += frame.samples / frame.sample_rate
            if seconds > SHORT_SECONDS:
                _store(chain(start, frames), cached)
                return cached
    if not start:
        raise DecodingError("it holds no samples")
    _write(iter(start), content := io.BytesIO(), "WAV", "FLOAT")
    content.seek(0)
    return content


def _frames(path: Path) -> Generator["av.AudioFrame"]:
    import av  # it is large, and most corpora do not need it

    seconds, bad_packets = 0.0, 0
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise DecodingError("it has no sound track")
            stream, to_floats = container.streams.audio[0], av.AudioResampler("fltp", frame_size=BLOCK)
            for packet in container.demux(stream):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    frames, bad_packets = [], bad_packets + 1
                flush = [] if packet.size else [None]  # the last packet is empty
                for frame in chain.from_iterable(map(to_floats.resample, [*frames, *flush])):
                    seconds += frame.samples / frame.sample_rate
                    yield frame
                if seconds > limits.HOURS * 3600:
                    raise DecodingError(f"it lasts over {limits.HOURS} hours; split it")
            stated = float((stream.duration or 0) * (stream.time_base or 0))
            # An MP3's length may be only a guess from its size and its bit rate. Then it says nothing.
            size = stated * (stream.bit_rate or 0) / 8
            if container.format.name in ("mp3", "aac") and size < 1.05 * (container.size or 0):
                stated = 0
    except (av.FFmpegError, OSError) as error:  # PyAV seeks before the start of an empty file
        raise DecodingError(f"it cannot be decoded ({error.strerror})") from None
    except ValueError:
        raise DecodingError("its sample rate or its channels change partway; save each part as a file") from None
    if bad_packets > MAX_BAD_PACKETS:
        raise DecodingError(f"it is damaged: {bad_packets:,} of its packets cannot be decoded")
    if seconds < 0.9 * stated - 0.2:
        raise DecodingError(TRUNCATED)


def _write(frames: Iterator["av.AudioFrame"], target: io.BytesIO | Path, kind: str, subtype: str) -> None:
    first = next(frames)
    with soundfile.SoundFile(target, "w", first.sample_rate, first.layout.nb_channels, subtype, format=kind) as file:
        for frame in chain([first], frames):
            file.write(frame.to_ndarray().T)


def _store(frames: Iterator["av.AudioFrame"], cached: Path) -> None:
    """Threads and loader workers may all want the same file. One decodes it, and the others wait."""
    try:
        with FileLock(cached.with_name(f"{cached.name[0]}.lock")):
            if not cached.exists():
                with atomic(cached) as temporary:
                    _write(frames, temporary, "FLAC", "PCM_16")
                _make_room(cached)
    except DecodingError as error:
        _damaged[cached] = str(error)
        raise
    except (OSError, soundfile.LibsndfileError) as error:
        raise DecodingError(f"it cannot be decoded into {cached.parent} ({error}); set XDG_CACHE_HOME") from None


def _make_room(newest: Path) -> None:
    """Delete the files that were read longest ago, until the cache is within its limit."""
    files = []
    for path in newest.parent.iterdir():
        with suppress(FileNotFoundError):  # another process has deleted it
            files.append((path.stat().st_mtime, path.stat().st_size, path))
    excess = sum(size for _, size, _ in files) - CACHE_BYTES
    for read_at, size, path in sorted(files):
        if excess > 0 and size and path != newest:
            excess -= size
            with suppress(OSError):  # Windows cannot delete a file that is open
                path.unlink()
            if read_at > time.time() - IN_USE_SECONDS:
                warn(
                    f"the long recordings do not all fit in {newest.parent}, so reading is slow. Convert them to FLAC."
                )
