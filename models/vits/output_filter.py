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
            log_gain = self.to_bins @ (EQUALISER_SCALE * self.equaliser + self.cosines @ cepstra.float())
            return self.inverse_stft.from_cartesian(self.stft.cartesian(wave) * log_gain.exp())
