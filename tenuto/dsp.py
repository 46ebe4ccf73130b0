"""The STFT, its inverse and the log-mel spectrogram, with their settings. All run in fp32.

Shapes, here and everywhere: B batch, C channels, F frames, T samples, L tokens.
"""

from dataclasses import dataclass, replace
from typing import Literal

import librosa
import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class AudioSpec:
    """The settings of the log-mel spectrogram, which every checkpoint stores. The defaults are HiFi-GAN's."""

    sample_rate: PositiveInt = 22050
    n_fft: PositiveInt = 1024
    window: PositiveInt = 1024  # win_length
    hop: PositiveInt = 256  # hop_length
    bands: PositiveInt = 80  # n_mels
    fmin: NonNegativeFloat = 0.0
    fmax: PositiveFloat | None = 8000.0
    framing: Literal["same", "centered"] = "same"  # HiFi-GAN's padding, or librosa's center=True
    mel_scale: Literal["slaney", "htk"] = "slaney"
    power_epsilon: NonNegativeFloat = 1e-9  # added to the power before the square root
    mel_floor: PositiveFloat = 1e-5  # clamps the mel magnitudes before the logarithm
    mel_gain: PositiveFloat = 1.0  # gain, offset and limits rescale the log-mel, for models that were trained so
    mel_offset: float = 0.0
    mel_limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        nyquist = self.sample_rate / 2
        if not self.hop < self.window <= self.n_fft:
            raise ValueError(f"hop < window <= n_fft must hold, but they are {self.hop}, {self.window}, {self.n_fft}")
        if self.n_fft % 2 or (self.framing == "same" and self.hop % 2):
            raise ValueError("n_fft must be even, and with 'same' framing so must hop")
        if not self.fmin < (self.fmax or nyquist) <= nyquist:
            raise ValueError(
                f"fmin < fmax <= {nyquist:g}, half the sample rate, must hold, but they are {self.fmin:g} and "
                f"{self.fmax or nyquist:g}. Set audio.fmax=null to take the whole band"
            )

    def for_mel_loss(self, fmax: float | None) -> "AudioSpec":
        """The settings for the mel loss and validation: natural logarithms, however the model's input is rescaled."""
        return replace(self, fmax=fmax, mel_gain=1.0, mel_offset=0.0, mel_limits=None)

    @property
    def padding(self) -> int:
        """Samples added on each side before framing."""
        return (self.n_fft - self.hop) // 2 if self.framing == "same" else self.n_fft // 2

    @property
    def overlap(self) -> int:
        """Half a window, in hops, rounded up."""
        return -(-self.window // (2 * self.hop))


def _mel_edges(audio: AudioSpec) -> NDArray[np.float64]:
    """In Hz: fmin, the centre of each mel band, and fmax."""
    fmax = audio.fmax or audio.sample_rate / 2
    return librosa.mel_frequencies(audio.bands + 2, fmin=audio.fmin, fmax=fmax, htk=audio.mel_scale == "htk")


def mel_bank(audio: AudioSpec) -> Tensor:
    """The mel filterbank (bands, bins). Slaney's filters have unit area. HTK's, which Vocos uses, have unit height."""
    # This equals librosa.filters.mel, whose import compiles numba functions and can crash if several processes do it.
    edges = _mel_edges(audio)[:, None]
    left, centre, right, bins = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(audio.n_fft, 1 / audio.sample_rate)
    bank = np.minimum((bins - left) / (centre - left), (right - bins) / (right - centre)).clip(0).astype(np.float32)
    return torch.from_numpy(bank if audio.mel_scale == "htk" else bank * (2 / (right - left))).float()


def bands_to_bins(audio: AudioSpec) -> Tensor:
    """The matrix (bins, bands) that interpolates linearly from one value for each mel band to one for each bin."""
    centres = _mel_edges(audio)[1:-1]
    bins = np.linspace(0, audio.sample_rate / 2, audio.n_fft // 2 + 1)
    return torch.from_numpy(np.stack([np.interp(bins, centres, band) for band in np.eye(audio.bands)], 1)).float()


def _hann(audio: AudioSpec) -> Tensor:
    """A periodic Hann window, centred in a frame of n_fft samples."""
    spare = audio.n_fft - audio.window
    return functional.pad(torch.hann_window(audio.window), (spare // 2, spare - spare // 2))


def _reflect(wave: Tensor, padding: int) -> Tensor:
    """Reflection padding at both ends. A clip that is shorter than the padding is reflected repeatedly."""
    while padding:
        size = min(padding, max(wave.shape[-1] - 1, 1))
        wave = functional.pad(wave, (size, size), mode="reflect" if wave.shape[-1] > 1 else "replicate")
        padding -= size
    return wave


def angle(spectrum: Tensor) -> Tensor:
    """PyTorch 2.6 has no `Tensor.angle` on Apple's GPUs."""
    return torch.atan2(spectrum.imag, spectrum.real) if spectrum.is_mps else spectrum.angle()


class STFT(nn.Module):
    """(B, T) -> complex (B, bins, F). F is T // hop, plus one when centred."""

    def __init__(self, audio: AudioSpec) -> None:
        super().__init__()
        self.audio = audio
        self.window = nn.Buffer(_hann(audio), persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        audio = self.audio
        with torch.autocast(wave.device.type, enabled=False):
            padded = _reflect(wave.float(), audio.padding)
            return torch.stft(padded, audio.n_fft, audio.hop, window=self.window, center=False, return_complex=True)

    def polar(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        spectrum: Tensor = self(wave)
        return spectrum.abs(), angle(spectrum)

    def cartesian(self, wave: Tensor) -> Tensor:
        """The real and the imaginary part, (2, B, bins, F)."""
        return torch.view_as_real(self(wave)).movedim(-1, 0).contiguous()

    def magnitude(self, wave: Tensor) -> Tensor:
        spectrum: Tensor = self(wave)
        # The epsilon is never zero, since the square root's gradient would be infinite in digital silence.
        return (spectrum.real.square() + spectrum.imag.square() + max(self.audio.power_epsilon, 1e-30)).sqrt()


class LogMel(nn.Module):
    """Waveform (B, T) -> log-mel spectrogram (B, bands, F)."""

    def __init__(self, audio: AudioSpec) -> None:
        super().__init__()
        self.stft, self.audio = STFT(audio), audio
        self.bank = nn.Buffer(mel_bank(audio), persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        return self.compress(self.stft.magnitude(wave))

    def compress(self, magnitude: Tensor) -> Tensor:
        """Linear magnitudes (B, bins, F) -> log-mel spectrogram."""
        audio = self.audio
        with torch.autocast(magnitude.device.type, enabled=False):
            mel = (self.bank @ magnitude).clamp(min=audio.mel_floor).log()
        if (audio.mel_gain, audio.mel_offset) != (1, 0):
            mel = audio.mel_gain * mel + audio.mel_offset
        return mel.clamp(*audio.mel_limits) if audio.mel_limits else mel


class InverseSTFT(nn.Module):
    """Magnitude and phase (B, bins, F) -> (B, T). T is F x hop, or one hop less with centred framing.

    torch.istft is not used, since it supports only centred framing and makes the host wait for the GPU.
    """

    def __init__(self, audio: AudioSpec) -> None:
        super().__init__()
        self.audio = audio
        self.window = nn.Buffer(_hann(audio)[:, None], persistent=False)
        # A real signal has no imaginary part at 0 Hz or at Nyquist. A CPU ignores those, but cuFFT does not always.
        self.has_phase = nn.Buffer(functional.pad(torch.ones(audio.n_fft // 2 - 1), (1, 1))[:, None], persistent=False)

    def forward(self, magnitude: Tensor, phase: Tensor) -> Tensor:
        magnitude, phase = magnitude.float(), phase.float()
        return self.from_cartesian((magnitude * phase.cos(), magnitude * phase.sin()))

    def from_cartesian(self, parts: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        spectrum = torch.complex(parts[0], parts[1] * self.has_phase)
        frames = torch.fft.irfft(spectrum, self.audio.n_fft, dim=1) * self.window
        envelope = self.window.square().expand(1, -1, frames.shape[-1])
        return self._overlap_add(frames) / self._overlap_add(envelope)

    def _overlap_add(self, frames: Tensor) -> Tensor:
        audio = self.audio
        length = (frames.shape[-1] - 1) * audio.hop + audio.n_fft
        wave = functional.fold(frames, (1, length), (1, audio.n_fft), stride=(1, audio.hop))
        return rearrange(wave, "b 1 1 t -> b t")[:, audio.padding : length - audio.padding]
