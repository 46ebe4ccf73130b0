"""The one path from sound or mels to sound: for validation, samples, `vocode` and streaming."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto import checkpoint
from tenuto.chunks import WINDOW, in_windows
from tenuto.data.audio import Wave
from tenuto.devices import pick_device
from tenuto.dsp import AudioSpec, LogMel
from tenuto.messages import TenutoError
from tenuto.models.base import Generator

Array = NDArray[np.floating] | Tensor


class Vocoder:
    """Takes mono audio (T,) at `sample_rate`, or a log-mel (bands, F). Gives float32 audio, never rescaled."""

    def __init__(self, generator: Generator, audio: AudioSpec) -> None:
        self.audio = audio
        self._generator = generator
        self._device = next(generator.parameters()).device
        self._mel = LogMel(audio).to(self._device)

    @property
    def sample_rate(self) -> int:
        return self.audio.sample_rate

    def mel(self, wave: Array) -> NDArray[np.float32]:
        """The log-mel (bands, F) that this model expects. Zeros complete the last hop."""
        parts = [part.cpu() for part in self._analyse([self._checked(wave, (1,))])]
        return torch.cat([torch.empty(self.audio.bands, 0), *parts], -1).numpy()

    def vocode(self, source: Array) -> Wave:
        return np.concatenate([np.empty(0, np.float32), *self.stream(source)])

    def stream(self, source: Array | Iterable[Array], window: int = WINDOW) -> Iterator[Wave]:
        """Yield the audio in chunks, from one array or from consecutive pieces of any size.

        A smaller `window`, in frames, gives the first chunk sooner and the same samples.
        """
        if window < 1:
            raise TenutoError(f"The window is a number of frames and must be positive, not {window}.")
        given = iter([source] if isinstance(source, np.ndarray | Tensor) else source)
        if (head := next(given, None)) is None:
            return
        first = self._checked(head, (1, 2))
        pieces = chain([first], (self._checked(piece, (first.ndim,)) for piece in given))
        if first.ndim == 2:
            yield from self._synthesise(pieces, window)
            return
        owed = 0  # samples taken in and not yet given out

        def counted() -> Iterator[Tensor]:
            nonlocal owed
            for piece in pieces:
                owed += len(piece)
                yield piece

        for chunk in self._synthesise(self._analyse(counted(), window), window):
            chunk = chunk[:owed]
            owed -= len(chunk)
            yield chunk

    def _analyse(self, waves: Iterable[Tensor], window: int = WINDOW) -> Iterator[Tensor]:
        def analyse(wave: Tensor) -> Tensor:
            mel: Tensor = self._mel(wave[None].to(self._device))[0]
            return mel

        return in_windows(analyse, waves, self.audio.overlap, takes=self.audio.hop, window=window)

    def _synthesise(self, mels: Iterable[Tensor], window: int) -> Iterator[Wave]:
        def synthesise(mel: Tensor) -> Tensor:
            wave: Tensor = self._generator(mel[None].to(self._device))[0]
            return wave

        for chunk in in_windows(synthesise, mels, self._generator.context, gives=self.audio.hop, window=window):
            yield chunk.cpu().numpy()

    def _checked(self, array: Array, ranks: tuple[int, ...]) -> Tensor:
        piece = array.detach() if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))
        if piece.ndim not in ranks or (piece.ndim == 2 and len(piece) != self.audio.bands):
            shapes = {1: "mono audio (samples,)", 2: f"a log-mel ({self.audio.bands}, frames)"}
            raise TenutoError(f"Expected {' or '.join(shapes[rank] for rank in ranks)}, not {tuple(piece.shape)}.")
        if not piece.is_floating_point():
            raise TenutoError(f"Expected floating-point values, not {piece.dtype}. Audio lies between -1 and 1.")
        if not piece.isfinite().all():
            raise TenutoError("The input holds values that are NaN or infinite.")
        return piece.float()


def load(model: str | Path, device: str | None = None) -> Vocoder:
    """Open a checkpoint file, or the newest checkpoint of a run folder."""
    path = Path(model)
    if not path.exists():
        raise TenutoError(f"{path} does not exist. Give a run folder or a checkpoint file.")
    found = checkpoint.newest(path, lazy=True) if path.is_dir() else (path, checkpoint.read(path, lazy=True))
    if found is None:
        raise TenutoError(f"{path} holds no checkpoints/. Give the folder that was train's --out, or a checkpoint.")
    config, state = found[1].config, found[1].state
    generator = config.model.build(config.audio)
    generator.load_state_dict(state.get("average", state["generator"]))
    return Vocoder(generator.requires_grad_(False).eval().to(pick_device(device)), config.audio)
