"""Layers that the parts of VITS share. A mask is (B, 1, F) or (B, 1, L), with 1 on the clip and 0 on its padding."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from tenuto.models.base import CheckpointedBlock

WAVENET_KERNEL = 5


def length_mask(lengths: Tensor, size: int) -> Tensor:
    return (torch.arange(size, device=lengths.device) < lengths[:, None, None]).float()


def zero_conv(inputs: int, outputs: int, kernel: int = 1) -> nn.Conv1d:
    """A convolution initialised to zero, as the last layer of a coupling is in Glow (arXiv 1807.03039)."""
    conv = nn.Conv1d(inputs, outputs, kernel, padding=kernel // 2)
    for weight in conv.parameters():
        nn.init.zeros_(weight)
    return conv


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of (B, C, L)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class GatedLayer(CheckpointedBlock):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.input = weight_norm(nn.Conv1d(channels, 2 * channels, WAVENET_KERNEL, padding=WAVENET_KERNEL // 2))
        self.output = weight_norm(nn.Conv1d(channels, outputs, 1))

    def _forward(self, x: Tensor, speaker: Tensor | None) -> Tensor:
        x = self.input(x)
        signal, gate = (x if speaker is None else x + speaker).chunk(2, 1)
        output: Tensor = self.output(signal.tanh() * gate.sigmoid())
        return output


class WaveNet(nn.Module):
    """Non-causal, undilated WaveNet layers (van den Oord et al., 2016; arXiv 1609.03499).

    (B, C, F) -> the sum of the layers' skip outputs, (B, C, F).
    """

    def __init__(self, channels: int, depth: int, speaker_channels: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GatedLayer(channels, 2 * channels) for _ in range(depth - 1))
        self.layers.append(GatedLayer(channels, channels))  # the last layer has only a skip output
        self.speaker = weight_norm(nn.Conv1d(speaker_channels, 2 * channels * depth, 1)) if speaker_channels else None
        self.context = depth * (WAVENET_KERNEL // 2)

    def forward(self, x: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        depth = len(self.layers)
        conditions = self.speaker(speaker).chunk(depth, 1) if self.speaker else [None] * depth
        x, skip_sum = x * mask, torch.zeros_like(mask)
        for layer, condition in zip(self.layers, conditions, strict=True):
            *residual, skip = layer(x, condition).split(x.shape[1], 1)
            skip_sum = skip_sum + skip
            if residual:
                x = (x + residual[0]) * mask
        return skip_sum * mask
