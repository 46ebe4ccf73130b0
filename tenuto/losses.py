"""The losses. Each is a mean, taken in fp32, over the clips that it is given."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from tenuto.dsp import STFT, AudioSpec, LogMel


class Objective:
    """The adversarial losses, from one sub-discriminator's logits for the real and the generated waveforms."""

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        raise NotImplementedError

    def generator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        raise NotImplementedError

    def correct(self, real: Tensor, fake: Tensor) -> Tensor:
        """Which logits lie on the correct side. Their fraction is logged as the accuracy, and chance is 0.5."""
        return real > fake


class LeastSquares(Objective):
    """Mao et al., 2017; arXiv 1611.04076."""

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return (1 - real).square().mean() + fake.square().mean()

    def generator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return (1 - fake).square().mean()

    def correct(self, real: Tensor, fake: Tensor) -> Tensor:
        return torch.cat([real > 0.5, fake <= 0.5])


class Hinge(Objective):
    """Lim and Ye, 2017; arXiv 1705.02894. As in Vocos and SoundStream, the generator's loss stops at a logit of 1."""

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return (1 - real).relu().mean() + (1 + fake).relu().mean()

    def generator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return (1 - fake).relu().mean()

    def correct(self, real: Tensor, fake: Tensor) -> Tensor:
        return torch.cat([real > 0, fake <= 0])


@dataclass(frozen=True)
class LossConfig:
    """The GAN objective, and the weights of the generator's losses. The defaults are HiFi-GAN's."""

    OBJECTIVES: ClassVar[dict[str, type[Objective]]] = {"least_squares": LeastSquares, "hinge": Hinge}

    objective: Literal["least_squares", "hinge"] = "least_squares"
    reduction: Literal["sum", "mean"] = "sum"  # over the sub-discriminators of each discriminator
    adversarial: NonNegativeFloat = 1.0
    feature_matching: NonNegativeFloat = 2.0
    mel: NonNegativeFloat = 45.0
    mel_fmax: PositiveFloat | None = None  # None is half the sample rate, like HiFi-GAN's fmax_for_loss
    multiscale_mel: NonNegativeFloat = 0.0
    stft: NonNegativeFloat = 0.0
    stft_resolutions: Annotated[int, Field(ge=1, le=6)] = 3
    harmonicity: NonNegativeFloat = 0.0
    kl: NonNegativeFloat = 1.0
    duration: NonNegativeFloat = 1.0

    def waveform_losses(self, audio: AudioSpec) -> dict[str, "WaveformLoss"]:
        """The optional losses between real and generated waveforms that are switched on, with those of plug-ins."""
        losses = {}
        if self.multiscale_mel:
            losses["multiscale_mel"] = WaveformLoss(multiscale_mel_loss(audio.sample_rate), self.multiscale_mel)
        if self.stft:
            losses["stft"] = WaveformLoss(STFTLoss(audio, self.stft_resolutions), self.stft)
        if self.harmonicity:
            losses["harmonicity"] = WaveformLoss(HarmonicityLoss(audio), self.harmonicity)
        for name, config in vars(self).items():  # each loss of a plug-in is a field of a subclass of this class
            if isinstance(config, WaveformLossConfig):
                losses[name] = WaveformLoss(config.build(audio), config.weight)
        return losses


@dataclass(frozen=True)
class WaveformLossConfig:
    """A plug-in derives the config of its own loss from this class."""

    weight: PositiveFloat = 1.0

    def build(self, audio: AudioSpec) -> nn.Module:
        """Return a module that maps real and generated waveforms (B, T) to a scalar, the mean over the batch."""
        raise NotImplementedError


class WaveformLoss(nn.Module):
    """Runs a loss in fp32, and holds the weight that the task gives it. A network inside the loss is not trained."""

    def __init__(self, loss: nn.Module, weight: float) -> None:
        super().__init__()
        self.loss, self.weight = loss.requires_grad_(False).eval(), weight

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        with torch.autocast(real.device.type, enabled=False):
            value: Tensor = self.loss(real, fake.float())
        return value


