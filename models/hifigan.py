"""The HiFi-GAN generator (Kong, Kim and Bae, 2020; arXiv 2010.05646)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import torch
from einops import rearrange
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import leaky_relu
from torch.nn.utils.parametrizations import weight_norm

from tenuto.dsp import AudioSpec
from tenuto.models.base import CheckpointedBlock, Generator

SLOPE = 0.1  # of the leaky ReLUs
OUTPUT_SLOPE = 0.01  # of the last leaky ReLU, for which the authors' code leaves PyTorch's default
EDGE_KERNEL = 7  # of the first and the last convolution


@dataclass(frozen=True)
class UpsamplerConfig:
    """The sizes that HiFi-GAN and BigVGAN share. The defaults are those of HiFi-GAN V1 and BigVGAN-base."""

    channels: PositiveInt = 512  # before the first upsampling
    strides: tuple[PositiveInt, ...] = (8, 8, 2, 2)  # the upsampling rates
    upsample_kernels: tuple[PositiveInt, ...] = (16, 16, 4, 4)
    block_kernels: tuple[PositiveInt, ...] = (3, 7, 11)
    block_dilations: tuple[tuple[PositiveInt, ...], ...] = ((1, 3, 5), (1, 3, 5), (1, 3, 5))

    def check(self, audio: AudioSpec) -> None:
        if math.prod(self.strides) != audio.hop:
            raise ValueError(f"model.strides multiply to {math.prod(self.strides)}, not to audio.hop, {audio.hop}")
        if len(self.upsample_kernels) != len(self.strides) or any(
            kernel < stride or (kernel - stride) % 2
            for kernel, stride in zip(self.upsample_kernels, self.strides, strict=True)
        ):
            raise ValueError("model.upsample_kernels needs one kernel per stride: the stride plus an even number")
        check_blocks(self.block_kernels, self.block_dilations, "model")
        if self.channels < 2 ** len(self.strides):
            raise ValueError(f"model.channels is halved at each stride and must be at least {2 ** len(self.strides)}")


@dataclass(frozen=True)
class HiFiGANConfig(UpsamplerConfig):
    kind: Literal["hifigan"] = "hifigan"
    block_type: Literal[1, 2] = 1  # ResBlock1 or ResBlock2 in the authors' code
    normalize_mel: bool = False  # by a stored mean and scale for each band, as SpeechT5's vocoder does

    def build(self, audio: AudioSpec) -> Generator:
        return HiFiGAN(self, audio.bands)


def check_blocks(kernels: tuple[int, ...], dilations: tuple[tuple[int, ...], ...], key: str) -> None:
    if not 0 < len(kernels) == len(dilations):
        raise ValueError(f"{key}.block_dilations needs one list for each of the {key}.block_kernels")
    if not all(kernel % 2 for kernel in kernels) or not all(dilations):
        raise ValueError(f"{key}.block_kernels must be odd, and each needs a dilation")


def normed_conv(in_channels: int, out_channels: int, kernel: int, dilation: int = 1, bias: bool = True) -> nn.Module:
    """A convolution that keeps the length, with weight normalisation (Salimans and Kingma, 2016; arXiv 1602.07868)."""
    conv = nn.Conv1d(in_channels, out_channels, kernel, dilation=dilation, padding=dilation * (kernel // 2), bias=bias)
    weight_norm(conv)
    return conv


class ResidualBlock(CheckpointedBlock):
    """One residual branch per dilation: a dilated convolution and, in type 1, an undilated (`plain`) one."""

    def __init__(self, channels: int, kernel: int, dilations: tuple[int, ...], block_type: int = 1) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(normed_conv(channels, channels, kernel, dilation) for dilation in dilations)
        self.plain = nn.ModuleList(normed_conv(channels, channels, kernel) for _ in dilations if block_type == 1)
        self.receptive_radius = (kernel // 2) * (sum(dilations) + len(self.plain))  # the one-sided receptive field

    def _forward(self, x: Tensor) -> Tensor:
        for index, dilated in enumerate(self.dilated):
            branch = dilated(leaky_relu(x, SLOPE))
            if self.plain:
                branch = self.plain[index](leaky_relu(branch, SLOPE, inplace=True))
            x = branch.add_(x)
        return x


BlockMaker = Callable[[int, int, tuple[int, ...]], ResidualBlock]  # from channels, kernel and dilations


def fuse_blocks(blocks: nn.ModuleList, x: Tensor) -> Tensor:
    """Multi-receptive field fusion: the mean of parallel residual blocks, summed in place to save memory."""
    mean: Tensor = reduce(Tensor.add_, (block(x) for block in blocks)).div_(len(blocks))
    return mean


class UpsampleBlock(nn.Module):
    """A transposed convolution that upsamples and halves the channels, followed by parallel residual blocks."""

    def __init__(self, config: UpsamplerConfig, index: int, block: BlockMaker) -> None:
        super().__init__()
        channels, kernel = config.channels // 2**index, config.upsample_kernels[index]
        self.stride, self.padding = config.strides[index], (kernel - config.strides[index]) // 2
        self.upsample = weight_norm(nn.ConvTranspose1d(channels, channels // 2, kernel, self.stride, self.padding))
        sizes = zip(config.block_kernels, config.block_dilations, strict=True)
        blocks = [block(channels // 2, size, dilations) for size, dilations in sizes]
        self.blocks = nn.ModuleList(blocks)
        self.receptive_radius = max(each.receptive_radius for each in blocks)

    def forward(self, x: Tensor) -> Tensor:
        return fuse_blocks(self.blocks, self.upsample(x))


def context_of(stages: list[UpsampleBlock], receptive_radius: int) -> int:
    """The generator's one-sided receptive field in frames, given that of the layers after the stages in samples."""
    for stage in reversed(stages):
        receptive_radius = math.ceil((receptive_radius + stage.receptive_radius + stage.padding) / stage.stride)
    return receptive_radius + EDGE_KERNEL // 2


