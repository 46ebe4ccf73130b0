"""Vocoder inference. Validation, `tenuto vocode` and the Python API all use this code."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.chunking import WINDOW, apply_in_chunks, keeping_length
from tenuto.data.audio import AudioError, Wave
from tenuto.data.batches.mels import read_mel_pieces
from tenuto.dsp import AudioSpec, LogMel
from tenuto.inference.mel_scale import check_scale
from tenuto.inference.module import VocoderModule
from tenuto.models.base import Generator
from tenuto.runtime.messages import TenutoError

Array = NDArray[np.floating] | Tensor


class Vocoder:
    """Turns mono audio (T,) at `sample_rate`, or a log-mel (bands, F), into float32 audio. It never normalises."""

    def __init__(self, generator: Generator, audio: AudioSpec) -> None:
        self.audio = audio
        self.network = generator
        self._device = next(generator.parameters()).device
        self._mel = LogMel(audio).to(self._device)

    @property
    def sample_rate(self) -> int:
        return self.audio.sample_rate

    def mel(self, wave: Array) -> NDArray[np.float32]:
        """The log-mel (bands, F) that this model expects. The audio is zero-padded to a whole number of hops."""
        parts = [part.cpu() for part in mel_chunks(self._mel, [checked(wave, (1,), self.audio)])]
        return torch.cat([torch.empty(self.audio.bands, 0), *parts], -1).numpy()

    def vocode(self, source: Array) -> Wave:
        """The waveform for a log-mel, or the copy synthesis of a waveform."""
        if not isinstance(source, np.ndarray | Tensor):
            raise TenutoError(
                f"vocode takes one array, not a {type(source).__name__}. Call it for each clip, or give one clip's "
                "pieces to stream."
            )
        return join(self.stream(source))

    def stream(self, source: Array | Iterable[Array], window: int = WINDOW) -> Iterator[Wave]:
        """Yield the audio in chunks, from one array or from consecutive pieces of any size.

        A smaller `window`, in frames, gives the first chunk sooner and the same samples.
        """
        if window < 1:
            raise TenutoError(f"The window is a number of frames and must be positive, not {window}.")
        is_whole = isinstance(source, np.ndarray | Tensor) or not isinstance(source, Iterable)
        given: Iterator[Any] = iter([source] if is_whole else source)
        if (first := next((checked(piece, (1, 2), self.audio, is_whole) for piece in given), None)) is None:
            return
        pieces = chain([first], (checked(piece, (first.ndim,), self.audio) for piece in given))
        if first.ndim == 2:
            check_scale("The mel", first, self._mel)
            yield from self._synthesise(pieces, window)
        else:
            yield from keeping_length(
                lambda waves: self._synthesise(mel_chunks(self._mel, waves, window), window), pieces
            )

    def module(self) -> VocoderModule:
        """A copy of this vocoder as a batched, differentiable `torch.nn.Module`, with its mel front end."""
        return VocoderModule(deepcopy(self.network), self.audio).to(self._device).eval()

    def _synthesise(self, mels: Iterable[Tensor], window: int) -> Iterator[Wave]:
        def synthesise(mel: Tensor) -> Tensor:
            wave: Tensor = self.network(mel[None].to(self._device))[0]
            return wave

        for chunk in apply_in_chunks(synthesise, mels, self.network.context, gives=self.audio.hop, window=window):
            yield chunk.cpu().numpy()


def vocode_file(vocoder: Vocoder, path: Path) -> Iterator[Wave]:
    """The audio of a .npy log-mel, in chunks."""
    pieces = map(torch.from_numpy, read_mel_pieces(path, vocoder.audio.bands))
    first = next(pieces)
    try:
        check_scale(str(path), first, vocoder._mel)
    except TenutoError as error:  # the other files of a folder are still converted
        raise AudioError(path, "it" + str(error).removeprefix(str(path)).rstrip(".")) from None
    return vocoder._synthesise(chain([first], pieces), WINDOW)


def mel_chunks(log_mel: LogMel, waves: Iterable[Tensor], window: int = WINDOW) -> Iterator[Tensor]:
    """Yield the log-mel (bands, F) of consecutive pieces of audio, in chunks."""

    def analyse(wave: Tensor) -> Tensor:
        mel: Tensor = log_mel(wave[None].to(log_mel.bank.device))[0]
        return mel

    return apply_in_chunks(analyse, waves, log_mel.audio.overlap, takes=log_mel.audio.hop, window=window)


def checked(array: Array, dimensions: tuple[int, ...], audio: AudioSpec, either_way: bool = False) -> Tensor:
    """Convert audio or a log-mel to a float tensor. Refuse a wrong shape, integers, and NaN or infinite values.

    With `either_way`, a mel may be (F, bands). A piece of one may not, since it could have as many frames as bands.
    """
    if not isinstance(array, np.ndarray | Tensor | list | tuple):
        raise TenutoError(f"Expected a NumPy array or a tensor, not a {type(array).__name__}.")
    piece = array.detach() if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))
    if 2 in dimensions and piece.ndim == 3 and len(piece) == 1:  # a batch of one mel
        piece = piece[0]
    if piece.ndim == 2 and len(piece) != audio.bands and piece.shape[1] == audio.bands and either_way:
        piece = piece.T.contiguous()
    if piece.ndim not in dimensions or (piece.ndim == 2 and len(piece) != audio.bands):
        shapes = {1: "mono audio (samples,)", 2: f"a log-mel ({audio.bands}, frames)"}
        raise TenutoError(f"Expected {' or '.join(shapes[count] for count in dimensions)}, not {tuple(piece.shape)}.")
    if not piece.is_floating_point():
        raise TenutoError(f"Expected floating-point values, not {piece.dtype}. Audio lies between -1 and 1.")
    if not piece.isfinite().all():
        raise TenutoError("The input holds values that are NaN or infinite.")
    return piece.float()


def join(chunks: Iterable[Wave]) -> Wave:
    return np.concatenate([np.empty(0, np.float32), *chunks])
