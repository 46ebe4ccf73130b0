"""Discriminators whose input is a spectrogram. Each class is one sub-discriminator, and each config builds several."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.parametrizations import weight_norm

from tenuto.models.discriminators.base import (
    Discriminator,
    DiscriminatorConfig,
    DiscriminatorOutput,
    activations,
    scale_channels,
)
from tenuto.models.discriminators.cqt import LOWEST, ConstantQ, most_octaves

BAND_EDGES = (0, 0.1, 0.25, 0.5, 0.75, 1)  # as fractions of the Nyquist frequency
OCTAVES = 9  # of the published CQT discriminator
Resolution = tuple[PositiveInt, PositiveInt, PositiveInt]  # n_fft, hop_length, win_length


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    """A (3, kernel) convolution. The dilation is on the first axis and the stride on the second."""
    return nn.Conv2d(inputs, outputs, (3, kernel), (1, stride), (dilation, kernel // 2), (dilation, 1))


def _stack(inputs: int, channels: int, dilated: bool = False) -> list[nn.Module]:
    """The five layers that all these discriminators share. As in EnCodec, the dilated form's first has no norm."""
    first = _conv(inputs, channels, 9)
    strided = [_conv(channels, channels, 9, 2, dilation) for dilation in ((1, 2, 4) if dilated else (1, 1, 1))]
    return [first if dilated else weight_norm(first), *map(weight_norm, [*strided, _conv(channels, channels, 3)])]


def _spectrum(wave: Tensor, n_fft: int, hop: int, window: Tensor, padding: int) -> Tensor:
    """The complex STFT (B, bins, F), in fp32."""
    with torch.autocast(wave.device.type, enabled=False):
        padded = pad(wave.float(), (padding, padding), mode="reflect")
        return torch.stft(padded, n_fft, hop, len(window), window, center=False, return_complex=True)


def _real_and_imaginary(spectrum: Tensor) -> Tensor:
    return rearrange(torch.view_as_real(spectrum), "b bins f two -> b two f bins")


