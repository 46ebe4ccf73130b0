"""Reading and writing audio files. Every reader returns finite mono float32 samples at the requested sample rate."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from tenuto.runtime import limits
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError

Wave = NDArray[np.float32]

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".mp3": "MP3", ".ogg": "OGG"}
SUFFIXES = {*FORMATS, ".oga", ".opus"}
CHUNK_SAMPLES = 2**16  # samples read at a time
RESAMPLER_MARGIN = 256  # samples, at the lower of the two sample rates, that the resampler needs on each side of a crop
MP3_WARM_UP = 12 * 1152  # an MP3 frame uses bits of earlier frames, so the first few after a seek decode wrongly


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


@contextmanager
def open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    """Open a recording and check its header. libsndfile's errors inside the block become AudioError."""
    try:
        with _Reader(_os_path(path)) as file:
            if file.frames <= 0:
                raise AudioError(path, "it holds no samples")
            if file.samplerate not in limits.SAMPLE_RATES or file.channels > limits.CHANNELS:
                raise AudioError(path, f"its header states {file.channels} channels at {file.samplerate:,} Hz")
            yield file
    except soundfile.LibsndfileError as error:
        if not path.is_file():
            raise AudioError(path, "there is no such file") from None
        reason = error.error_string.rstrip(".")
        raise AudioError(path, f"it cannot be decoded as WAV, FLAC, MP3 or Ogg ({reason})") from None


@contextmanager
def _stderr_hidden() -> Iterator[None]:
    """Hide what C libraries print to stderr."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _read(file: soundfile.SoundFile, path: Path, count: int) -> Wave:
    wave: Wave = file.read(count, dtype="float32")
    wave = wave.mean(axis=1) if wave.ndim > 1 else wave
    if not np.isfinite(wave).all():
        raise AudioError(path, "it holds samples that are NaN or infinite")
    return wave


def probe(path: Path) -> tuple[int, int]:
    """Return the number of samples and the sample rate, according to the header."""
    with open_audio(path) as file:
        return file.frames, file.samplerate


def read_crop(path: Path, sample_rate: int, samples: int, position: float, start: int | None = None) -> Wave:
    """Decode a crop of `samples` samples without reading the rest of the file.

    The crop begins at the sample `start` if that is given. Otherwise `position`, in [0, 1), picks one of the possible
    starts. A clip that is shorter than the crop is padded with zeros.
    """
    with open_audio(path) as file:
        ratio = file.samplerate / sample_rate
        needed = math.ceil(samples * ratio)
        exact_start = start is not None
        start = int(position * (max(file.frames - needed, 0) + 1)) if start is None else round(start * ratio)
        margin = 0 if ratio == 1 else math.ceil(RESAMPLER_MARGIN * max(ratio, 1))
        mp3 = file.format == "MP3"
        lead_in = min(margin + MP3_WARM_UP * mp3, start)
        with _stderr_hidden() if mp3 else nullcontext():  # the decoder complains about each warm-up frame
            file.seek(start - lead_in)
            wave = _read(file, path, lead_in + needed + margin)
        if len(wave) < lead_in + min(needed, file.frames - start):
            if mp3 and start and not exact_start:  # the length of an MP3 may be an overestimate
                return read_crop(path, sample_rate, samples, position / 2)
            if not (mp3 and len(wave)):
                raise AudioError(path, "it ends before its header says it does")
        if ratio != 1:
            wave = soxr.resample(wave, file.samplerate, sample_rate)
    wave = wave[round(lead_in / ratio) :][:samples]
    return np.pad(wave, (0, samples - len(wave)))


def read_pieces(path: Path, sample_rate: int) -> Iterator[Wave]:
    """Decode the whole file in consecutive chunks."""
    with open_audio(path) as file:
        yield from resampled(decode_pieces(file, path), file.samplerate, sample_rate)


def decode_pieces(file: soundfile.SoundFile, path: Path) -> Iterator[Wave]:
    while len(wave := _read(file, path, CHUNK_SAMPLES)):
        yield wave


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


def read_whole(path: Path, sample_rate: int, max_seconds: float = math.inf) -> Wave:
    """Decode the file into one array, stopping after `max_seconds`."""
    with open_audio(path) as file:
        wave = _read(file, path, wanted := int(min(file.frames, max_seconds * file.samplerate)))
        if len(wave) < wanted and file.format != "MP3":  # the length of an MP3 may be an overestimate
            raise AudioError(path, "it ends before its header says it does")
        return wave if file.samplerate == sample_rate else soxr.resample(wave, file.samplerate, sample_rate)


def write_pieces(path: Path, pieces: Iterable[Wave], sample_rate: int) -> tuple[int, int]:
    """Write a stream of chunks in the format that the suffix names, clipping them to [-1, 1].

    Returns the number of samples written and the number clipped.
    """
    if path.suffix.lower() not in FORMATS:
        raise AudioError(path, f"the name of an output must end in one of {', '.join(FORMATS)}")
    written = clipped = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            atomic(path) as temporary,
            soundfile.SoundFile(_os_path(temporary), "w", sample_rate, 1, format=FORMATS[path.suffix.lower()]) as file,
        ):
            for piece in pieces:
                if not np.isfinite(piece).all():
                    raise AudioError(path, "it was not written, since the model gave NaN or infinite samples")
                file.write(piece.clip(-1, 1))
                written += len(piece)
                clipped += int((np.abs(piece) > 1).sum())
    except soundfile.LibsndfileError as error:
        raise AudioError(path, f"it cannot be written ({error.error_string.rstrip('.')})") from None
    return written, clipped
