"""A differentiable constant-Q transform (Schörkhuber and Klapuri, 2010), equal to nnAudio's CQT2010v2."""

import math

import torch
from einops import rearrange
from scipy.signal import firwin2
from torch import Tensor, nn
from torch.nn.functional import conv1d

LOWEST = 32.70  # Hz: the note C1


def most_octaves(sample_rate: int) -> int:
    """How many octaves above LOWEST fit below the Nyquist frequency of the upsampled waveform."""
    return math.floor(math.log2(sample_rate / LOWEST))


class ConstantQ(nn.Module):
    """Waveform (B, T) -> real and imaginary parts (B, 2, F, bins) of each octave, lowest first. It runs in fp32.

    The waveform is first upsampled by 2, so that the top octave can reach its Nyquist frequency. `hop` counts
    upsampled samples.
    """

    def __init__(self, sample_rate: int, hop: int, bins: int, octaves: int) -> None:
        super().__init__()
        self.hop = hop
        frequencies = LOWEST * 2 ** (torch.arange(octaves * bins, dtype=torch.float64) / bins) / (2 * sample_rate)
        lengths = (1 / (2 ** (1 / bins) - 1) / frequencies).ceil()
        self.gains = nn.Buffer(lengths.sqrt().float().view(octaves, bins), persistent=False)

        # Only the top octave has kernels. Each lower octave reuses them on the waveform downsampled by 2 once more.
        longest = math.ceil(2 * sample_rate / (2 ** (1 / bins) - 1) / (LOWEST * 2 ** (octaves - 1)))
        self.padding = math.ceil(longest / 2)
        offsets, lengths = torch.arange(-self.padding, self.padding), lengths[-bins:, None]
        position = (offsets + (lengths / 2).ceil()) / lengths
        windows = torch.sin(torch.pi * position.clamp(0, 1)).square()
        kernels = torch.polar(
            windows / windows.sum(1, keepdim=True), -2 * torch.pi * frequencies[-bins:, None] * offsets
        )
        self.kernels = nn.Buffer(torch.cat([kernels.real, kernels.imag]).float()[:, None], persistent=False)

        times = (0.99 * (torch.arange(-7, 8) - torch.tensor([[0.0], [0.5]]))).clamp(-6, 6)
        self.doubler = nn.Buffer((0.99 * times.sinc() * (torch.pi * times / 12).cos() ** 2)[:, None], persistent=False)
        taps = firwin2(256, [0, 0.5 / 1.001, 0.5 * 1.001, 1], [1, 1, 0, 0])
        self.low_pass = nn.Buffer(torch.from_numpy(taps).float()[None, None], persistent=False)

    def forward(self, wave: Tensor) -> list[Tensor]:
        octaves = []
        with torch.autocast(wave.device.type, enabled=False):
            x = rearrange(conv1d(wave.float()[:, None], self.doubler, padding=7), "b phase t -> b 1 (t phase)")
            for depth, gains in enumerate(self.gains.flip(0)):
                x = conv1d(x, self.low_pass, stride=2, padding=127) if depth else x
                parts = conv1d(x, self.kernels, stride=self.hop // 2**depth, padding=self.padding)
                octaves.append(rearrange(parts, "b (two bins) f -> b two f bins", two=2) * gains)
        return octaves[::-1]
