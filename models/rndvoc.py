"""The RNDVoC generator and its losses (Li et al., 2025; arXiv 2507.20731).

The mel filters' pseudo-inverse gives the part of the magnitude spectrum that the mel determines (the range space). A
network predicts the rest (the null space) and the phase. Its activations are (B, F, N, C), where N counts sub-bands.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import Literal

import torch
from einops import rearrange
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, gelu, mse_loss, pad, silu

from tenuto.dsp import STFT, AudioSpec, InverseSTFT, angle, mel_bank
from tenuto.models.apnet import spectrum_loss
from tenuto.models.base import CheckpointedBlock, Generator
from tenuto.models.vocos import AmplitudePrior

TIME_KERNEL, ENCODER_KERNEL = 7, 3  # in frames
BAND_KERNEL, BAND_GROUPS = 3, 8  # of the convolutions across sub-bands
NARROW_BAND_BLOCKS = 2  # after each cross-band block


@dataclass(frozen=True)
class RNDVoCConfig:
    """The defaults are the published sizes and loss weights. `grn_radius` is tenuto's own: see `ResponseNorm`."""

    kind: Literal["rndvoc"] = "rndvoc"
    channels: PositiveInt = 256
    squeeze_channels: PositiveInt = 64
    blocks: PositiveInt = 6
    subbands: tuple[tuple[PositiveInt, PositiveInt], ...] = ((12, 12), (8, 24), (4, 44))  # (count, bins in each)
    grn_radius: NonNegativeInt = 3
    amplitude_loss: NonNegativeFloat = 45.0
    phase_loss: NonNegativeFloat = 100.0
    spectrum_loss: NonNegativeFloat = 45.0

    def check(self, audio: AudioSpec) -> None:
        if (bins := sum(count * width for count, width in self.subbands)) != audio.n_fft // 2:
            raise ValueError(
                f"model.subbands cover {bins} bins, but must cover half of audio.n_fft, {audio.n_fft // 2}. "
                "Give [count, bins in each] pairs whose products add up to that"
            )
        if self.channels % BAND_GROUPS:
            raise ValueError(f"model.channels, {self.channels}, must be a multiple of {BAND_GROUPS}")
        if audio != audio.for_mel_loss(audio.fmax):
            raise ValueError("RNDVoC needs an unscaled mel, with no audio.mel_gain, mel_offset or mel_limits")

    def build(self, audio: AudioSpec) -> Generator:
        return RNDVoC(self, audio)


