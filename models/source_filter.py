"""A source-filter generator, which learns in minutes because it is given the periodicity of speech.

One small network predicts the pitch, from which a pulse train is made. A second predicts, for each frame, the filters
that shape the pulses and two kinds of noise. This is the design of the neural homomorphic vocoder (Liu, Chen and Yu,
Interspeech 2020), with the pitch predicted from the mel and the filters applied to the STFT. A third network, the
post-filter, then works on much shorter frames. In a short run it adds about 0.2 to the predicted MOS, and so does the
noise that comes in bursts at the pitch.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from einops import rearrange
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, conv1d, interpolate, pad

from tenuto.dsp import STFT, AudioSpec, InverseSTFT, bands_to_bins, mel_bank
from tenuto.models.base import Generator
from tenuto.models.spectrum_network import SpectrumNetwork, rotate
from tenuto.models.vocos import KERNEL, ConvNeXtBlock
from tenuto.pitch import PITCH_RANGE, track_pitch

PITCH_BLOCKS, POST_FILTER_BLOCKS = 2, 3
SUBFRAMES = 4  # frames of the post-filter in each frame of the mel
PITCH_LOSS = 100.0  # the weight of the L1 loss on the log pitch
PHASE_RADIUS = 24  # frames on each side from which the phase of the pulses is found
QUEFRENCY = 0.0018  # seconds of the cepstrum that count as the spectral envelope
MAX_LOG_GAIN = 15.0


@dataclass(frozen=True)
class SourceFilterConfig:
    kind: Literal["source_filter"] = "source_filter"
    channels: PositiveInt = 128
    blocks: PositiveInt = 6
    spectrum_channels: NonNegativeInt = 0
    pitch_range: tuple[PositiveFloat, PositiveFloat] = PITCH_RANGE

    def check(self, audio: AudioSpec) -> None:
        if audio != audio.for_mel_loss(audio.fmax) or audio.hop % (2 * SUBFRAMES):
            raise ValueError("model.kind=source_filter needs a multiple of 8 as audio.hop, and no audio.mel_gain")
        lowest, highest = self.pitch_range
        if not max(lowest, 2.5 * audio.sample_rate / audio.window) < highest <= audio.sample_rate / 4:
            raise ValueError(
                "model.pitch_range must be [lowest, highest] in Hz. The highest needs 2.5 periods in audio.window, and "
                "is at most a quarter of audio.sample_rate"
            )

    def build(self, audio: AudioSpec) -> Generator:
        return SourceFilter(self, audio)


class ConvNeXt(nn.Module):
    """(B, inputs, F) -> (B, outputs, F). The output starts at zero."""

    def __init__(self, inputs: int, channels: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.input = nn.Conv1d(inputs, channels, 3, padding=1)
        stack = (ConvNeXtBlock(channels, 3 * channels, 1 / blocks) for _ in range(blocks))
        self.blocks = nn.Sequential(nn.LayerNorm(channels), *stack, nn.LayerNorm(channels))
        self.output = nn.Linear(channels, outputs)
        for weight in self.output.parameters():
            nn.init.zeros_(weight)
        self.context = 1 + blocks * (KERNEL // 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.input(x).transpose(1, 2))
        with torch.autocast(x.device.type, enabled=False):
            output: Tensor = self.output(x.float()).transpose(1, 2)
        return output


def _wrap(cycles: Tensor) -> Tensor:
    return cycles - cycles.round()


class Oscillator(nn.Module):
    """Integrates the pitch to a phase, with a finite receptive field.

    A running sum would depend on all earlier frames, and chunked inference would not be exact. Here every frame
    proposes a random phase, which the pitch carries to the frames around it, and each frame takes the circular mean of
    the proposals that reach it. That mean drifts slowly against the running sum. Its drift is smoothed, and what
    remains changes the pitch by about 1 Hz.
    """

    def __init__(self, hop: int) -> None:
        super().__init__()
        self.hop, self.context = hop, 2 * PHASE_RADIUS + 2
        offsets = torch.arange(-PHASE_RADIUS, PHASE_RADIUS + 1)
        window = torch.hann_window(len(offsets) + 2, periodic=False)[1:-1]
        window = window / window.sum()
        self.window = nn.Buffer(window[None, None], persistent=False)
        # Output channel s sums the frames from offset s up to the present one. For a later frame the sum is negative.
        between = (offsets >= offsets[:, None]).float() - (offsets >= 0).float()
        self.between = nn.Buffer(between[:, None], persistent=False)
        self.shifts = nn.Buffer(torch.eye(len(offsets))[:, None], persistent=False)
        # Adding this filter's output turns a step into a ramp that is as long as the window.
        self.ramp = nn.Buffer((1 - window.cumsum(0) - (offsets < 0).float())[None, None], persistent=False)

    def forward(self, frequency: Tensor, proposals: Tensor) -> Tensor:
        """Cycles per sample (B, F x hop) and a random phase for each frame (B, 1, F) -> cycles from -0.5 to 0.5."""
        within = frequency.reshape(frequency.shape[0], -1, self.hop).cumsum(2)
        advance = _wrap(within[:, None, :, -1])
        carried = 2 * math.pi * conv1d(advance, self.between, padding=PHASE_RADIUS)
        carried = carried + conv1d(proposals, self.shifts, padding=PHASE_RADIUS)
        start = torch.atan2(self.window[0] @ carried.sin(), self.window[0] @ carried.cos()) / (2 * math.pi)
        drift = pad(_wrap(start[..., 1:] - start[..., :-1] - advance[..., :-1]), (0, 1))
        start = start + conv1d(drift, self.ramp, padding=PHASE_RADIUS)
        drift = conv1d(drift, self.window, padding=PHASE_RADIUS)
        fraction = torch.arange(1, self.hop + 1, device=frequency.device) / self.hop
        return _wrap(start.transpose(1, 2) + within + drift.transpose(1, 2) * fraction).flatten(1)


class PostFilter(nn.Module):
    """Corrects the gain and the phase of a waveform, in frames that are only one hop of the mel long.

    The main filters are as long as the mel's window. They smear plosives and onsets, and treat all pitch periods alike.
    """

    def __init__(self, audio: AudioSpec, channels: int) -> None:
        super().__init__()
        self.bands = audio.hop // 8
        short = AudioSpec(audio.sample_rate, audio.hop, audio.hop, audio.hop // SUBFRAMES, self.bands, fmax=None)
        self.stft, self.inverse_stft = STFT(short), InverseSTFT(short)
        self.bank = nn.Buffer(mel_bank(short), persistent=False)
        self.from_bands = nn.Buffer(bands_to_bins(short), persistent=False)
        self.network = ConvNeXt(3 * self.bands, channels, POST_FILTER_BLOCKS, 2 * self.bands)
        self.context = math.ceil((self.network.context + SUBFRAMES + 2 * short.overlap) / SUBFRAMES)

    def forward(self, wave: Tensor, conditioning: Tensor) -> Tensor:
        """Waveform (B, T), and features (B, bands x SUBFRAMES, F) from the main network -> waveform (B, T)."""
        if wave.shape[1] == 0:  # with centred framing, one frame has no samples
            return wave
        with torch.autocast(wave.device.type, enabled=False):
            spectrum = self.stft.cartesian(wave)
            level = (self.bank @ (spectrum.detach().square().sum(0) + 1e-11).sqrt() + 1e-6).log()
            change = level - avg_pool1d(level, 2 * SUBFRAMES + 1, 1, SUBFRAMES, count_include_pad=False)
        conditioning = rearrange(conditioning, "b (bands sub) f -> b bands (f sub)", sub=SUBFRAMES)
        spare = (conditioning.shape[2] - level.shape[2]) // 2  # with centred framing, the mel has one more frame
        conditioning = conditioning[..., spare : spare + level.shape[2]]
        output = self.network(torch.cat([(level + 7) / 2, 2 * change, conditioning], 1))
        with torch.autocast(wave.device.type, enabled=False):
            log_gain, phase = (self.from_bands @ each for each in output.chunk(2, 1))
            return self.inverse_stft.from_cartesian(rotate(spectrum, phase) * log_gain.clamp(max=4).exp())


class SourceFilter(Generator):
    def __init__(self, config: SourceFilterConfig, audio: AudioSpec) -> None:
        super().__init__()
        self.audio, self.pitch_range = audio, config.pitch_range
        self.pitch = ConvNeXt(audio.bands, config.channels, PITCH_BLOCKS, 1)
        self.post_filter = PostFilter(audio, max(config.channels // 2, 1))
        self.outputs = [4 * audio.bands, SUBFRAMES * self.post_filter.bands]
        self.filters = ConvNeXt(audio.bands + 1, config.channels, config.blocks, sum(self.outputs))
        self.oscillator, self.stft, self.inverse_stft = Oscillator(audio.hop), STFT(audio), InverseSTFT(audio)
        whole_frames = replace(audio, framing="same")  # the sources have F x hop samples, whatever the mel's framing
        self.source_stft, self.noise_inverse = STFT(whole_frames), InverseSTFT(whole_frames)
        self.bank = nn.Buffer(mel_bank(audio), persistent=False)
        self.from_mel = nn.Buffer(bands_to_bins(audio), persistent=False)
        self.from_filters = nn.Buffer(bands_to_bins(audio.for_mel_loss(None)), persistent=False)
        # The minimum phase of the mel's envelope is a linear function of the log-mel, by way of the causal cepstrum.
        quefrency = torch.arange(audio.n_fft)[:, None] / audio.sample_rate
        cepstrum = 2 * torch.fft.irfft(self.from_mel, dim=0) * (quefrency > 0) * (quefrency < QUEFRENCY)
        self.minimum_phase = nn.Buffer(torch.fft.rfft(cepstrum, dim=0).imag.contiguous(), persistent=False)
        # Random phases are a fixed random projection of the mel. So the same mel always gives the same waveform.
        random = torch.randn(audio.n_fft // 2 + 1, audio.bands, generator=torch.Generator().manual_seed(0))
        self.projection = nn.Buffer(5 * random, persistent=False)
        reach = max(self.oscillator.context + audio.overlap, self.filters.context)
        self.context = self.pitch.context + reach + audio.overlap + self.post_filter.context
        self.spectrum = SpectrumNetwork(audio, config.spectrum_channels) if config.spectrum_channels else None
        self.context += self.spectrum.context if self.spectrum else 0

    def forward(self, mel: Tensor) -> Tensor:
        return self._synthesise(mel, self._log_pitch(mel))

    def forward_with_losses(self, mel: Tensor, real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The pitch network learns only from a pitch tracker, on the frames that the tracker finds voiced."""
        log_pitch, (pitch, voiced) = self._log_pitch(mel), track_pitch(real, self.stft, *self.pitch_range)
        error = (log_pitch[:, 0] - pitch.log()).abs() * voiced
        return self._synthesise(mel, log_pitch), {"pitch": PITCH_LOSS * error.mean()}

    def _log_pitch(self, mel: Tensor) -> Tensor:
        envelope = avg_pool1d(mel.transpose(1, 2), 7, 1, 3, count_include_pad=False).transpose(1, 2)
        output: Tensor = self.pitch(mel - 0.8 * envelope + 1)  # this leaves mostly the harmonics
        return output / 2 + math.log(math.prod(self.pitch_range)) / 2

    def _sources(self, mel: Tensor, log_pitch: Tensor) -> list[Tensor]:
        """The spectra (2, B, bins, F) of the pulses, of white noise, and of noise that comes in bursts with them."""
        audio, random = self.audio, self.projection @ mel
        frequency = interpolate(log_pitch.exp() / audio.sample_rate, scale_factor=audio.hop, mode="linear")[:, 0]
        phase = self.oscillator(frequency, random[:, :1])
        # Each pulse is a windowed sinc. The train has about unit power and no offset.
        time = math.pi * (phase / frequency).abs().clamp(min=1e-4)
        pulses = time.sin() / time * (math.pi * phase).cos().square() / frequency.sqrt() - frequency.sqrt()
        bursts = 2 * (math.pi * (phase - 0.05)).cos() ** 8
        noise = self.noise_inverse(torch.full_like(random, math.sqrt(3 * audio.n_fft)), random)
        return [self.source_stft.cartesian(source) for source in (pulses, noise, noise * bursts)]

    def _synthesise(self, mel: Tensor, log_pitch: Tensor) -> Tensor:
        lowest, highest = self.pitch_range
        log_pitch = log_pitch.detach().clamp(math.log(0.8 * lowest), math.log(1.5 * highest))
        features = torch.cat([(mel + 5) / 2, 4 * (log_pitch - 5)], 1)
        filters, conditioning = self.filters(features).split(self.outputs, 1)
        with torch.autocast(mel.device.type, enabled=False):
            pulses, noise, bursts = self._sources(mel.detach(), log_pitch)
            log_gain, periodic, bursty, phase = (self.from_filters @ each for each in filters.chunk(4, 1))
            pulses = rotate(pulses, phase + self.minimum_phase @ mel)
            mixed = noise.lerp(bursts, bursty.sigmoid()).lerp(pulses, periodic.sigmoid())
            # As with FreeV's amplitude prior, the network corrects a first guess: the gain that would give this mel.
            bands = self.bank @ (mixed[0].square() + mixed[1].square() + 1e-9).sqrt()
            log_gain = log_gain + self.from_mel @ (mel - (bands + 1e-4).log())
            wave = self.inverse_stft.from_cartesian(mixed * log_gain.clamp(max=MAX_LOG_GAIN).exp())
        filtered: Tensor = self.post_filter(wave, conditioning)
        return self.spectrum(filtered, mel) if self.spectrum else filtered
