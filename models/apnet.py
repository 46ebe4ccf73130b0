"""The APNet generator and its losses (Ai and Ling, 2023; arXiv 2305.07952).

It predicts the amplitude and phase spectra at the frame rate, and an inverse STFT turns them into a waveform.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, mse_loss, pad

from tenuto.dsp import STFT, AudioSpec, InverseSTFT, angle
from tenuto.models.base import Generator
from tenuto.models.hifigan import EDGE_KERNEL, OUTPUT_SLOPE, ResidualBlock, check_blocks, fuse_blocks, normed_conv

PARTS_WEIGHT = 2.25  # of the loss on the real and imaginary parts, relative to the STFT consistency loss


@dataclass(frozen=True)
class APNetConfig:
    """The defaults are the published sizes and loss weights."""

    kind: Literal["apnet"] = "apnet"
    channels: PositiveInt = 512
    block_kernels: tuple[PositiveInt, ...] = (3, 7, 11)
    block_dilations: tuple[tuple[PositiveInt, ...], ...] = ((1, 3, 5), (1, 3, 5), (1, 3, 5))
    amplitude_loss: NonNegativeFloat = 45.0
    phase_loss: NonNegativeFloat = 100.0
    spectrum_loss: NonNegativeFloat = 20.0

    def check(self, audio: AudioSpec) -> None:
        check_blocks(self.block_kernels, self.block_dilations, "model")

    def build(self, audio: AudioSpec) -> Generator:
        return APNet(self, audio)


class Branch(nn.Module):
    """The amplitude or the phase predictor: log-mel spectrogram -> a list of `outputs` tensors (B, bins, F) in fp32."""

    def __init__(self, config: APNetConfig, audio: AudioSpec, outputs: int) -> None:
        super().__init__()
        channels, sizes = config.channels, zip(config.block_kernels, config.block_dilations, strict=True)
        blocks = [ResidualBlock(channels, kernel, dilations) for kernel, dilations in sizes]
        self.input = normed_conv(audio.bands, channels, EDGE_KERNEL)
        self.blocks = nn.ModuleList(blocks)
        self.outputs = nn.ModuleList(normed_conv(channels, audio.n_fft // 2 + 1, EDGE_KERNEL) for _ in range(outputs))
        self.receptive_radius = max(block.receptive_radius for block in blocks) + 2 * (EDGE_KERNEL // 2)

    def forward(self, mel: Tensor) -> list[Tensor]:
        x = leaky_relu(fuse_blocks(self.blocks, self.input(mel)), OUTPUT_SLOPE).float()
        with torch.autocast(x.device.type, enabled=False):
            return [output(x) for output in self.outputs]


class APNet(Generator):
    def __init__(self, config: APNetConfig, audio: AudioSpec) -> None:
        super().__init__()
        self.config = config
        self.amplitude, self.phase = Branch(config, audio, outputs=1), Branch(config, audio, outputs=2)
        self.stft, self.inverse_stft = STFT(audio), InverseSTFT(audio)
        self.context = self.amplitude.receptive_radius + audio.overlap

    def predict(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """Log-amplitude and phase (B, bins, F)."""
        (log_amplitude,), (real_part, imaginary_part) = self.amplitude(mel), self.phase(mel)
        return log_amplitude, torch.atan2(imaginary_part, real_part)

    def forward(self, mel: Tensor) -> Tensor:
        log_amplitude, phase = self.predict(mel)
        wave: Tensor = self.inverse_stft(log_amplitude.exp(), phase)
        return wave

    def forward_with_losses(self, mel: Tensor, real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        log_amplitude, phase = self.predict(mel)
        amplitude, target = log_amplitude.exp(), self.stft(real)
        wave, spectrum = self.inverse_stft(amplitude, phase), torch.polar(amplitude, phase)

        # The phase loss has three terms: the phase itself, and its differences along frequency and along time.
        error = phase - angle(target)
        group_delay, time_difference = pad(error, (0, 0, 1, 0)).diff(dim=1), pad(error, (1, 0)).diff(dim=2)
        return wave, {
            "amplitude": self.config.amplitude_loss * mse_loss(log_amplitude, (target.abs() + 1e-5).log()),
            "phase": -self.config.phase_loss * (error.cos() + group_delay.cos() + time_difference.cos()).mean(),
            "spectrum": self.config.spectrum_loss * spectrum_loss(spectrum, self.stft(wave), target, PARTS_WEIGHT),
        }


def spectrum_loss(predicted: Tensor, resynthesised: Tensor, target: Tensor, parts_weight: float) -> Tensor:
    """The STFT consistency loss plus the L1 loss on the real and imaginary parts. All three spectra are complex."""
    inconsistency = torch.view_as_real(predicted - resynthesised).square().sum(-1).mean()
    return inconsistency + parts_weight * torch.view_as_real(predicted - target).abs().sum(-1).mean()
