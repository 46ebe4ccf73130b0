"""How many frames each token lasts. Both predictors read a detached encoder state, and run in fp32."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, logsigmoid

from tenuto.models.base import CheckpointedBlock
from tenuto.models.vits.layers import ChannelNorm, zero_conv
from tenuto.models.vits.spline import BINS, spline

KERNEL = 3
DROPOUT = 0.5
COUPLINGS = 4


class Conditioning(nn.Module):
    """Adds the speaker and the language, where the voice has several."""

    def __init__(self, channels: int, speaker_channels: int, language_channels: int) -> None:
        super().__init__()
        self.speaker = nn.Conv1d(speaker_channels, channels, 1) if speaker_channels else None
        self.language = nn.Conv1d(language_channels, channels, 1) if language_channels else None

    def forward(self, x: Tensor, speaker: Tensor | None, language: Tensor | None) -> Tensor:
        for conv, vector in ((self.speaker, speaker), (self.language, language)):
            if conv is not None and vector is not None:
                x = x + conv(vector.detach())
        return x


class DeterministicDurations(nn.Module):
    def __init__(
        self, inputs: int, channels: int, speaker_channels: int, language_channels: int, epsilon: float
    ) -> None:
        super().__init__()
        self.conditioning = Conditioning(inputs, speaker_channels, language_channels)
        self.convs = nn.ModuleList(nn.Conv1d(size, channels, KERNEL, padding=1) for size in (inputs, channels))
        self.norms = nn.ModuleList(ChannelNorm(channels, epsilon) for _ in self.convs)
        self.output = nn.Conv1d(channels, 1, 1)
        self.dropout = nn.Dropout(DROPOUT)

    def read(self, state: Tensor, mask: Tensor, speaker: Tensor | None, language: Tensor | None) -> Tensor:
        x: Tensor = self.conditioning(state.detach(), speaker, language)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = self.dropout(norm(conv(x * mask).relu()))
        log_frames: Tensor = self.output(x) * mask
        return log_frames

    def loss(self, text: Tensor, mask: Tensor, frames: Tensor) -> Tensor:
        return (text - (frames + 1e-6).log() * mask).square().sum()

    def log_frames(self, text: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        return text


class SeparableLayer(nn.Module):
    def __init__(self, channels: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(channels, channels, KERNEL, padding=dilation, dilation=dilation, groups=channels)
        self.depthwise_norm = ChannelNorm(channels)
        self.pointwise = nn.Conv1d(channels, channels, 1)
        self.pointwise_norm = ChannelNorm(channels)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        branch = gelu(self.depthwise_norm(self.depthwise(x * mask)))
        mixed: Tensor = self.dropout(gelu(self.pointwise_norm(self.pointwise(branch))))
        return x + mixed


class SeparableStack(CheckpointedBlock):
    """`input`, then whatever the caller adds, then the layers and `output`."""

    def __init__(self, inputs: int, channels: int, output: nn.Conv1d, dropout: float) -> None:
        super().__init__()
        self.input = nn.Conv1d(inputs, channels, 1)
        self.layers = nn.ModuleList(SeparableLayer(channels, KERNEL**index, dropout) for index in range(3))
        self.output = output

    def _forward(self, x: Tensor, mask: Tensor, condition: Tensor | float) -> Tensor:
        x = self.input(x) + condition
        for layer in self.layers:
            x = layer(x, mask)
        output: Tensor = self.output(x) * mask
        return output


class DurationFlow(nn.Module):
    """(B, 2, L) <-> (B, 2, L): an affine map, then couplings in which one channel bends the other by a spline."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2, 1))
        self.log_scale = nn.Parameter(torch.zeros(2, 1))
        self.couplings = nn.ModuleList(
            SeparableStack(1, channels, zero_conv(channels, 3 * BINS - 1), dropout=0) for _ in range(COUPLINGS)
        )

    def forward(self, x: Tensor, mask: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns the log-determinant, summed over the batch."""
        x, log_determinant = (self.shift + self.log_scale.exp() * x) * mask, (self.log_scale * mask).sum()
        for coupling in self.couplings:
            x, log_derivative = self._couple(coupling, x, mask, condition, inverse=False)
            x, log_determinant = x.flip(1), log_determinant + (log_derivative * mask).sum()
        return x, log_determinant

    def first_channel_of_inverse(self, x: Tensor, mask: Tensor, condition: Tensor) -> Tensor:
        for coupling in reversed(self.couplings[1:]):  # the first would change only the other channel
            x, _ = self._couple(coupling, x.flip(1), mask, condition, inverse=True)
        return ((x.flip(1) - self.shift) / self.log_scale.exp())[:, :1] * mask

    @staticmethod
    def _couple(stack: nn.Module, x: Tensor, mask: Tensor, condition: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        kept, moved = x.chunk(2, 1)
        widths, heights, slopes = stack(kept, mask, condition).transpose(1, 2)[:, None].split(BINS, -1)
        root = math.sqrt(int(condition.shape[1]))
        moved, log_derivative = spline(moved, widths / root, heights / root, slopes, inverse)
        return torch.cat([kept, moved], 1) * mask, log_derivative


class StochasticDurations(nn.Module):
    def __init__(self, inputs: int, channels: int, speaker_channels: int, language_channels: int) -> None:
        super().__init__()
        self.conditioning = Conditioning(channels, speaker_channels, language_channels)
        self.text = SeparableStack(inputs, channels, nn.Conv1d(channels, channels, 1), DROPOUT)
        self.flow = DurationFlow(channels)
        self.frames = SeparableStack(1, channels, nn.Conv1d(channels, channels, 1), DROPOUT)
        self.posterior_flow = DurationFlow(channels)

    def read(self, state: Tensor, mask: Tensor, speaker: Tensor | None, language: Tensor | None) -> Tensor:
        text: Tensor = self.text(state.detach(), mask, self.conditioning(0.0, speaker, language))
        return text

    def loss(self, text: Tensor, mask: Tensor, frames: Tensor) -> Tensor:
        """The negative variational bound. Whole frames are made continuous by taking a learnt fraction off them."""
        noise = torch.randn_like(mask.expand(-1, 2, -1)) * mask
        drawn, posterior_determinant = self.posterior_flow(noise, mask, text + self.frames(frames, mask, 0.0))
        logit, extra = drawn.chunk(2, 1)
        posterior_determinant = posterior_determinant + ((logsigmoid(logit) + logsigmoid(-logit)) * mask).sum()
        log_frames = (frames - logit.sigmoid()).clamp(min=1e-5).log() * mask
        normal, determinant = self.flow(torch.cat([log_frames, extra], 1), mask, text)
        energy = (normal.square() - noise.square()).sum() / 2  # the constants of the two densities cancel
        bound: Tensor = energy + log_frames.sum() - determinant - posterior_determinant
        return bound

    def log_frames(self, text: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        return self.flow.first_channel_of_inverse(noise, mask, text)
