"""Random changes of timbre that keep the pitch and the phonemes, after NANSY (Choi et al., 2021; arXiv 2110.14513)."""

import math

import torch
from torch import Tensor

from tenuto.dsp import AudioSpec

FORMANT_SHIFT = 0.15  # the largest, as the logarithm of a ratio
QUEFRENCY = 0.0014  # seconds of the cepstrum that count as the spectral envelope
EQUALISER_TERMS, EQUALISER_SPREAD = 8, 0.35  # cosines over log frequency, and the deviation of each one's log gain
NOISE = (-7.2, -3.2)  # the range of the noise's log magnitude, relative to the speech


def perturb_timbre(spectrogram: Tensor, audio: AudioSpec) -> Tensor:
    """Shift the formants of each clip (B, bins, F), equalise it and add coloured noise."""
    clips, bins, _ = spectrogram.shape
    index = torch.arange(bins, device=spectrogram.device)[:, None]
    log_frequency = (1 + 85 * index / bins).log() / math.log(86)  # from 0 to 1

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(clips, 1, 1, device=spectrogram.device)

    cepstrum, quefrencies = torch.fft.irfft(spectrogram.log(), dim=1), round(QUEFRENCY * audio.sample_rate)
    cepstrum[:, quefrencies : 1 - quefrencies] = 0
    envelope = torch.fft.rfft(cepstrum, dim=1).real
    source = (index * uniform(-FORMANT_SHIFT, FORMANT_SHIFT).exp()).clamp(max=bins - 1.01)
    below = source.long().expand_as(envelope)
    shifted = envelope.gather(1, below).lerp(envelope.gather(1, below + 1), source - source.floor())

    terms = torch.arange(EQUALISER_TERMS, device=spectrogram.device)
    gains = EQUALISER_SPREAD * torch.randn(clips, 1, EQUALISER_TERMS, device=spectrogram.device)
    equaliser = (gains * (math.pi * terms * log_frequency).cos()).sum(2, keepdim=True)

    noise = (uniform(*NOISE) + uniform(0, 3) * (0.5 - log_frequency)).exp()
    noise = noise * spectrogram.square().mean((1, 2), keepdim=True).sqrt()
    # The power of Gaussian noise in a bin has an exponential distribution.
    noise_power = -noise.square() * (1 - torch.rand_like(spectrogram)).log()
    perturbed: Tensor = ((spectrogram * (shifted - envelope + equaliser).exp()).square() + noise_power).sqrt()
    return perturbed
