"""Reading and writing audio files. Every reader returns finite mono float32 samples at the requested sample rate."""

import math
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from tenuto.data import mp3
from tenuto.data.headers import last_ogg_page_samples, length_problem
from tenuto.data.limiter import Limiter
from tenuto.runtime import limits
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError, warn

Wave = NDArray[np.float32]
Span = tuple[int, int]  # a part of a recording: its first sample and the one after its last, at the file's own rate

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".mp3": "MP3", ".ogg": "OGG"}
SUFFIXES = {*FORMATS, ".oga", ".opus"}
VIDEO = {".avi", ".mkv", ".mov", ".mp4", ".webm"}
OTHER_AUDIO = {".aac", ".aif", ".aiff", ".m4a", ".sph", ".wma", *VIDEO}  # named, so that none is overlooked
CONVERT = "convert it to WAV, FLAC, MP3 or Ogg, as with `ffmpeg -i IN -vn OUT.flac`"
ANY_AUDIO = SUFFIXES | OTHER_AUDIO
CHUNK_SAMPLES = 2**16  # samples read at a time
RESAMPLER_MARGIN = 256  # samples, at the lower of the two sample rates, that the resampler needs on each side of a crop
MP3_WARM_UP = 12 * 1152  # an MP3 frame uses bits of earlier frames, so the first few after a seek decode wrongly
CANCELLED = 0.05  # the mix has less than this fraction of the energy that unrelated channels would give
FAR_INTO_MP3 = 30  # seconds, from which a seek goes by an index of the frames
_STDERR_LOCK = threading.Lock()


class AudioError(TenutoError):
    """A problem with one file. The caller may skip that file and go on."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


class _Reader(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Stop soundfile from seeking after every read. In an MP3, each seek leaves a gap in the audio."""
        return False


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


@contextmanager
def open_audio(path: Path, known_file: bool = False) -> Iterator[soundfile.SoundFile]:
    """Open a recording and check its header. libsndfile's errors inside the block become AudioError."""
    # Opening a FIFO would block. The check is a noticeable part of a scan, which has already made it.
    if not known_file and not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a long name)
        raise AudioError(path, why_no_file(path))
    try:
        with _Reader(_os_path(path)) as file:
            if file.frames <= 0:
                raise AudioError(path, "its header states no samples")
            if file.samplerate not in limits.SAMPLE_RATES or file.channels > limits.CHANNELS:
                raise AudioError(path, f"its header states {file.channels} channels at {file.samplerate:,} Hz")
            yield file
    except soundfile.LibsndfileError as error:
        if os.access(path, os.F_OK) and not os.access(path, os.R_OK):
            raise AudioError(path, "you have no permission to read it") from None
        reason = error.error_string.rstrip(".")
        raise AudioError(path, f"it cannot be decoded ({reason}); {CONVERT}") from None


