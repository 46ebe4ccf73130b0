"""The voice of `vits_quick` (`model.latent: mel`), which learns from scratch in minutes.

It has VITS's text encoder, alignment search and adversarial decoder, but no VAE, flow or KL term. As in Period VITS
(Shirahata et al., 2023; arXiv 2210.15964), a frame-level network predicts the pitch, and from that the log-mel. The
decoder is a vocoder, and learns from the recordings' own mels. So both have a fixed target from the first step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, conv1d

from tenuto.dsp import AudioSpec, LogMel, mel_bank
from tenuto.models.vits.alignment import log_densities, search
from tenuto.models.vits.durations import DeterministicDurations
from tenuto.models.vits.layers import zero_conv
from tenuto.models.vits.text_encoder import TextEncoder
from tenuto.models.vocos import KERNEL, ConvNeXtBlock
from tenuto.models.voice import Embeddings, VoiceConfig, VoiceModel

CEPSTRA = 20  # of each frame, by which it is aligned
DIAGONAL = 60.0  # the alignment's cost for a frame's squared distance from the diagonal
PITCH_BLOCKS = 3
LOG_PITCH, LOG_MEL = 5.0, -6.0  # typical values, to which the networks' outputs are added
PITCH_RADIUS = 8  # frames over which the tracked pitch is smoothed and extended
OCTAVE_ERROR = 0.5  # a tracked log pitch that is this far from the predicted one is not given to the mel network
BAND_CONTRAST, BAND_SPAN = 0.7, 1 / 11  # what sharpening adds in the top band, and the fraction of bands it looks over
TIME_CONTRAST, TIME_RADIUS = 0.4, 3  # the same over frames
MEL_NOISE = 0.3  # the standard deviation that is added to the log-mel at a noise scale of 1


class Targets(NamedTuple):
    mel: Tensor  # (B, bands, F)
    pitch: Tensor  # (B, 1, F), in Hz
    voiced: Tensor  # (B, 1, F): the tracker's confidence


class MelLosses(NamedTuple):
    """Each is summed over the batch."""

    alignment: Tensor
    pitch: Tensor
    mel: Tensor
    duration: Tensor


class Aligner(nn.Module):
    """Aligns a recording's log-mel with its text, in training."""

    def __init__(self, audio: AudioSpec, state_channels: int) -> None:
        super().__init__()
        self.means = zero_conv(state_channels, CEPSTRA)
        bands = (torch.arange(audio.bands) + 0.5) / audio.bands
        self.cosines = nn.Buffer((math.pi * bands * torch.arange(CEPSTRA)[:, None]).cos(), persistent=False)

    def forward(self, state: Tensor, token_mask: Tensor, mel: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's token (B, 1, F), and the squared error between the frames' cepstra and their tokens' means.

        The cepstra are normalised within each clip. The means start at zero, so the first alignments are diagonal.
        """
        frames, tokens = mask.sum(2, keepdim=True), token_mask.sum(2, keepdim=True)
        cepstra = self.cosines @ mel * mask
        cepstra = (cepstra - cepstra.sum(2, keepdim=True) / frames) * mask
        cepstra = cepstra / (cepstra.square().sum(2, keepdim=True) / frames + 1e-6).sqrt()
        means = self.means(state)
        off_diagonal = (mask.cumsum(2) / frames).mT - token_mask.cumsum(2) / tokens
        scores = log_densities(cepstra, means, torch.zeros_like(means)) - DIAGONAL * off_diagonal.square()
        path = search(scores, frames.flatten().long(), tokens.flatten().long())[:, None]
        error = (means.gather(2, path.expand_as(cepstra)) - cepstra).square()
        return path, (error * mask).mean(1).sum()


class MaskedConvNeXt(nn.Module):
    """(B, inputs, F) -> (B, outputs, F). The output starts at zero, and does not depend on the padding."""

    def __init__(self, inputs: int, channels: int, blocks: int, outputs: int, speaker_channels: int) -> None:
        super().__init__()
        self.input = nn.Linear(inputs, channels)
        self.speaker = nn.Linear(speaker_channels, channels) if speaker_channels else None
        self.blocks = nn.ModuleList(ConvNeXtBlock(channels, 3 * channels, 1 / blocks) for _ in range(blocks))
        self.norm = nn.LayerNorm(channels)
        self.output = nn.Linear(channels, outputs)
        for weight in self.output.parameters():
            nn.init.zeros_(weight)
        self.context = blocks * (KERNEL // 2)

    def forward(self, x: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        x = self.input(x.mT)
        if self.speaker and speaker is not None:
            x = x + self.speaker(speaker.mT)
        for block in self.blocks:
            x = block(x * mask.mT)
        with torch.autocast(x.device.type, enabled=False):
            output: Tensor = self.output(self.norm(x.float())).mT
        return output


class FramePrior(nn.Module):
    """From the text encoder's state at each frame (B, C, F), predicts the pitch and then the log-mel."""

    def __init__(self, audio: AudioSpec, inputs: int, channels: int, blocks: int, speaker_channels: int) -> None:
        super().__init__()
        self.pitch_network = MaskedConvNeXt(inputs, max(channels // 2, 1), PITCH_BLOCKS, 1, speaker_channels)
        self.mel_network = MaskedConvNeXt(inputs + audio.bands + 1, channels, blocks, 2 * audio.bands, speaker_channels)
        self.context = self.pitch_network.context + self.mel_network.context
        bank = mel_bank(audio)
        self.bank = nn.Buffer(bank / bank.sum(1, keepdim=True).clamp(min=1e-9), persistent=False)
        self.bins = nn.Buffer(torch.linspace(0, audio.sample_rate / 2, bank.shape[1])[:, None], persistent=False)
        self.peak_width = audio.sample_rate / audio.window  # Hz

    def log_pitch(self, states: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        output: Tensor = self.pitch_network(states, mask, speaker)
        return LOG_PITCH + output / 5

    def mel(self, states: Tensor, log_pitch: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        """The network gives the spectral envelope, and how deep the pitch's harmonics are in each band."""
        harmonics = self._harmonics(log_pitch.exp())
        features = torch.cat([states, harmonics, 5 * (log_pitch - LOG_PITCH)], 1)
        envelope, depth = self.mel_network(features, mask, speaker).chunk(2, 1)
        mel: Tensor = LOG_MEL + 2 * envelope + depth * harmonics
        return mel

    def _harmonics(self, pitch: Tensor) -> Tensor:
        """The log-mel of a pulse train, less that of white noise. It is zero where a band spans several harmonics."""
        with torch.autocast(pitch.device.type, enabled=False):
            distance = (self.bins - (self.bins / pitch).round() * pitch) / self.peak_width
            comb = (-distance.square().clamp(max=50) / 2).exp() * pitch / (math.sqrt(2 * math.pi) * self.peak_width)
            return (self.bank @ comb + 0.05).log()


class MelVoice(VoiceModel):
    def __init__(self, config: VoiceConfig, audio: AudioSpec, symbols: int, speakers: int, languages: int) -> None:
        super().__init__(config, audio, speakers, languages)
        self.mel, self.bands = LogMel(audio), audio.bands
        self.text_encoder = TextEncoder(symbols, config.channels, self.text_layers(config))
        self.posterior = Aligner(audio, self.width)  # checkpoints and recipes know it by this name
        self.prior = FramePrior(audio, self.width, config.channels, config.prior_blocks, self.speaker_channels)
        self.frame_context, self.encoder_context = self.prior.context + TIME_RADIUS, 0
        # Only the last `bands` channels are used. Fewer would change the speech that a seed gives in a stored voice.
        self.noise_channels = self.width + audio.bands

    def read_text(self, ids: Tensor, mask: Tensor, language: Tensor | None) -> tuple[Tensor, Tensor]:
        state = self.text_encoder(ids, mask, language).float()
        return state, state

    def to_frames(self, vectors: Tensor, noise: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        mel = self.prior.mel(vectors, self.prior.log_pitch(vectors, mask, speaker), mask, speaker)
        return _sharpened(mel, mask) + MEL_NOISE * noise[:, -self.bands :]

    def encode(self, spectrogram: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        return self.mel.compress(spectrogram)

    def losses(
        self, ids: Tensor, token_mask: Tensor, clips: Targets, mask: Tensor, embeddings: Embeddings
    ) -> MelLosses:
        """Align the clips with their text, and fit the prior to them. It is given their timing and their pitch."""
        state, _ = self.read_text(ids, token_mask, embeddings.language)
        with torch.autocast(ids.device.type, enabled=False):
            path, alignment = self.posterior(state, token_mask, clips.mel, mask)
            frames = torch.zeros_like(token_mask).scatter_add_(2, path, mask)
            loss = _poisson_loss if isinstance(self.durations, DeterministicDurations) else self.durations.loss
            duration = loss(self.durations.read(state, token_mask, *embeddings), token_mask, frames)

        states = state.gather(2, path.expand(-1, state.shape[1], -1))
        log_pitch = self.prior.log_pitch(states, mask, embeddings.speaker)
        pitch_error, voiced = clips.pitch.log() - log_pitch, clips.voiced * mask
        recorded_pitch = (log_pitch + _interpolated(pitch_error, voiced)).detach()
        mel_error = self.prior.mel(states, recorded_pitch, mask, embeddings.speaker) - clips.mel
        pitch_loss = (pitch_error.abs() * voiced).sum()
        mel_loss = (mel_error.abs() * mask).mean(1).sum()
        return MelLosses(alignment, pitch_loss, mel_loss, duration)


def _poisson_loss(log_frames: Tensor, mask: Tensor, frames: Tensor) -> Tensor:
    """A duration loss that is lowest at a token's mean duration.

    VITS's loss is lowest at the geometric mean, which is shorter, so the voice would speak too fast.
    """
    expected = log_frames.exp() + 0.5  # synthesis rounds up, which adds half a frame on average
    return ((expected - frames + torch.xlogy(frames, frames.clamp(min=1) / expected)) * mask).sum()


def _sharpened(mel: Tensor, mask: Tensor) -> Tensor:
    """Restore the variance that a regression averages away, first across the bands and then over time.

    This is a fixed form of the modulation spectrum post-filter (Takamichi et al., IEEE/ACM TASLP, 2016). The low
    bands get less, since sharpening those changes the level and the likeness to the speaker. Flow matching on the
    residual gained less, and so did training the decoder on the predicted mels, as JETS does.
    """
    radius = int(BAND_SPAN * int(mel.shape[1]))
    smooth = avg_pool1d(mel.mT, 2 * radius + 1, 1, radius, count_include_pad=False).mT
    contrast = torch.linspace(0, BAND_CONTRAST, int(mel.shape[1]), device=mel.device)[:, None]
    mel = mel + contrast * (mel - smooth)
    total, weight = (avg_pool1d(each, 2 * TIME_RADIUS + 1, 1, TIME_RADIUS) for each in (mel * mask, mask))
    return mel + TIME_CONTRAST * (mel - total / weight.clamp(min=0.1))


def _interpolated(values: Tensor, weights: Tensor) -> Tensor:
    """A weighted moving average of (B, 1, F), which bridges unvoiced frames and fades to zero far from voiced ones."""
    weights = weights.square() * (values.abs() < OCTAVE_ERROR)
    window = (-torch.arange(-PITCH_RADIUS, PITCH_RADIUS + 1, device=values.device).abs()).exp()[None, None]
    with torch.autocast(values.device.type, enabled=False):
        total, weight = (conv1d(each, window, padding=PITCH_RADIUS) for each in (values * weights, weights))
    return total / (weight + 0.003)