def feature_matching_loss(real_features: list[Tensor], fake_features: list[Tensor]) -> Tensor:
    """The L1 distance between a discriminator's activations, summed over its layers (MelGAN; arXiv 1910.06711)."""
    pairs = zip(real_features, fake_features, strict=True)
    return torch.stack([(fake - real).abs().mean(dtype=torch.float32) for real, fake in pairs]).sum()


class MelLoss(nn.Module):
    """The L1 distance between log-mel spectrograms (HiFi-GAN; arXiv 2010.05646), summed over the given resolutions."""

    def __init__(self, specs: list[AudioSpec], factor: float = 1.0) -> None:
        super().__init__()
        self.mels = nn.ModuleList(LogMel(spec) for spec in specs)
        self.factor = factor

    def forward(self, real: Tensor, fake: Tensor, targets: list[Tensor] | None = None) -> Tensor:
        """`targets` are the log-mels of `real`, if the caller has them already."""
        targets = targets or [mel(real) for mel in self.mels]
        errors = [l1_loss(mel(fake), target) for mel, target in zip(self.mels, targets, strict=True)]
        return self.factor * torch.stack(errors).sum()


def mel_loss(audio: AudioSpec, fmax: float | None) -> MelLoss:
    return MelLoss([audio.for_mel_loss(fmax)])


def multiscale_mel_loss(sample_rate: int) -> MelLoss:
    """The multi-scale mel loss of DAC (Kumar et al., 2023; arXiv 2306.06546), which BigVGAN v2 uses.

    It has windows of 32 to 2,048 samples with 5 to 320 mel bands, and takes base-10 logarithms.
    """
    specs = [
        AudioSpec(sample_rate, size, size, size // 4, size * 5 // 32, fmax=None, framing="centered", power_epsilon=0)
        for size in (32, 64, 128, 256, 512, 1024, 2048)
    ]
    return MelLoss(specs, factor=1 / math.log(10))


class STFTLoss(nn.Module):
    """Multi-resolution spectral convergence (Parallel WaveGAN; arXiv 1910.11480), on the square roots of magnitudes.

    The square root gives quiet bands more weight. The paper's log-magnitude term is left out: the mel loss is similar.
    """

    def __init__(self, audio: AudioSpec, resolutions: int) -> None:
        super().__init__()
        sizes = [2 * max(audio.n_fft // 2**index, 2) for index in reversed(range(resolutions))]  # up to twice n_fft
        specs = (AudioSpec(audio.sample_rate, n, n, n // 4, fmax=None, framing="centered") for n in sizes)
        self.stfts = nn.ModuleList(STFT(spec) for spec in specs)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        errors = []
        for stft in self.stfts:
            assert isinstance(stft, STFT)
            target, generated = (stft.magnitude(wave).sqrt() for wave in (real, fake))
            norm = torch.linalg.vector_norm
            errors.append(norm(generated - target, dim=(1, 2)) / norm(target, dim=(1, 2)))
        return torch.stack(errors).mean()


class HarmonicityLoss(nn.Module):
    """Compares the strength of the harmonics in each band, as the magnitude of its cepstrum averaged over 8 frames.

    That magnitude ignores where the harmonics lie. The mel and STFT losses prefer pulses to noise, because the
    magnitudes of noise are random. Without this loss they make the upper bands buzz.
    """

    def __init__(self, audio: AudioSpec) -> None:
        super().__init__()
        self.stft = STFT(audio)
        self.window = nn.Buffer(torch.hann_window(min(48, audio.n_fft // 2)), persistent=False)  # about 1 kHz

    def _cepstra(self, wave: Tensor) -> Tensor:
        bands = self.stft.magnitude(wave).sqrt().unfold(1, len(self.window), len(self.window) // 2) * self.window
        ripple = bands / (bands.sum(-1, keepdim=True) + 1e-9) - self.window / self.window.sum()
        cepstra: Tensor = torch.fft.rfft(ripple)[..., 2:16].abs()  # pitches from about 70 to 500 Hz
        return cepstra.unfold(2, min(8, cepstra.shape[2]), 4).mean(-1).flatten(1)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        error = self._cepstra(fake) - self._cepstra(real)
        return (error.square().mean(1) + 1e-12).sqrt().mean()