class GridConv(nn.Conv2d):
    """A convolution over frames and sub-bands. The permutations copy nothing: PyTorch takes them as channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class SubbandNorm(nn.Module):
    """Layer norm over the channels, with a gain and a bias for each sub-band."""

    def __init__(self, subbands: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels, elementwise_affine=False)
        self.gain = nn.Parameter(torch.ones(subbands, channels))
        self.bias = nn.Parameter(torch.zeros(subbands, channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, self.norm(x), self.gain)


class ResponseNorm(nn.Module):
    """Global response normalisation (GRN; Woo et al., 2023; arXiv 2301.00808), over `radius` frames on each side.

    The published layer takes each channel's norm over the whole clip, so no chunk of it could be computed alone.
    This one equals it on an input of up to `radius` + 1 frames.
    """

    def __init__(self, channels: int, radius: int) -> None:
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.zeros(channels))
        self.radius = radius

    def forward(self, x: Tensor) -> Tensor:
        power = x.float().square().permute(0, 3, 1, 2)
        power = avg_pool2d(power, (2 * self.radius + 1, 1), 1, (self.radius, 0)).permute(0, 2, 3, 1)
        norm = (power + 1e-12).sqrt()  # the square root's gradient is infinite at zero
        return torch.addcmul(x + self.bias, x * self.gain, norm * norm.mean(-1, keepdim=True).reciprocal())


class NarrowBandBlock(CheckpointedBlock):
    """A ConvNeXt V2 block along time, which all sub-bands share."""

    def __init__(self, subbands: int, channels: int, grn_radius: int) -> None:
        super().__init__()
        self.depthwise = GridConv(channels, channels, (TIME_KERNEL, 1), padding=(TIME_KERNEL // 2, 0), groups=channels)
        self.norm, self.response_norm = SubbandNorm(subbands, channels), ResponseNorm(channels, grn_radius)
        self.expand, self.project = nn.Linear(channels, channels), nn.Linear(channels, channels)

    def _forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.project(self.response_norm(gelu(self.expand(self.norm(self.depthwise(x))))))
        return x + branch


class BandConv(nn.Module):
    """A residual grouped convolution across neighbouring sub-bands, with a PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(channels), nn.PReLU(channels)
        self.conv = GridConv(channels, channels, (1, BAND_KERNEL), padding=(0, BAND_KERNEL // 2), groups=BAND_GROUPS)

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.activation(self.conv(self.norm(x)).flatten(0, 2))
        return x + branch.view_as(x)


class CrossBandBlock(CheckpointedBlock):
    """Mixes the sub-bands of each frame, as in SpatialNet (Quan and Li, 2024; arXiv 2307.16516).

    Between two convolutions, each of `squeezed` channels has its own linear map over all sub-bands.
    """

    def __init__(self, subbands: int, channels: int, squeezed: int) -> None:
        super().__init__()
        self.first, self.last = BandConv(channels), BandConv(channels)
        self.squeeze, self.unsqueeze = nn.Linear(channels, squeezed), nn.Linear(squeezed, channels)
        self.mix_weight = _uniform(1 / subbands, squeezed, subbands, subbands)
        self.mix_bias = _uniform(1 / subbands, subbands, squeezed)

    def _forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        by_channel = rearrange(silu(self.squeeze(x)), "b f n c -> c (b f) n").contiguous()
        mixed = (by_channel @ self.mix_weight.transpose(1, 2)).permute(1, 2, 0).contiguous() + self.mix_bias
        output: Tensor = self.last(x + silu(self.unsqueeze(mixed)).view_as(x))
        return output


class Encoder(nn.Module):
    """Magnitudes (B, F, count x width) -> (B, F, count, C), for `count` sub-bands of `width` bins each."""

    def __init__(self, count: int, width: int, channels: int) -> None:
        super().__init__()
        self.conv = GridConv(2, channels, (ENCODER_KERNEL, width), (1, width), (ENCODER_KERNEL // 2, 0))
        self.norm = SubbandNorm(count, channels)

    def forward(self, magnitude: Tensor) -> Tensor:
        # As published, the input is a complex spectrum whose imaginary part is zero.
        x: Tensor = self.norm(self.conv(torch.stack([magnitude, torch.zeros_like(magnitude)], -1)))
        return x


class Decoder(CheckpointedBlock):
    """(B, F, count, C) -> (B, F, count x width, outputs) in fp32. The last layer's bias is the same for every bin."""

    def __init__(self, count: int, width: int, channels: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.expand = SubbandNorm(count, channels), nn.Linear(channels, 2 * channels)
        self.weight = _uniform((width * outputs) ** -0.5, 2 * channels, width * outputs)
        self.bias = _uniform((width * outputs) ** -0.5, outputs)

    def _forward(self, x: Tensor) -> Tensor:
        x = gelu(self.expand(self.norm(x))).float()
        with torch.autocast(x.device.type, enabled=False):
            return rearrange(x @ self.weight, "b f n (w o) -> b f (n w) o", o=len(self.bias)) + self.bias


def _uniform(limit: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-limit, limit))


class RNDVoC(Generator):
    def __init__(self, config: RNDVoCConfig, audio: AudioSpec) -> None:
        super().__init__()
        self.config, channels = config, config.channels
        subbands = sum(count for count, _ in config.subbands)
        self.prior, self.bank = AmplitudePrior(audio), nn.Buffer(mel_bank(audio), persistent=False)
        self.encoders = nn.ModuleList(Encoder(*region, channels) for region in config.subbands)
        self.blocks = nn.Sequential()
        for _ in range(config.blocks):
            narrow_band = [NarrowBandBlock(subbands, channels, config.grn_radius) for _ in range(NARROW_BAND_BLOCKS)]
            self.blocks.append(nn.Sequential(CrossBandBlock(subbands, channels, config.squeeze_channels), *narrow_band))
        for module in self.blocks.modules():  # the encoders and decoders keep PyTorch's initialisation
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)
        self.skip_gain = nn.Parameter(torch.ones(subbands, channels))
        self.magnitude_decoders = nn.ModuleList(Decoder(*region, channels, outputs=1) for region in config.subbands)
        self.phase_decoders = nn.ModuleList(Decoder(*region, channels, outputs=2) for region in config.subbands)
        self.stft, self.inverse_stft = STFT(audio), InverseSTFT(audio)
        block_radius = NARROW_BAND_BLOCKS * (TIME_KERNEL // 2 + config.grn_radius)
        self.context = ENCODER_KERNEL // 2 + config.blocks * block_radius + audio.overlap

    def predict(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """Magnitude and phase (B, bins, F)."""
        with torch.autocast(mel.device.type, enabled=False):
            range_part = self.prior.magnitude(mel.float())
            sizes = [count * width for count, width in self.config.subbands]
            regions = range_part[:, :-1].transpose(1, 2).split(sizes, 2)
            x = torch.cat([encoder(region) for encoder, region in zip(self.encoders, regions, strict=True)], 2)
        x = self.skip_gain * x + self.blocks(x)
        estimate = self._decode(self.magnitude_decoders, x)[0].exp()
        real_part, imaginary_part = self._decode(self.phase_decoders, x)
        with torch.autocast(mel.device.type, enabled=False):
            null_part = estimate - self.prior.inverse @ (self.bank @ estimate)
        return range_part + null_part.abs().clamp(min=1e-5), torch.atan2(imaginary_part, real_part)

    def _decode(self, decoders: nn.ModuleList, x: Tensor) -> Tensor:
        """(B, F, N, C) -> (outputs, B, bins, F). No sub-band holds the Nyquist bin, so it repeats the bin below."""
        regions = x.split([count for count, _ in self.config.subbands], 2)
        parts = [decoder(region) for decoder, region in zip(decoders, regions, strict=True)]
        return rearrange(torch.cat([*parts, parts[-1][:, :, -1:]], 2), "b f bins outputs -> outputs b bins f")

    def forward(self, mel: Tensor) -> Tensor:
        wave: Tensor = self.inverse_stft(*self.predict(mel))
        return wave

    def forward_with_losses(self, mel: Tensor, real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        (magnitude, phase), target, config = self.predict(mel), self.stft(real), self.config
        wave, spectrum = self.inverse_stft(magnitude, phase), torch.polar(magnitude, phase)
        return wave, {
            "amplitude": config.amplitude_loss * mse_loss((magnitude + 1e-7).log(), (target.abs() + 1e-7).log()),
            "phase": config.phase_loss * omnidirectional_phase_loss(phase - angle(target)),
            "spectrum": config.spectrum_loss * spectrum_loss(spectrum, self.stft(wave), target, parts_weight=1),
        }


def omnidirectional_phase_loss(error: Tensor) -> Tensor:
    """The wrapped size of the phase error (B, bins, F), and of its differences from its eight neighbours.

    The nine terms are divided by three, so that the loss has the scale of APNet's three terms.
    """
    padded, (bins, frames) = pad(error, (1, 1, 1, 1)), error.shape[1:]
    neighbours = [padded[:, i : i + bins, j : j + frames] for i, j in product(range(3), repeat=2) if (i, j) != (1, 1)]
    terms = torch.stack([error, *(error - neighbour for neighbour in neighbours)])
    return 3 * (terms - math.tau * (terms.detach() / math.tau).round()).abs().mean()
