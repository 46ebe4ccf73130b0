"""Scoring held-out clips of any length, a window at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tenuto.chunks import in_windows
from tenuto.data.audio import AudioError, Wave, read_pieces
from tenuto.data.corpus import Clip, Corpus
from tenuto.dsp import AudioSpec, LogMel
from tenuto.inference import Vocoder
from tenuto.messages import warn
from tenuto.models.base import Generator

SAMPLE_CLIPS = 4
SAMPLE_SECONDS = 10


class Sample(NamedTuple):
    """The start of a held-out clip. Row 0 is the recording and row 1 the model's copy of it."""

    name: str
    waves: Wave  # (2, T)
    mels: Wave  # (2, bands, F)


class _Opening:
    """Keeps the first `length` positions of a stream."""

    def __init__(self, length: int) -> None:
        self.room, self.parts = length, list[Tensor]()

    def add(self, part: Tensor) -> Tensor:
        if self.room > 0:
            self.parts.append(part[..., : self.room])
            self.room -= part.shape[-1]
        return part

    def whole(self) -> Wave:
        return torch.cat(self.parts, -1).numpy()


class Validator:
    def __init__(self, generator: Generator, audio: AudioSpec, clips: Corpus) -> None:
        self.vocoder, self.audio, self.clips = Vocoder(generator, audio), audio, clips
        self.mel = LogMel(replace(audio, fmax=None))  # the whole band, whatever the model is given

    def __call__(self, show: Callable[[Sample], None], interrupted: Callable[[], bool]) -> float | None:
        """The mean over clips of the L1 between log-mels; None if interrupted or if no clip could be read."""
        audio, errors = self.audio, []
        for index, clip in enumerate(self.clips):
            length = SAMPLE_SECONDS * audio.sample_rate
            waves, mels = _Opening(length), _Opening(length // audio.hop)
            total, count = 0.0, 0
            try:
                for pair in in_windows(self.mel, map(waves.add, self._pairs(clip)), audio.overlap, takes=audio.hop):
                    if interrupted():
                        return None
                    real, fake = mels.add(pair)
                    total, count = total + float((real - fake).abs().sum()), count + real.numel()
                if not count:
                    raise AudioError(clip.path, "it gives no samples")
            except AudioError as error:
                warn(f"left out of this validation: {error}.")
                continue
            errors.append(total / count)
            if index < SAMPLE_CLIPS:
                show(Sample(f"{index}_{clip.path.stem}", waves.whole(), mels.whole()))
        return sum(errors) / len(errors) if errors else None

    def _pairs(self, clip: Clip) -> Iterator[Tensor]:
        """Consecutive pieces (2, T) of the recording over its copy."""
        waiting = np.empty(0, np.float32)  # read, but not yet vocoded

        def remembered() -> Iterator[Wave]:
            nonlocal waiting
            for piece in read_pieces(clip.path, self.audio.sample_rate):
                waiting = np.concatenate([waiting, piece])
                yield piece

        for fake in self.vocoder.stream(remembered()):
            real, waiting = np.split(waiting, [len(fake)])
            yield torch.from_numpy(np.stack([real, fake]))
