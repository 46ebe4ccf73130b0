"""A differentiable constant-Q transform (Schörkhuber and Klapuri, 2010), equal to nnAudio's CQT2010v2."""

import math

import torch
from einops import rearrange
from scipy.signal import firwin2
from torch import Tensor, nn
from torch.nn.functional import conv1d

from tenuto.runtime.messages import TenutoError

LOWEST = 32.70  # Hz: the note C1


def most_octaves(sample_rate: int) -> int:
    """How many octaves above LOWEST fit below the Nyquist frequency of the upsampled waveform."""
    return math.floor(math.log2(sample_rate / LOWEST))


def _upsampling_filter() -> Tensor:
    """torchaudio's polyphase filter (2, 1, taps) for upsampling by 2.

    Only the filter is taken, because `Resample.forward` reads a tensor's value, which the memory estimate cannot trace.
    """
    try:
        from torchaudio.transforms import Resample
    except (ImportError, OSError, RuntimeError) as error:  # the last two come from a build for another torch
        raise TenutoError(
            f"The CQT discriminator needs torchaudio, which failed to import: {error}. Install a torchaudio that "
            f"matches torch {torch.__version__}, or train without it: discriminators.cqt=null."
        ) from None
    kernel: Tensor = Resample(1, 2).kernel
    return kernel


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

        self.upsampler = nn.Buffer(_upsampling_filter(), persistent=False)
        taps = firwin2(256, [0, 0.5 / 1.001, 0.5 * 1.001, 1], [1, 1, 0, 0])
        self.low_pass = nn.Buffer(torch.from_numpy(taps).float()[None, None], persistent=False)

    def forward(self, wave: Tensor) -> list[Tensor]:
        octaves = []
        with torch.autocast(wave.device.type, enabled=False):
            x = rearrange(conv1d(wave.float()[:, None], self.upsampler, padding="same"), "b phase t -> b 1 (t phase)")
            for depth, gains in enumerate(self.gains.flip(0)):
                x = conv1d(x, self.low_pass, stride=2, padding=127) if depth else x
                parts = conv1d(x, self.kernels, stride=self.hop // 2**depth, padding=self.padding)
                octaves.append(rearrange(parts, "b (two bins) f -> b two f bins", two=2) * gains)
        return octaves[::-1]