class ResolutionDiscriminator(Discriminator):
    """The MRD of UnivNet (Jang et al., 2021; arXiv 2106.07889): STFT magnitudes under a rectangular window."""

    def __init__(self, n_fft: int, hop: int, window: int, channels: int) -> None:
        super().__init__(_stack(1, channels), weight_norm(_conv(channels, 1, 3)))
        self.n_fft, self.hop, self.window = n_fft, hop, nn.Buffer(torch.ones(window), persistent=False)

    def preprocess(self, wave: Tensor) -> Tensor:
        return _spectrum(wave, self.n_fft, self.hop, self.window, (self.n_fft - self.hop) // 2).abs()[:, None]


class BandDiscriminator(Discriminator):
    """The multi-band discriminator of DAC (Kumar et al., 2023; arXiv 2306.06546), as Vocos uses it.

    Its input is the complex STFT of the peak-normalised waveform. Each of five frequency bands has its own layers.
    """

    def __init__(self, n_fft: int, channels: int) -> None:
        bands: list[nn.Module] = [nn.ModuleList(_stack(2, channels)) for _ in pairwise(BAND_EDGES)]
        super().__init__(bands, weight_norm(_conv(channels, 1, 3)))
        self.n_fft, self.window = n_fft, nn.Buffer(torch.hann_window(n_fft), persistent=False)

    def preprocess(self, wave: Tensor) -> Tensor:
        wave = wave - wave.mean(-1, keepdim=True)
        wave = 0.8 * wave / (wave.abs().amax(-1, keepdim=True) + 1e-9)
        return _real_and_imaginary(_spectrum(wave, self.n_fft, self.n_fft // 4, self.window, self.n_fft // 2))

    def forward(self, wave: Tensor) -> DiscriminatorOutput:
        x = self.preprocess(wave)
        bands = x.tensor_split([int(edge * x.shape[-1]) for edge in BAND_EDGES[1:-1]], -1)
        stacks = [activations(layers, band, self.slope) for layers, band in zip(self.layers, bands, strict=True)]
        logits = self.output(torch.cat([stack[-1] for stack in stacks], -1))
        return DiscriminatorOutput(logits.flatten(1), [*(feature for stack in stacks for feature in stack[1:]), logits])


class STFTDiscriminator(Discriminator):
    """The MS-STFT discriminator of EnCodec (Défossez et al., 2022; arXiv 2210.13438): an unpadded complex STFT."""

    slope, feature_slice = 0.2, slice(-1)

    def __init__(self, n_fft: int, hop: int, window: int, channels: int) -> None:
        super().__init__(_stack(2, channels, dilated=True), weight_norm(_conv(channels, 1, 3)))
        hann = torch.hann_window(window)
        self.n_fft, self.hop, self.window = n_fft, hop, nn.Buffer(hann / hann.norm(), persistent=False)

    def preprocess(self, wave: Tensor) -> Tensor:
        return _real_and_imaginary(_spectrum(wave, self.n_fft, self.hop, self.window, padding=0))


class ConstantQDiscriminator(Discriminator):
    """The sub-band CQT discriminator (Gu et al., 2023; arXiv 2311.14957). Each octave has its own first layer."""

    feature_slice = slice(-1)

    def __init__(self, transform: ConstantQ, channels: int) -> None:
        super().__init__(_stack(2, channels, dilated=True), weight_norm(_conv(channels, 1, 3)))
        self.transform = transform
        self.octaves = nn.ModuleList(_conv(2, 2, 9) for _ in range(len(transform.gains)))

    def preprocess(self, wave: Tensor) -> Tensor:
        return torch.cat([conv(octave) for conv, octave in zip(self.octaves, self.transform(wave), strict=True)], -1)


class _BinBiasedConv(nn.Conv2d):
    """A strided convolution over (B, 1, F, bins), with a bias for each frequency as a position embedding."""

    def __init__(self, channels: int, n_fft: int, is_short: bool) -> None:
        kernel, stride = ((4, 6), (2, 2)) if is_short else ((3, 8), (1, 4))
        super().__init__(1, channels, kernel, stride, (1, 2))
        self.bin_bias = nn.Parameter(torch.zeros(channels, 1, (n_fft // 2 + 5 - kernel[1]) // stride[1] + 1))

    def forward(self, x: Tensor) -> Tensor:
        return (super().forward(x) + self.bin_bias).contiguous(memory_format=torch.channels_last)


class LogSTFTDiscriminator(Discriminator):
    """A small discriminator on log magnitudes, for short runs.

    On a linear scale, quiet recordings and the upper bands of any speech are close to zero, and a new discriminator
    stays at chance in a short run. With `is_short`, for a window under 20 ms, the first layer also strides over time.
    """

    slope, feature_slice = 0.2, slice(-1)

    def __init__(self, n_fft: int, channels: int, is_short: bool) -> None:
        first, wide = _BinBiasedConv(channels, n_fft, is_short), 2 * channels
        layers = [first, nn.Conv2d(channels, wide, 3, 2, 1), *(nn.Conv2d(wide, wide, 3, (1, s), 1) for s in (2, 1))]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, self.slope)
        with torch.no_grad():  # the first layer should respond to the texture more than to the level
            first.weight -= 0.8 * first.weight.mean((2, 3), keepdim=True)
        super().__init__(layers, nn.Conv2d(wide, 1, 3, padding=1))
        self.n_fft, self.window = n_fft, nn.Buffer(torch.hann_window(n_fft), persistent=False)

    def preprocess(self, wave: Tensor) -> Tensor:
        spectrum = _spectrum(wave, self.n_fft, self.n_fft // 4, self.window, self.n_fft // 2)
        power = spectrum.real.square() + spectrum.imag.square() + 1e-11 * self.n_fft  # the floor of 16-bit audio
        return (power.log().mT[:, None] + 6) / 4


def _check_windows(windows: tuple[int, ...], segment: int) -> None:
    if not windows or not all(32 <= window <= segment for window in windows):
        raise ValueError(f"windows needs one or more sizes from 32 to data.segment, {segment}")


def _check_resolutions(resolutions: tuple[Resolution, ...], segment: int) -> None:
    if not resolutions or not all(hop <= window <= n_fft <= segment for n_fft, hop, window in resolutions):
        raise ValueError(
            f"resolutions needs one or more [n_fft, hop, window] with hop <= window <= n_fft <= data.segment, {segment}"
        )


@dataclass(frozen=True)
class MultiResolutionConfig(DiscriminatorConfig):
    resolutions: tuple[Resolution, ...] = ((1024, 120, 600), (2048, 240, 1200), (512, 50, 240))

    def check(self, sample_rate: int, segment: int) -> None:
        _check_resolutions(self.resolutions, segment)

    def build(self, sample_rate: int) -> list[Discriminator]:
        return [ResolutionDiscriminator(*resolution, scale_channels(32, self.width)) for resolution in self.resolutions]


@dataclass(frozen=True)
class BandConfig(DiscriminatorConfig):
    windows: tuple[PositiveInt, ...] = (2048, 1024, 512)

    def check(self, sample_rate: int, segment: int) -> None:
        _check_windows(self.windows, segment)

    def build(self, sample_rate: int) -> list[Discriminator]:
        return [BandDiscriminator(window, scale_channels(32, self.width)) for window in self.windows]


@dataclass(frozen=True)
class MultiSTFTConfig(DiscriminatorConfig):
    resolutions: tuple[Resolution, ...] = ((1024, 256, 1024), (2048, 512, 2048), (512, 256, 512))

    def check(self, sample_rate: int, segment: int) -> None:
        _check_resolutions(self.resolutions, segment)

    def build(self, sample_rate: int) -> list[Discriminator]:
        return [STFTDiscriminator(*resolution, scale_channels(32, self.width)) for resolution in self.resolutions]


@dataclass(frozen=True)
class ConstantQConfig(DiscriminatorConfig):
    resolutions: tuple[tuple[PositiveInt, PositiveInt], ...] = ((512, 24), (256, 36), (256, 48))  # hop, bins per octave
    octaves: PositiveInt | None = None

    def count_octaves(self, sample_rate: int) -> int:
        return self.octaves or max(1, min(OCTAVES, most_octaves(sample_rate)))

    def check(self, sample_rate: int, segment: int) -> None:
        octaves = self.count_octaves(sample_rate)
        if octaves > most_octaves(sample_rate):
            raise ValueError(
                f"octaves is {octaves}, but only {most_octaves(sample_rate)} from {LOWEST} Hz fit at {sample_rate:,} "
                "Hz. Set it to null to take those that fit"
            )
        if not self.resolutions or any(hop % 2 ** (octaves - 1) or hop > segment for hop, _ in self.resolutions):
            raise ValueError(
                f"resolutions needs one or more [hop, bins]. Each hop is halved for every octave, so it must be a "
                f"multiple of {2 ** (octaves - 1)}, and at most data.segment"
            )

    def build(self, sample_rate: int) -> list[Discriminator]:
        transforms = (ConstantQ(sample_rate, *sizes, self.count_octaves(sample_rate)) for sizes in self.resolutions)
        return [ConstantQDiscriminator(transform, scale_channels(32, self.width)) for transform in transforms]


@dataclass(frozen=True)
class LogSTFTConfig(DiscriminatorConfig):
    windows: tuple[PositiveInt, ...] = (256, 1024)

    def check(self, sample_rate: int, segment: int) -> None:
        _check_windows(self.windows, segment)

    def build(self, sample_rate: int) -> list[Discriminator]:
        channels = scale_channels(16, self.width)
        return [LogSTFTDiscriminator(window, channels, window < sample_rate / 50) for window in self.windows]
