"""Reading and writing audio files. Every reader returns finite mono float32 samples at the requested sample rate."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from tenuto.data.compressed import TRUNCATED, DecodingError, decoded
from tenuto.data.limiter import Limiter
from tenuto.runtime import limits
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError

Wave = NDArray[np.float32]

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".mp3": "MP3", ".ogg": "OGG"}  # that can be written
USUAL_SUFFIXES = (".wav", ".opus", ".ogg", ".oga", ".mp3", ".flac")  # in the order in which a list's names try them
OTHER_SUFFIXES = (".m4a", ".webm", ".aac", ".aif", ".aiff", ".sph", ".wma", ".avi", ".mkv", ".mov", ".mp4")
SUFFIXES = {*USUAL_SUFFIXES, *OTHER_SUFFIXES}
CHUNK_SAMPLES = 2**16  # samples read at a time
RESAMPLER_MARGIN = 256  # samples, at the lower of the two sample rates, that the resampler needs on each side of a crop
CANCELLED = 0.05  # the mix has less than this fraction of the energy that unrelated channels would give
UNKNOWN_WAV_SIZE = 0x7FFF0000  # a WAV that was written to a pipe states at least this size
SPARE_BYTES = 6144  # of a WAV, which may follow its audio without being a chunk or a tag
FADE = 0.06  # seconds, which is the margin of silence that is kept around the speech


class Span(NamedTuple):
    """A part of a recording, in samples at the file's own rate."""

    start: int
    end: int
    channel: int | None = None  # None is the mean of all channels


class Edit(NamedTuple):
    """The parts of a clip that are joined, in samples from its start at the file's own rate, and their gain.

    An end that is cut fades over FADE seconds. Otherwise a voice would learn to switch the room's noise on and off.
    """

    parts: list[tuple[int, int]]
    gain: float


class AudioError(TenutoError):
    """A problem with one file. The caller may skip that file and go on."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


def _os_path(path: Path) -> str | bytes:
    """The path as bytes, so that a name that is invalid in the locale's encoding can be opened too."""
    return str(path) if sys.platform == "win32" else os.fsencode(path)


def why_no_file(path: Path) -> str:
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return "it is a link to something that does not exist" if os.path.islink(path) else "there is no such file"  # noqa: PTH114
    except OSError as error:
        return f"it cannot be opened ({error.strerror})"
    return "it is not a file, but a folder, a pipe or a device"


def _is_wav_or_flac(path: Path) -> bool:
    """By its content, since browser recorders write WebM under any name. A FLAC must also state its length."""
    with path.open("rb", buffering=0) as file:
        header = file.read(26)
    return header[8:12] == b"WAVE" or (header[:4] == b"fLaC" and any(header[22:]))


@contextmanager
def open_audio(path: Path, known_file: bool = False) -> Iterator[soundfile.SoundFile]:
    """Open a recording and check its header. libsndfile's errors inside the block become AudioError."""
    # Opening a FIFO would block. The check is a noticeable part of a scan, which has already made it.
    if not known_file and not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a long name)
        raise AudioError(path, why_no_file(path))
    try:
        source = path if _is_wav_or_flac(path) else decoded(path)
    except DecodingError as error:
        raise AudioError(path, str(error)) from None
    except OSError as error:
        raise AudioError(path, f"it cannot be read ({error.strerror})") from None
    try:
        with soundfile.SoundFile(_os_path(source) if isinstance(source, Path) else source) as file:
            if file.frames <= 0:
                raise AudioError(path, "its header states no samples")
            if file.samplerate not in limits.SAMPLE_RATES or file.channels > limits.CHANNELS:
                raise AudioError(path, f"its header states {file.channels} channels at {file.samplerate:,} Hz")
            if file.frames > limits.HOURS * 3600 * file.samplerate:
                raise AudioError(path, f"it lasts over {limits.HOURS} hours; split it")
            yield file
    except soundfile.LibsndfileError as error:
        reason = error.error_string.rstrip(".")
        raise AudioError(path, f"it cannot be decoded ({reason}); convert it with `ffmpeg -i IN OUT.flac`") from None


