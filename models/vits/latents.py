"""The posterior encoder and the prior's normalising flow (VITS, sections 2.5.1 and 2.5.2)."""

import torch
from torch import Tensor, nn

from tenuto.models.vits.layers import WaveNet, zero_conv


class PosteriorEncoder(nn.Module):
    """Linear spectrogram (B, bins, F) -> mean and log standard deviation (B, C, F) of the latent z."""

    def __init__(self, bins: int, channels: int, latent: int, stack: WaveNet, logarithmic: bool) -> None:
        super().__init__()
        self.input = nn.Conv1d(bins, channels, 1)
        self.stack = stack
        self.output = nn.Conv1d(channels, 2 * latent, 1)
        self.logarithmic = logarithmic

    def forward(self, spectrogram: Tensor, mask: Tensor, speaker: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.logarithmic:
            spectrogram = (spectrogram.clamp(min=1e-5).log() + 3) / 2  # about zero mean and unit variance for speech
        x = self.stack(self.input(spectrogram), mask, speaker)
        mean, log_scale = (self.output(x).float() * mask).chunk(2, 1)
        return mean, log_scale


class ShiftCoupling(nn.Module):
    """An additive coupling layer (Dinh et al., 2014; arXiv 1410.8516): half of the channels shift the other half."""

    def __init__(self, latent: int, channels: int, stack: WaveNet) -> None:
        super().__init__()
        self.input = nn.Conv1d(latent // 2, channels, 1)
        self.stack = stack
        self.output = zero_conv(channels, latent // 2)

    def forward(self, x: Tensor, mask: Tensor, speaker: Tensor | None, sign: int) -> Tensor:
        kept, moved = x.chunk(2, 1)
        shift = self.output(self.stack(self.input(kept), mask, speaker))
        return torch.cat([kept, (moved + sign * shift) * mask], 1)


class Flow(nn.Module):
    """Latent z <-> f(z), both (B, C, F). The flow preserves volume, so its log-determinant is zero."""

    def __init__(self, latent: int, channels: int, stacks: list[WaveNet]) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(ShiftCoupling(latent, channels, stack) for stack in stacks)
        self.context = sum(stack.context for stack in stacks)

    def forward(self, x: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        for coupling in self.couplings:
            x = coupling(x, mask, speaker, 1).flip(1)
        return x

    def inverse(self, x: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        for coupling in reversed(self.couplings):
            x = coupling(x.flip(1), mask, speaker, -1)
        return x
