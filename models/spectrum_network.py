"""The last stage of the source-filter generator: a small 2-D network over the STFT of the waveform so far.

Filtering an STFT frame by frame does not give the intended spectrum, because the overlapping frames then disagree. This
network sees where the waveform's own mel misses the input, and corrects the gain and the phase of each bin. As in
Wavehax (Yoneyama et al., 2024; arXiv 2411.06807), the same weights serve every frequency.
"""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from tenuto.dsp import STFT, AudioSpec, InverseSTFT, bands_to_bins, mel_bank

HIGHEST = 4140  # Hz. Above that the harmonics are weak, and only the mel's error is corrected
LAYERS, FEATURES = 3, 7
GROUP = 2  # neighbouring bins that share a position, which halves the cost
MAX_ERROR = 2.0  # of the log-mel, that is corrected


def rotate(spectrum: Tensor, phase: Tensor) -> Tensor:
    """Add to the phase of a spectrum that is given as its real and imaginary parts, (2, B, bins, F)."""
    cos, sin = phase.cos(), phase.sin()
    return torch.stack([spectrum[0] * cos - spectrum[1] * sin, spectrum[0] * sin + spectrum[1] * cos])


def _phase_difference(first: Tensor, second: Tensor) -> Tensor:
    """Its cosine and sine, from those of two phases."""
    return torch.stack([first[0] * second[0] + first[1] * second[1], first[1] * second[0] - first[0] * second[1]])


class SpectrumNetwork(nn.Module):
    def __init__(self, audio: AudioSpec, channels: int) -> None:
        super().__init__()
        self.bins = GROUP * int(audio.n_fft * min(HIGHEST / audio.sample_rate, 0.5) / GROUP)
        self.input = nn.Conv2d(GROUP * FEATURES, channels, 3, padding=1)
        self.position = nn.Parameter(torch.zeros(channels, 1, self.bins // GROUP))
        self.layers = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(LAYERS))
        self.output = nn.Conv2d(channels, GROUP * 2, 3, padding=1)
        for weight in self.output.parameters():
            nn.init.zeros_(weight)
        self.stft, self.inverse_stft, self.mel_floor = STFT(audio), InverseSTFT(audio), audio.mel_floor
        self.bank = nn.Buffer(mel_bank(audio), persistent=False)
        self.from_mel = nn.Buffer(bands_to_bins(audio), persistent=False)
        advance = 2 * math.pi * (torch.arange(self.bins)[:, None] * audio.hop % audio.n_fft) / audio.n_fft
        self.advance = nn.Buffer(advance, persistent=False)  # of a bin's phase in one hop, at its centre frequency
        self.context = 2 * audio.overlap + LAYERS + 3

    def forward(self, wave: Tensor, mel: Tensor) -> Tensor:
        """Waveform (B, T), and the log-mel (B, bands, F) that it should have -> waveform (B, T)."""
        if wave.shape[1] == 0:  # with centred framing, one frame has no samples
            return wave
        with torch.autocast(wave.device.type, enabled=False):
            spectrum = self.stft.cartesian(wave)
            error, features = self._features(spectrum.detach(), mel)
        hidden = self.input(features) + self.position
        for layer in self.layers:
            hidden = hidden + layer(gelu(hidden)) / 2
        with torch.autocast(wave.device.type, enabled=False):
            output = rearrange(self.output(gelu(hidden.float())), "b (c group) f k -> c b (k group) f", group=GROUP)
            log_gain, phase = pad(output, (0, 0, 0, error.shape[1] - self.bins))
            return self.inverse_stft.from_cartesian(rotate(spectrum, phase) * (error + log_gain).clamp(max=4).exp())

    def _features(self, spectrum: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        """The log-mel's error at each bin (B, bins, F), and the network's input (B, C, F, bins / GROUP).

        A phase itself is arbitrary, so the input has its changes over time and over frequency.
        """
        magnitude = (spectrum.square().sum(0) + 1e-9).sqrt()
        error = self.from_mel @ (mel - (self.bank @ magnitude).clamp(min=self.mel_floor).log())
        error = error.clamp(-MAX_ERROR, MAX_ERROR)
        phase = (spectrum / magnitude)[:, :, : self.bins + 1]
        over_time = rotate(pad(_phase_difference(phase[:, :, :-1, 1:], phase[:, :, :-1, :-1]), (1, 0)), -self.advance)
        over_frequency = -_phase_difference(phase[:, :, 1:], phase[:, :, :-1])
        level = self.from_mel[: self.bins] @ mel
        levels = [3 * error[:, : self.bins], magnitude[:, : self.bins].log() - level - 3, (level + 5) / 2]
        features = torch.cat([torch.stack(levels), over_time, over_frequency])
        features = rearrange(features, "c b (k group) f -> b (c group) f k", group=GROUP)
        return error, features.contiguous(memory_format=torch.channels_last)