def _to_mono(channels: Wave, path: Path, span: Span | None) -> Wave:
    """(T, channels) -> (T,)"""
    if span and span.channel is not None:
        if span.channel >= channels.shape[1]:
            raise AudioError(path, f"it has no channel {span.channel}, counting from 0")
        channels = channels[:, span.channel : span.channel + 1]
    wave: Wave = channels.mean(axis=1) if channels.shape[1] > 1 else np.ascontiguousarray(channels[:, 0])
    if not np.isfinite(wave).all():
        raise AudioError(path, "it holds samples that are NaN or infinite")
    return wave


def _read(file: soundfile.SoundFile, path: Path, start: int, count: int, span: Span | None) -> Wave:
    file.seek(start)
    wave = _to_mono(file.read(count, dtype="float32", always_2d=True), path, span)
    if len(wave) < count:
        raise AudioError(path, TRUNCATED)
    return wave


def probe(path: Path) -> tuple[int, int]:
    """Return the number of samples and the sample rate."""
    with open_audio(path) as file:
        return file.frames, file.samplerate


def read_crop(
    path: Path, sample_rate: int, samples: int, position: float, start: int | None = None, span: Span | None = None
) -> Wave:
    """Decode a crop of `samples` samples from a file, or from a span of it, without reading the rest.

    The crop begins at the sample `start` if that is given. Otherwise `position`, in [0, 1), picks one of the possible
    starts. A clip that is shorter than the crop is padded with zeros.
    """
    with open_audio(path) as file:
        first, end, _ = span or Span(0, file.frames)
        length = end - first
        ratio = file.samplerate / sample_rate
        needed = math.ceil(samples * ratio)
        offset = int(position * (max(length - needed, 0) + 1)) if start is None else round(start * ratio)
        margin = 0 if ratio == 1 else math.ceil(RESAMPLER_MARGIN * max(ratio, 1))
        before = min(margin, offset)
        count = before + min(needed + margin, max(length - offset, 0))
        wave = _read(file, path, first + offset - before, count, span)
        if ratio != 1:
            wave = soxr.resample(wave, file.samplerate, sample_rate)
    wave = wave[round(before / ratio) :][:samples]
    return np.pad(wave, (0, samples - len(wave)))


def read_pieces(path: Path, sample_rate: int, span: Span | None = None) -> Iterator[Wave]:
    """Decode a file, or a span of it, in consecutive chunks."""
    with open_audio(path) as file:
        yield from resampled(decode_pieces(file, path, span), file.samplerate, sample_rate)


def decode_pieces(file: soundfile.SoundFile, path: Path, span: Span | None) -> Iterator[Wave]:
    """Decode chunks at the file's own sample rate. Some faults show, and are raised, only at the end."""
    position, end, channel = span or Span(0, file.frames)
    if not span and file.format.startswith("WAV"):
        _check_wav_length(file, path)
    energy = channel_energy = 0.0
    file.seek(position)
    while position < end:
        channels = file.read(min(CHUNK_SAMPLES, end - position), dtype="float32", always_2d=True)
        if not len(channels):
            raise AudioError(path, TRUNCATED)
        wave = _to_mono(channels, path, span)
        position += len(wave)
        if file.channels > 1 and channel is None:
            energy += float(np.square(wave).sum())
            channel_energy += float(np.square(channels).sum()) / file.channels**2
        yield wave
    if energy < CANCELLED * channel_energy:
        raise AudioError(path, "its channels are in opposite phase and cancel when mixed; keep only one of them")


