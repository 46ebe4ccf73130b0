"""A filter after the decoder, which lets a fine-tuned voice change its timbre while the decoder stays frozen.

A decoder that learns from a mel loss alone starts to buzz. A smooth filter cannot, because it leaves the harmonics and
the phases as they are. Voice conversion knows this as spectral differential filtering (Kobayashi et al., 2014).
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, gelu

from tenuto.dsp import STFT, AudioSpec, InverseSTFT, bands_to_bins
from tenuto.models.vits.layers import zero_conv

CHANNELS, KERNEL = 64, 5
CEPSTRA = 12  # so few that the filter follows formants and never harmonics
EQUALISER_SCALE = 10.0  # multiplies the equaliser's weights, so that they can reach large gains in a few steps
# The log-mel loss hardly notices a few loud frames, so the varying filter could double the loudest vowels.
MAX_BOOST = 1.2  # in synthesis, the most by which it may multiply a frame's level


class OutputFilter(nn.Module):
    """A fixed equaliser times a filter that is predicted from the latent. Both start flat."""

    def __init__(self, audio: AudioSpec, latent: int, speaker_channels: int) -> None:
        super().__init__()
        self.input = nn.Conv1d(latent, CHANNELS, KERNEL, padding=KERNEL // 2)
        self.speaker = nn.Conv1d(speaker_channels, CHANNELS, 1) if speaker_channels else None
        self.output = zero_conv(CHANNELS, CEPSTRA, KERNEL)
        self.equaliser = nn.Parameter(torch.zeros(audio.bands, 1))
        self.stft, self.inverse_stft = STFT(audio), InverseSTFT(audio)
        bands = (torch.arange(audio.bands)[:, None] + 0.5) / audio.bands
        self.cosines = nn.Buffer((math.pi * bands * torch.arange(CEPSTRA)).cos() / 4, persistent=False)
        self.to_bins = nn.Buffer(bands_to_bins(audio.for_mel_loss(None)), persistent=False)
        self.context = max(2 * audio.overlap, 3 * (KERNEL // 2) + audio.overlap)

    def forward(self, wave: Tensor, latent: Tensor, speaker: Tensor | None) -> Tensor:
        hidden = self.input(latent) + self.speaker(speaker) if self.speaker else self.input(latent)
        cepstra = avg_pool1d(self.output(gelu(hidden)), KERNEL, 1, KERNEL // 2)
        with torch.autocast(wave.device.type, enabled=False):
            fixed = EQUALISER_SCALE * self.equaliser
            spectrum = self.stft.cartesian(wave)
            filtered = spectrum * (self.to_bins @ (fixed + self.cosines @ cepstra.float())).exp()
            if not self.training:
                allowed = MAX_BOOST * _level(spectrum * (self.to_bins @ fixed).exp())
                filtered = filtered / (_level(filtered) / allowed).clamp(min=1)
            return self.inverse_stft.from_cartesian(filtered)


def _level(spectrum: Tensor) -> Tensor:
    """(2, B, bins, F) -> (B, 1, F)."""
    return (spectrum.square().sum(0).sum(1, keepdim=True) + 1e-12).sqrt()
