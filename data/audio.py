"""One decoder, which gives finite mono audio at the rate asked for, and one writer, which clips."""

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
PIECE = 2**16  # samples read at a time
SETTLE = 256  # samples, at the lower of the two rates, that the resampler needs on each side of a crop
MP3_WARM_UP = 12 * 1152  # an MP3 frame borrows bits from those before it, so the first few after a seek are wrong


class AudioError(TenutoError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


class _Reader(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Or soundfile would seek after every read, and each seek costs an MP3 a gap in the sound."""
        return False


def _native(path: Path) -> str | bytes:
    """As bytes, a name that is not valid in the locale's encoding opens too."""
    return str(path) if sys.platform == "win32" else os.fsencode(path)


@contextmanager
def opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        with _Reader(_native(path)) as file:
            if file.frames <= 0:
                raise AudioError(path, "it holds no samples")
            if file.samplerate not in limits.RATES or file.channels > limits.CHANNELS:
                raise AudioError(path, f"its header states {file.channels} channels at {file.samplerate:,} Hz")
            yield file
    except soundfile.LibsndfileError as error:
        if not path.is_file():
            raise AudioError(path, "there is no such file") from None
        reason = error.error_string.rstrip(".")
        raise AudioError(path, f"it cannot be decoded as WAV, FLAC, MP3 or Ogg ({reason})") from None


@contextmanager
def _muted() -> Iterator[None]:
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
    """The samples and the sample rate that the header states."""
    with opened(path) as file:
        return file.frames, file.samplerate


def read_crop(path: Path, sample_rate: int, samples: int, position: float, start: int | None = None) -> Wave:
    """Read only the crop, at `position` in [0, 1) of the possible starts or else from the sample `start`.

    A short clip gets trailing zeros.
    """
    with opened(path) as file:
        ratio = file.samplerate / sample_rate
        needed = math.ceil(samples * ratio)
        chosen = start is not None
        start = int(position * (max(file.frames - needed, 0) + 1)) if start is None else round(start * ratio)
        margin = 0 if ratio == 1 else math.ceil(SETTLE * max(ratio, 1))
        mp3 = file.format == "MP3"
        lead = min(margin + MP3_WARM_UP * mp3, start)
        with _muted() if mp3 else nullcontext():  # the decoder complains about each warm-up frame
            file.seek(start - lead)
            wave = _read(file, path, lead + needed + margin)
        if len(wave) < lead + min(needed, file.frames - start):
            if mp3 and start and not chosen:  # many an MP3 states no length, and the decoder's estimate runs long
                return read_crop(path, sample_rate, samples, position / 2)
            if not (mp3 and len(wave)):
                raise AudioError(path, "it ends before its header says it does")
        if ratio != 1:
            wave = soxr.resample(wave, file.samplerate, sample_rate)
    wave = wave[round(lead / ratio) :][:samples]
    return np.pad(wave, (0, samples - len(wave)))


def read_pieces(path: Path, sample_rate: int) -> Iterator[Wave]:
    """The whole file, a piece at a time."""
    with opened(path) as file:
        yield from resampled(pieces_of(file, path), file.samplerate, sample_rate)


def pieces_of(file: soundfile.SoundFile, path: Path) -> Iterator[Wave]:
    while len(wave := _read(file, path, PIECE)):
        yield wave


def resampled(pieces: Iterable[Wave], rate: int, new_rate: int) -> Iterator[Wave]:
    if rate == new_rate:
        yield from pieces
    else:
        resampler = soxr.ResampleStream(rate, new_rate, 1)
        yield from map(resampler.resample_chunk, pieces)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def in_blocks(pieces: Iterable[Wave], size: int) -> Iterator[Wave]:
    """The same samples in blocks of `size`, and a shorter one at the end."""
    held = np.empty(0, np.float32)
    for piece in pieces:
        held = np.concatenate([held, piece])
        while len(held) >= size:
            block, held = np.split(held, [size])
            yield block
    if len(held):
        yield held


def read_whole(path: Path, sample_rate: int, most: float = math.inf) -> Wave:
    """No more than `most` seconds of it."""
    with opened(path) as file:
        wave = _read(file, path, wanted := int(min(file.frames, most * file.samplerate)))
        if len(wave) < wanted and file.format != "MP3":  # whose length may be an estimate
            raise AudioError(path, "it ends before its header says it does")
        return wave if file.samplerate == sample_rate else soxr.resample(wave, file.samplerate, sample_rate)


def write_pieces(path: Path, pieces: Iterable[Wave], sample_rate: int) -> tuple[int, int]:
    """Write at the level given, in the format that the suffix names. Returns the samples written and clipped."""
    if path.suffix.lower() not in FORMATS:
        raise AudioError(path, f"the name of an output must end in one of {', '.join(FORMATS)}")
    written = clipped = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            atomic(path) as scratch,
            soundfile.SoundFile(_native(scratch), "w", sample_rate, 1, format=FORMATS[path.suffix.lower()]) as file,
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
