"""A differentiable constant-Q transform, an octave at a time (Schörkhuber and Klapuri, 2010)."""

import math

import torch
from einops import rearrange
from scipy.signal import firwin2
from torch import Tensor, nn
from torch.nn.functional import conv1d

LOWEST = 32.70  # Hz: the note C1


def most_octaves(sample_rate: int) -> int:
    """How many end below half of the doubled rate."""
    return math.floor(math.log2(sample_rate / LOWEST))


class ConstantQ(nn.Module):
    """(B, T) -> for each octave from the lowest, real and imaginary parts (B, 2, F, bins). It runs in fp32.

    The sound is first taken to twice its rate, at which `hop` counts, so that the top octave can cover the band's end.
    """

    def __init__(self, sample_rate: int, hop: int, bins: int, octaves: int) -> None:
        super().__init__()
        self.hop = hop
        cycles = LOWEST * 2 ** (torch.arange(octaves * bins, dtype=torch.float64) / bins) / (2 * sample_rate)
        lengths = (1 / (2 ** (1 / bins) - 1) / cycles).ceil()
        self.gains = nn.Buffer(lengths.sqrt().float().view(octaves, bins), persistent=False)

        # Only the top octave has kernels. Each lower one meets them again at half the rate.
        longest = math.ceil(2 * sample_rate / (2 ** (1 / bins) - 1) / (LOWEST * 2 ** (octaves - 1)))
        self.reach = math.ceil(longest / 2)
        offsets, lengths = torch.arange(-self.reach, self.reach), lengths[-bins:, None]
        along = (offsets + (lengths / 2).ceil()) / lengths
        windows = torch.sin(torch.pi * along.clamp(0, 1)).square()
        kernels = torch.polar(windows / windows.sum(1, keepdim=True), -2 * torch.pi * cycles[-bins:, None] * offsets)
        self.kernels = nn.Buffer(torch.cat([kernels.real, kernels.imag]).float()[:, None], persistent=False)

        times = (0.99 * (torch.arange(-7, 8) - torch.tensor([[0.0], [0.5]]))).clamp(-6, 6)
        self.doubler = nn.Buffer((0.99 * times.sinc() * (torch.pi * times / 12).cos() ** 2)[:, None], persistent=False)
        taps = firwin2(256, [0, 0.5 / 1.001, 0.5 * 1.001, 1], [1, 1, 0, 0])
        self.halver = nn.Buffer(torch.from_numpy(taps).float()[None, None], persistent=False)

    def forward(self, wave: Tensor) -> list[Tensor]:
        octaves = []
        with torch.autocast(wave.device.type, enabled=False):
            x = rearrange(conv1d(wave.float()[:, None], self.doubler, padding=7), "b phase t -> b 1 (t phase)")
            for below, gains in enumerate(self.gains.flip(0)):
                x = conv1d(x, self.halver, stride=2, padding=127) if below else x
                parts = conv1d(x, self.kernels, stride=self.hop // 2**below, padding=self.reach)
                octaves.append(rearrange(parts, "b (two bins) f -> b two f bins", two=2) * gains)
        return octaves[::-1]