class HiFiGAN(Generator):
    """Log-mel spectrogram (B, C, F) -> waveform (B, F x hop).

    The weights keep PyTorch's default initialisation. The authors' code draws them from N(0, 0.01), but does so after
    adding weight norm, where it has no effect.
    """

    def __init__(self, config: HiFiGANConfig, in_channels: int, plain_ends: bool = False) -> None:
        """VITS's decoder has `plain_ends`: no weight norm on the first and the last layer, and no bias on the last."""
        super().__init__()
        block = partial(ResidualBlock, block_type=config.block_type)
        stages = [UpsampleBlock(config, index, block) for index in range(len(config.strides))]
        self.input = nn.Conv1d(in_channels, config.channels, EDGE_KERNEL, padding=EDGE_KERNEL // 2)
        self.stages = nn.ModuleList(stages)
        last = config.channels // 2 ** len(stages)
        self.output = nn.Conv1d(last, 1, EDGE_KERNEL, padding=EDGE_KERNEL // 2, bias=not plain_ends)
        if not plain_ends:
            weight_norm(self.input)
            weight_norm(self.output)
        self.context = context_of(stages, EDGE_KERNEL // 2)
        self.normalize_mel = config.normalize_mel
        if self.normalize_mel:
            self.mel_mean = nn.Buffer(torch.zeros(in_channels, 1))
            self.mel_scale = nn.Buffer(torch.ones(in_channels, 1))

    def forward(self, mel: Tensor, speaker: Tensor | None = None) -> Tensor:
        """`speaker` is for VITS: an embedding (B, config.channels, 1) that is added after the first layer."""
        if self.normalize_mel:
            mel = (mel - self.mel_mean) / self.mel_scale
        x = self.input(mel) if speaker is None else self.input(mel) + speaker
        for stage in self.stages:
            x = stage(leaky_relu(x, SLOPE))
        x = leaky_relu(x, OUTPUT_SLOPE)
        with torch.autocast(x.device.type, enabled=False):  # bf16 would leave the waveform 8 bits of precision
            return rearrange(torch.tanh(self.output(x.float())), "b 1 t -> b t")
