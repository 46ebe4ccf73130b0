"""The duration predictors, which say how many frames each token lasts. They run in fp32.

Both have three methods. `read` encodes the text encoder's state, detached so that the duration loss trains only the
predictor. Its result goes to `loss` in training and to `log_durations` in synthesis.
"""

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
    """Adds projections of the detached speaker and language embeddings, if the voice has them."""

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
    """The predictor of Glow-TTS (Kim et al., 2020; arXiv 2005.11129): a squared error on log-durations."""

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
        log_durations: Tensor = self.output(x) * mask
        return log_durations

    def loss(self, predicted: Tensor, mask: Tensor, frames: Tensor) -> Tensor:
        return (predicted - (frames + 1e-6).log() * mask).square().sum()

    def log_durations(self, predicted: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        return predicted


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
    """Dilated depthwise-separable convolutions (the paper's DDSConv) between two pointwise projections."""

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
    """An invertible map of (B, 2, L): an elementwise affine layer, then four spline coupling layers."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(2, 1))
        self.log_scale = nn.Parameter(torch.zeros(2, 1))
        self.couplings = nn.ModuleList(
            SeparableStack(1, channels, zero_conv(channels, 3 * BINS - 1), dropout=0) for _ in range(COUPLINGS)
        )

    def forward(self, x: Tensor, mask: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the result and the log-determinant of the Jacobian, summed over the batch."""
        x, log_determinant = (self.shift + self.log_scale.exp() * x) * mask, (self.log_scale * mask).sum()
        for coupling in self.couplings:
            x, log_derivative = self._couple(coupling, x, mask, condition, inverse=False)
            x, log_determinant = x.flip(1), log_determinant + (log_derivative * mask).sum()
        return x, log_determinant

    def first_channel_of_inverse(self, x: Tensor, mask: Tensor, condition: Tensor) -> Tensor:
        for coupling in reversed(self.couplings[1:]):  # coupling 0 would change only the second channel
            x, _ = self._couple(coupling, x.flip(1), mask, condition, inverse=True)
        return ((x.flip(1) - self.shift) / self.log_scale.exp())[:, :1] * mask

    @staticmethod
    def _couple(stack: nn.Module, x: Tensor, mask: Tensor, condition: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        """Transform the second channel by a spline whose knots are predicted from the first."""
        kept, moved = x.chunk(2, 1)
        widths, heights, slopes = stack(kept, mask, condition).transpose(1, 2)[:, None].split(BINS, -1)
        scale = math.sqrt(int(condition.shape[1]))
        moved, log_derivative = spline(moved, widths / scale, heights / scale, slopes, inverse)
        return torch.cat([kept, moved], 1) * mask, log_derivative


class StochasticDurations(nn.Module):
    """The flow-based predictor of VITS (section 2.2.2). `frames` and `posterior_flow` are used only in training."""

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
        """The negative variational lower bound on the log-likelihood of the durations d, given as `frames`.

        A flow needs continuous values and two channels. So it models (d - u, nu), where u in (0, 1) dequantises d
        (Ho et al., 2019; arXiv 1902.00275) and nu augments it (Chen et al., 2020; arXiv 2002.09741).
        """
        # Draw (u, nu) from the posterior q(u, nu | d, text).
        noise = torch.randn_like(mask.expand(-1, 2, -1)) * mask
        drawn, posterior_log_det = self.posterior_flow(noise, mask, text + self.frames(frames, mask, 0.0))
        u_logit, nu = drawn.chunk(2, 1)
        posterior_log_det = posterior_log_det + ((logsigmoid(u_logit) + logsigmoid(-u_logit)) * mask).sum()

        # Map (d - u, nu) to a standard normal, for its density p(d - u, nu | text).
        log_durations = (frames - u_logit.sigmoid()).clamp(min=1e-5).log() * mask
        normal, log_det = self.flow(torch.cat([log_durations, nu], 1), mask, text)
        gaussian_terms = (normal.square() - noise.square()).sum() / 2  # the constants of log q and log p cancel
        bound: Tensor = gaussian_terms + log_durations.sum() - log_det - posterior_log_det
        return bound

    def log_durations(self, text: Tensor, mask: Tensor, noise: Tensor) -> Tensor:
        return self.flow.first_channel_of_inverse(noise, mask, text)
