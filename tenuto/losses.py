"""The losses, all in fp32. Each is a mean over the batch, so micro-batches add up by their share of it."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from tenuto.dsp import AudioSpec, LogMel


@dataclass(frozen=True)
class LossConfig:
    """The adversarial objective, and the weights of the generator's losses. The defaults are HiFi-GAN's."""

    objective: Literal["least_squares", "hinge"] = "least_squares"
    reduction: Literal["sum", "mean"] = "sum"
    adversarial: NonNegativeFloat = 1.0
    feature_matching: NonNegativeFloat = 2.0
    mel: NonNegativeFloat = 45.0
    mel_fmax: PositiveFloat | None = None
    multiscale_mel: NonNegativeFloat = 0.0
    kl: NonNegativeFloat = 1.0
    duration: NonNegativeFloat = 1.0

    def miss(self, scores: Tensor, real: bool) -> Tensor:
        """How far a critic's scores are from calling the sound real, or generated."""
        scores = scores.float()
        if self.objective == "hinge":
            return (1 - scores if real else 1 + scores).relu().mean()
        return (1 - scores if real else scores).square().mean()


@dataclass(frozen=True)
class WaveformLossConfig:
    """The base of a plug-in's loss."""

    weight: PositiveFloat = 1.0

    def build(self, audio: AudioSpec) -> nn.Module:
        """A module that maps real and generated waveforms (B, T) to one number, the mean over the batch."""
        raise NotImplementedError


def feature_matching_loss(real_features: list[Tensor], fake_features: list[Tensor]) -> Tensor:
    pairs = zip(real_features, fake_features, strict=True)
    return torch.stack([(fake - real).abs().mean(dtype=torch.float32) for real, fake in pairs]).sum()


class MelLoss(nn.Module):
    """The L1 distance between log-mels, summed over specifications."""

    def __init__(self, specs: list[AudioSpec], factor: float = 1.0) -> None:
        super().__init__()
        self.mels = nn.ModuleList(LogMel(spec) for spec in specs)
        self.factor = factor

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        return self.factor * torch.stack([l1_loss(mel(fake), mel(real)) for mel in self.mels]).sum()


def mel_loss(audio: AudioSpec, fmax: float | None) -> MelLoss:
    return MelLoss([audio.for_errors(fmax)])


def multiscale_mel_loss(sample_rate: int) -> MelLoss:
    """BigVGAN v2's: windows of 32 to 2,048 samples with 5 to 320 bands, in base-10 logarithms."""
    specs = [
        AudioSpec(sample_rate, size, size, size // 4, size * 5 // 32, fmax=None, framing="centered", power_epsilon=0)
        for size in (32, 64, 128, 256, 512, 1024, 2048)
    ]
    return MelLoss(specs, factor=1 / math.log(10))