@contextmanager
def _stderr_hidden() -> Iterator[None]:
    """Hide what C libraries print to stderr."""
    with _STDERR_LOCK, Path(os.devnull).open("wb") as null:
        saved = os.dup(2)
        try:
            os.dup2(null.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _seek(file: soundfile.SoundFile, path: Path, start: int, end: int) -> soundfile.SoundFile:
    """A decoder that stands exactly at `start`. Where its own seek is inexact, it decodes from an earlier sample."""
    if not start:
        return file
    target = start
    if file.format == "MP3":
        target = max(start - MP3_WARM_UP, 0)
    elif file.subtype == "VORBIS":  # libsndfile lands on the wrong sample within the last page
        target = min(start, max(file.frames - last_ogg_page_samples(path) - 1, 0))
    with _stderr_hidden() if file.format == "MP3" else nullcontext():  # the decoder complains about each warm-up frame
        skipped = 0
        is_far = file.format == "MP3" and start > FAR_INTO_MP3 * file.samplerate
        if is_far and (found := mp3.excerpt(path, file.samplerate, target, end)):
            file, skipped = _Reader(found[0]), found[1]
        file.seek(target - skipped)
        file.read(start - target, dtype="float32")
    return file


def _to_mono(wave: Wave, path: Path) -> Wave:
    wave = wave.mean(axis=1) if wave.ndim > 1 else wave
    if not np.isfinite(wave).all():
        raise AudioError(path, "it holds samples that are NaN or infinite")
    return wave


def _read(file: soundfile.SoundFile, path: Path, start: int, count: int) -> Wave:
    return _to_mono(_seek(file, path, start, start + count).read(count, dtype="float32"), path)


def probe(path: Path) -> tuple[int, int]:
    """Return the number of samples and the sample rate, according to the header."""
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
        first, end = span or (0, file.frames)
        length = end - first
        ratio = file.samplerate / sample_rate
        needed = math.ceil(samples * ratio)
        offset = int(position * (max(length - needed, 0) + 1)) if start is None else round(start * ratio)
        margin = 0 if ratio == 1 else math.ceil(RESAMPLER_MARGIN * max(ratio, 1))
        before = min(margin, offset)
        wave = _read(file, path, first + offset - before, before + min(needed + margin, max(length - offset, 0)))
        if len(wave) < before + min(needed, length - offset):
            estimated = file.format == "MP3" and not span  # the length of an MP3 may be an overestimate
            if estimated and offset and start is None:
                return read_crop(path, sample_rate, samples, position / 2)
            if not (estimated and (offset or len(wave))):
                raise AudioError(path, "it ends before its header says it does")
        if ratio != 1:
            wave = soxr.resample(wave, file.samplerate, sample_rate)
    wave = wave[round(before / ratio) :][:samples]
    return np.pad(wave, (0, samples - len(wave)))


def read_pieces(path: Path, sample_rate: int, span: Span | None = None) -> Iterator[Wave]:
    """Decode a file, or a span of it, in consecutive chunks. Warns if the file has more or less than it states."""
    with open_audio(path) as file:
        problems: list[str] = []
        yield from resampled(decode_pieces(file, path, span, problems), file.samplerate, sample_rate)
    for problem in problems:
        warn(f"{path}: {problem}.")


def decode_pieces(file: soundfile.SoundFile, path: Path, span: Span | None, problems: list[str]) -> Iterator[Wave]:
    """Decode chunks at the file's own sample rate. What shows only at the end is added to `problems`."""
    position, end = span or (0, file.frames)
    energy = channel_energy = 0.0
    file = _seek(file, path, position, end)
    while position < end and len(channels := file.read(min(CHUNK_SAMPLES, end - position), dtype="float32")):
        wave = _to_mono(channels, path)
        position += len(wave)
        if file.channels > 1:
            energy += float(np.square(wave).sum())
            channel_energy += float(np.square(channels).sum()) / file.channels**2
        yield wave
    if span and position < end:
        raise AudioError(path, f"the recording ends before {end / file.samplerate:,.2f} s")
    if not span and (problem := length_problem(file, path, position)):
        problems.append(problem)
    if energy < CANCELLED * channel_energy:
        problems.append("its channels are in opposite phase and cancel when mixed; keep only one of them")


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


def read_whole(path: Path, sample_rate: int, max_seconds: float = math.inf, span: Span | None = None) -> Wave:
    """Decode a file, or a span of it, into one array. Stops after `max_seconds`."""
    with open_audio(path) as file:
        first, end = span or (0, file.frames)
        wanted = int(min(end - first, max_seconds * file.samplerate))
        wave = _read(file, path, first, wanted)
        if len(wave) < wanted and (span or file.format != "MP3"):  # the length of an MP3 may be an overestimate
            raise AudioError(path, "it ends before its header says it does")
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
    with suppress(AudioError), open_audio(path) as file:
        return sum(map(len, decode_pieces(file, path, None, [])))
    return 0
