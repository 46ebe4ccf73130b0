"""HiFi-GAN's multi-period and multi-scale discriminators (arXiv 2010.05646), and VITS's (arXiv 2106.06103)."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from tenuto.models.discriminators.base import Discriminator, DiscriminatorConfig, DiscriminatorOutput, scale_channels


class RowConv2d(nn.Conv2d):
    """Convolves each row of (B, C, period, T). HiFi-GAN's code convolves columns, which is slower; its weights fit."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__(inputs, outputs, (kernel, 1), (stride, 1), (kernel // 2, 0))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.squeeze(3)[:, :, None]
        return functional.conv2d(x, weight, self.bias, self.stride[::-1], (0, weight.shape[3] // 2))


class PeriodDiscriminator(Discriminator):
    """Reshapes the waveform into `period` rows, each of every `period`-th sample, and convolves along the rows."""

    def __init__(self, period: int, width: float, first_features: bool, last_stride: int) -> None:
        layers: list[nn.Module] = []
        inputs = 1
        for channels, stride in ((32, 3), (128, 3), (512, 3), (1024, 3), (1024, last_stride)):
            outputs = scale_channels(channels, width)
            layers.append(weight_norm(RowConv2d(inputs, outputs, 5, stride)))
            inputs = outputs
        super().__init__(layers, weight_norm(RowConv2d(inputs, 1, 3, 1)))
        self.period = period
        self.feature_slice = slice(0 if first_features else 1, None)  # Vocos does not match the first layer's features

    def preprocess(self, wave: Tensor) -> Tensor:
        wave = functional.pad(wave, (0, -wave.shape[-1] % self.period), mode="reflect")
        return rearrange(wave, "b (t period) -> b 1 period t", period=self.period).contiguous()

    def forward(self, wave: Tensor) -> DiscriminatorOutput:
        logits, features = super().forward(wave)
        # Put the logits in the order of time, as the authors' code has them.
        return DiscriminatorOutput(rearrange(logits, "b (period t) -> b (t period)", period=self.period), features)


class ScaleDiscriminator(Discriminator):
    """Convolves the waveform after halving its sample rate `halvings` times, as in MelGAN (arXiv 1910.06711).

    The one at the full rate has spectral norm (Miyato et al., 2018; arXiv 1802.05957), and the others weight norm.
    """

    LAYERS = (  # channels, kernel, stride, groups
        (128, 15, 1, 1),
        (128, 41, 2, 4),
        (256, 41, 2, 16),
        (512, 41, 4, 16),
        (1024, 41, 4, 16),
        (1024, 41, 1, 16),
        (1024, 5, 1, 1),
    )

    def __init__(self, halvings: int, width: float) -> None:
        def normed(conv: nn.Module) -> nn.Module:
            # The authors' code runs one power iteration in each of its four forward passes. We run two per update.
            return weight_norm(conv) if halvings else spectral_norm(conv, n_power_iterations=2)

        layers = []
        inputs = 1
        for channels, kernel, stride, groups in self.LAYERS:
            outputs = scale_channels(channels, width, multiple=16)  # so that the groups divide it
            layers.append(normed(nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)))
            inputs = outputs
        super().__init__(layers, normed(nn.Conv1d(inputs, 1, 3, padding=1)))
        self.halvings = halvings
        self.eval()  # in training mode, spectral norm would iterate on every forward pass

    def preprocess(self, wave: Tensor) -> Tensor:
        x = rearrange(wave, "b t -> b 1 t")
        for _ in range(self.halvings):
            x = functional.avg_pool1d(x, 4, 2, padding=2)
        return x

    @torch.no_grad()
    def update_spectral_norm(self) -> None:
        if not self.halvings:
            for layer in (*self.layers, self.output):
                _ = layer.train().weight  # reading the weight runs the power iteration
                layer.eval()


class LightScaleDiscriminator(Discriminator):
    """VITS's DiscriminatorS: a lighter ScaleDiscriminator at the full rate, with four input channels to a group."""

    def __init__(self, width: float) -> None:
        sizes = [scale_channels(channels, width, multiple=4) for channels in (16, 64, 256, 1024, 1024)]
        convs = [nn.Conv1d(1, sizes[0], 15, padding=7)]
        for inputs, outputs in pairwise(sizes):
            convs.append(nn.Conv1d(inputs, outputs, 41, 4, 20, groups=math.gcd(inputs // 4, outputs)))
        convs.append(nn.Conv1d(sizes[-1], sizes[-1], 5, padding=2))
        super().__init__([weight_norm(conv) for conv in convs], weight_norm(nn.Conv1d(sizes[-1], 1, 3, padding=1)))

    def preprocess(self, wave: Tensor) -> Tensor:
        return rearrange(wave, "b t -> b 1 t")


@dataclass(frozen=True)
class MultiPeriodConfig(DiscriminatorConfig):
    periods: tuple[PositiveInt, ...] = (2, 3, 5, 7, 11)
    first_features: bool = True
    last_stride: PositiveInt = 1

    def check(self, sample_rate: int, segment: int) -> None:
        if max(self.periods, default=segment) >= segment:
            raise ValueError("periods needs one or more periods, all shorter than data.segment")

    def build(self, sample_rate: int) -> list[Discriminator]:
        return [
            PeriodDiscriminator(period, self.width, self.first_features, self.last_stride) for period in self.periods
        ]


@dataclass(frozen=True)
class MultiScaleConfig(DiscriminatorConfig):
    scales: PositiveInt = 3

    def build(self, sample_rate: int) -> list[Discriminator]:
        return [ScaleDiscriminator(halvings, self.width) for halvings in range(self.scales)]


@dataclass(frozen=True)
class LightScaleConfig(DiscriminatorConfig):
    def build(self, sample_rate: int) -> list[Discriminator]:
        return [LightScaleDiscriminator(self.width)]
