"""Mels from an acoustic model, as .npy files: reading them, and pairing them with the recordings by name."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenuto.data.audio import AudioError, Wave, read_crop
from tenuto.data.corpus import Clip
from tenuto.data.lists import walk
from tenuto.runtime.messages import TenutoError, warn

PIECE = 1024  # frames read at a time


def open_mel(path: Path, bands: int, frames_first: bool = False) -> Wave:
    """A map (bands, F) of an array that is bands by frames or frames by bands, with or without a batch axis.

    `frames_first` says which of the two a square one is.
    """
    try:
        mel: Wave = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise AudioError(path, f"it is not a plain NumPy array ({error})") from None
    except OSError as error:
        raise AudioError(path, f"it cannot be read ({error.strerror})") from None
    mel = mel[0] if mel.ndim == 3 and len(mel) == 1 else mel
    if mel.ndim != 2 or bands not in mel.shape or not mel.size or mel.dtype.kind != "f":
        raise AudioError(path, f"it is {mel.dtype} {mel.shape}, but this model takes floats ({bands}, frames)")
    return mel.T if len(mel) != bands or (frames_first and mel.shape[1] == bands) else mel


def read_frames(path: Path, bands: int, start: int, count: int, frames_first: bool = False) -> Wave:
    # Mapped anew each time, since the pages of a lasting map would stay resident.
    frames = np.array(open_mel(path, bands, frames_first)[:, start : start + count], np.float32)
    if not np.isfinite(frames).all():
        raise AudioError(path, "it holds values that are NaN or infinite")
    return frames


def read_mel_pieces(path: Path, bands: int, frames_first: bool | None = None) -> Iterator[Wave]:
    frames = open_mel(path, bands).shape[1]
    if frames == bands and frames_first is None:
        warn(f"{path} has as many frames as bands, and is taken as bands by frames.")
    return (read_frames(path, bands, start, PIECE, bool(frames_first)) for start in range(0, frames, PIECE))


class MelFolder:
    """A clip's mel has its name with .npy, in any subfolder. Among namesakes, the folders' names decide."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise TenutoError(f"data.mels={folder} is not a folder. Name the one that holds the .npy files.")
        self.folder, self._by_stem = folder, defaultdict[str, list[str]](list)
        for entry in walk(folder, {".npy"}):
            self._by_stem[entry.path.stem].append(entry.name)

    def of(self, clip: Clip) -> Path:
        names = self._by_stem.get(clip.path.stem, [])
        if len(names) > 1:
            names = [name for name in names if Path(name).parent.name == clip.path.parent.name] or names
        if len(names) != 1:
            raise AudioError(clip.path, f"{self.folder} has {'several files' if names else 'no'} {clip.path.stem}.npy")
        return self.folder / names[0]


@dataclass(frozen=True)
class Pairing:
    """Frame f of a given mel belongs to the samples from f x hop + shift on."""

    sample_rate: int
    hop: int
    bands: int
    extra_frames: int  # that the model needs beyond a crop's hops: one with centred framing
    shift: int
    frames_first: bool

    def aligned(self, pieces: Iterator[Wave]) -> Iterator[Wave]:
        """A recording, moved to where its mel puts it."""
        yield np.pad(next(pieces), (max(-self.shift, 0), 0))[max(self.shift, 0) :]
        yield from pieces

    def read(self, audio: Path, mel: Path, samples: int, position: float) -> tuple[Wave, Wave]:
        """A crop (T,) with its frames (bands, F). A short clip is completed with silence."""
        frames, length = samples // self.hop + self.extra_frames, open_mel(mel, self.bands).shape[1]
        first = int(self.shift < 0 < length - 1)
        start = first + int(position * (max(length - first - frames, 0) + 1))
        crop = read_frames(mel, self.bands, start, frames, self.frames_first)
        wave = read_crop(audio, self.sample_rate, samples, 0, start=max(start * self.hop + self.shift, 0))
        return wave, np.pad(crop, [(0, 0), (0, frames - crop.shape[1])], constant_values=crop.min())


class GivenMels(NamedTuple):
    folder: MelFolder
    pairing: Pairing