def _check_wav_length(file: soundfile.SoundFile, path: Path) -> None:
    """libsndfile notes a wrong length only in its log. FFmpeg does not notice it at all."""
    size = re.search(r"^\s*data\s*: (\d+)(?: \(should be (\d+)\))?", file.extra_info, re.MULTILINE)
    file_size = re.search(r"Length : (\d+)", file.extra_info)
    if size and size[2] and int(size[2]) + 2 < int(size[1]) < UNKNOWN_WAV_SIZE:
        raise AudioError(path, f"{TRUNCATED}; to use what it has, convert it with `ffmpeg -i IN OUT.flac`")
    if size and file_size and int(file_size[1]) > int(size[1]) + SPARE_BYTES:
        with path.open("rb", buffering=0) as raw, soundfile.SoundFile(os.dup(raw.fileno())) as again:
            again.seek(again.frames)
            rest = raw.read(2**20).strip(b"\0")
        if len(rest) > SPARE_BYTES and not re.match(rb"ID3|(?!RIFF)[\w ]{4}...\0", rest, re.DOTALL):
            raise AudioError(
                path, "it has more audio than its header states; convert it with `ffmpeg -ignore_length 1`"
            )


def resampled(pieces: Iterable[Wave], sample_rate: int, new_sample_rate: int) -> Iterator[Wave]:
    if sample_rate == new_sample_rate:
        yield from pieces
    else:
        resampler = soxr.ResampleStream(sample_rate, new_sample_rate, 1)
        yield from map(resampler.resample_chunk, pieces)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def in_blocks(pieces: Iterable[Wave], size: int) -> Iterator[Wave]:
    """Regroup a stream of chunks into blocks of `size` samples. The last block may be shorter."""
    pending = np.empty(0, np.float32)
    for piece in pieces:
        pending = np.concatenate([pending, piece])
        while len(pending) >= size:
            block, pending = np.split(pending, [size])
            yield block
    if len(pending):
        yield pending


def read_whole(
    path: Path, sample_rate: int, max_seconds: float = math.inf, span: Span | None = None, edit: Edit | None = None
) -> Wave:
    """Decode a file, or a span of it, into one array. Stops after `max_seconds`, or where the `edit` ends."""
    with open_audio(path) as file:
        first, end, _ = span or Span(0, file.frames)
        if edit:
            wave = edit.gain * np.concatenate(
                [_read(file, path, first + start, stop - start, span) for start, stop in edit.parts]
            )
            fade = np.sin(np.linspace(0, np.pi / 2, min(round(FADE * file.samplerate), len(wave)))) ** 2
            if edit.parts[0][0] > 0:
                wave[: len(fade)] *= fade
            if edit.parts[-1][1] < end - first:
                wave[-len(fade) :] *= fade[::-1]
        else:
            wave = _read(file, path, first, int(min(end - first, max_seconds * file.samplerate)), span)
        return wave if file.samplerate == sample_rate else soxr.resample(wave, file.samplerate, sample_rate)


def write_pieces(path: Path, pieces: Iterable[Wave], sample_rate: int) -> tuple[int, float]:
    """Write a stream of chunks in the format that the suffix names, limiting any peaks beyond full scale.

    Returns the number of samples written, and their peak before the limiter.
    """
    if not (kind := FORMATS.get(path.suffix.lower())):
        raise AudioError(path, f"the name of an output must end in one of {', '.join(FORMATS)}")
    written = 0
    limiter = Limiter(sample_rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic(path) as temporary:
            with soundfile.SoundFile(_os_path(temporary), "w", sample_rate, 1, format=kind) as file:
                for piece in limiter(pieces):
                    if not np.isfinite(piece).all():
                        raise AudioError(path, "it was not written, since the model gave NaN or infinite samples")
                    file.write(piece)
                    written += len(piece)
            # An encoder writes its last block when the file is closed, and libsndfile ignores errors there.
            if kind != "WAV" and _count_samples(temporary) < written:
                raise AudioError(path, "it cannot be written to its end; the disk may be full")
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"it cannot be written ({error.error_string.rstrip('.')})") from None
    return written, limiter.peak


def _count_samples(path: Path) -> int:
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(_os_path(path)) as file:
        return sum(map(len, file.blocks(CHUNK_SAMPLES, dtype="float32")))
    return 0
