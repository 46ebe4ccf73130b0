"""The Vocos generator (Siuzdak, 2023; arXiv 2306.00814): ConvNeXt blocks at the frame rate, then an inverse STFT."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from einops import rearrange
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import gelu

from tenuto.dsp import STFT, AudioSpec, InverseSTFT, mel_bank
from tenuto.models.base import CheckpointedBlock, Generator

KERNEL = 7
NORM_EPSILON = 1e-6
MAX_MAGNITUDE = 100.0


@dataclass(frozen=True)
class VocosConfig:
    """The defaults are the published sizes."""

    kind: Literal["vocos"] = "vocos"
    channels: PositiveInt = 512
    hidden_channels: PositiveInt = 1536
    blocks: PositiveInt = 8
    amplitude_prior: bool = False
    refinements: NonNegativeInt = 0

    def check(self, audio: AudioSpec) -> None:
        """The network fits any `audio` section, because its inverse STFT is built from that section."""
        if (self.amplitude_prior or self.refinements) and audio != audio.for_mel_loss(audio.fmax):
            raise ValueError("model.amplitude_prior and model.refinements need an unscaled mel, with no audio.mel_gain")

    def build(self, audio: AudioSpec) -> Generator:
        return Vocos(self, audio)


class ConvNeXtBlock(CheckpointedBlock):
    """A ConvNeXt block (Liu et al., 2022; arXiv 2201.03545) in one dimension. (B, F, C) -> (B, F, C)."""

    def __init__(self, channels: int, hidden_channels: int, scale: float) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(channels, channels, KERNEL, padding=KERNEL // 2, groups=channels)
        self.norm = nn.LayerNorm(channels, NORM_EPSILON)
        self.expand = nn.Linear(channels, hidden_channels)
        self.project = nn.Linear(hidden_channels, channels)
        self.scale = nn.Parameter(torch.full((channels,), scale))

    def _forward(self, x: Tensor) -> Tensor:
        mixed = self.norm(self.depthwise(x.transpose(1, 2)).transpose(1, 2))
        branch: Tensor = self.project(gelu(self.expand(mixed)))
        return x + self.scale * branch


class AmplitudePrior(nn.Module):
    """Log-mel (B, C, F) -> log-magnitude (B, bins, F), by the pseudo-inverse of the mel filters.

    The network then predicts only a correction to it, as in FreeV (Lv et al., 2024; arXiv 2406.08196).
    """

    def __init__(self, audio: AudioSpec) -> None:
        super().__init__()
        self.inverse = nn.Buffer(torch.linalg.pinv(mel_bank(audio).double(), rtol=1e-4).float())

    def forward(self, mel: Tensor) -> Tensor:
        return self.magnitude(mel).log()

    def magnitude(self, mel: Tensor) -> Tensor:
        return (self.inverse @ mel.exp()).abs().clamp(min=1e-5)


class Refinement(nn.Module):
    """Post-processing with no weights: rescale the waveform's spectrum, band by band, towards the input mel.

    It is like an iteration of Griffin and Lim (1984) that starts from the network's phases and keeps its harmonics.
    """

    def __init__(self, audio: AudioSpec) -> None:
        super().__init__()
        self.stft, self.inverse_stft, self.mel_floor = STFT(audio), InverseSTFT(audio), audio.mel_floor
        bank = mel_bank(audio)
        self.bank = nn.Buffer(bank, persistent=False)
        self.bands_to_bins = nn.Buffer(bank.T / bank.sum(0)[:, None].clamp(min=1e-12), persistent=False)

    def forward(self, wave: Tensor, mel: Tensor) -> Tensor:
        magnitude, phase = self.stft.polar(wave)
        log_gain = mel - (self.bank @ magnitude).clamp(min=self.mel_floor).log()
        refined: Tensor = self.inverse_stft(magnitude * (self.bands_to_bins @ log_gain).exp(), phase)
        return refined


class Vocos(Generator):
    def __init__(self, config: VocosConfig, audio: AudioSpec) -> None:
        super().__init__()
        self.input = nn.Conv1d(audio.bands, config.channels, KERNEL, padding=KERNEL // 2)
        self.input_norm = nn.LayerNorm(config.channels, NORM_EPSILON)
        self.blocks = nn.Sequential(
            *(ConvNeXtBlock(config.channels, config.hidden_channels, 1 / config.blocks) for _ in range(config.blocks))
        )
        self.output_norm = nn.LayerNorm(config.channels, NORM_EPSILON)
        for module in self.modules():  # the head is made afterwards, and keeps PyTorch's initialisation
            if isinstance(module, nn.Conv1d | nn.Linear) and module.bias is not None:
                nn.init.normal_(module.weight, std=0.02)  # the original truncates at 100 deviations, to no effect
                nn.init.zeros_(module.bias)
        self.head = nn.Linear(config.channels, audio.n_fft + 2)
        self.prior = AmplitudePrior(audio) if config.amplitude_prior else None
        self.inverse_stft = InverseSTFT(audio)
        self.refinements, self.refine = config.refinements, Refinement(audio)
        refinement_context = config.refinements * (math.ceil(audio.window / audio.hop) - 1)
        self.context = (1 + config.blocks) * (KERNEL // 2) + audio.overlap + refinement_context

    def forward(self, mel: Tensor) -> Tensor:
        x = self.output_norm(self.blocks(self.input_norm(self.input(mel).transpose(1, 2))))
        with torch.autocast(x.device.type, enabled=False):
            log_magnitude, phase = rearrange(self.head(x.float()), "b f (two c) -> two b c f", two=2)
            if self.prior is not None:
                log_magnitude = log_magnitude + self.prior(mel)
            # Clamp before the exponential, because its overflow would make the gradient NaN.
            wave: Tensor = self.inverse_stft(log_magnitude.clamp(max=math.log(MAX_MAGNITUDE)).exp(), phase)
            for _ in range(self.refinements if self.postprocess else 0):
                wave = self.refine(wave, mel)
        return wave
