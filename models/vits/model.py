"""The parts of VITS put together. Training reads them from sound to text, and speaking from text to sound."""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tenuto.dsp import AudioSpec
from tenuto.models.hifigan import HiFiGAN, HiFiGANConfig
from tenuto.models.vits.alignment import log_densities, search
from tenuto.models.vits.durations import DeterministicDurations, StochasticDurations
from tenuto.models.vits.latents import Flow, PosteriorEncoder
from tenuto.models.vits.layers import WaveNet
from tenuto.models.vits.text_encoder import Encoded, EncoderLayer, TextEncoder


@dataclass(frozen=True)
class VITSConfig:
    """The defaults are the published sizes."""

    kind: Literal["vits"] = "vits"
    channels: PositiveInt = 192
    hidden_channels: PositiveInt = 768
    latent_channels: PositiveInt = 192
    text_layers: PositiveInt = 6
    text_kernel: PositiveInt = 3
    heads: PositiveInt = 2
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    posterior_layers: PositiveInt = 16
    log_spectrogram: bool = False
    couplings: PositiveInt = 4
    coupling_layers: PositiveInt = 4
    durations: Literal["stochastic", "deterministic"] = "stochastic"
    duration_channels: PositiveInt | None = None
    duration_epsilon: PositiveFloat = 1e-5
    speaker_channels: PositiveInt = 256
    language_channels: NonNegativeInt = 4
    always_embed: tuple[Literal["speaker", "language"], ...] = ()
    decoder: HiFiGANConfig = field(default_factory=HiFiGANConfig)

    def check(self, audio: AudioSpec) -> None:
        self.decoder.check(audio, "model.decoder")
        if audio.framing != "same":
            raise ValueError("VITS needs audio.framing=same")
        if self.channels % self.heads or self.language_channels % self.heads:
            raise ValueError("model.heads must divide model.channels and model.language_channels")
        if self.latent_channels % 2 or not self.text_kernel % 2:
            raise ValueError("model.latent_channels must be even, and model.text_kernel odd")
        if self.durations == "stochastic" and self.duration_epsilon != VITSConfig.duration_epsilon:
            raise ValueError("model.duration_epsilon is for the deterministic predictor. Leave it out")


class Embeddings(NamedTuple):
    """Embeddings (B, C, 1). A voice with one speaker, or one language, usually has none for it."""

    speaker: Tensor | None
    language: Tensor | None


class PriorLosses(NamedTuple):
    """How well the text explains the latent frames. The losses are sums over the batch."""

    kl: Tensor
    duration: Tensor
    frames: Tensor  # (B, 1, L), per token


class VITS(nn.Module):
    TRAINING_ONLY = ("posterior.", "durations.frames.", "durations.posterior_flow.", "durations.flow.couplings.0.")
    """Speaking never runs these, so an ONNX file lacks them."""

    def __init__(self, config: VITSConfig, audio: AudioSpec, symbols: int, speakers: int, languages: int) -> None:
        super().__init__()
        channels, latent = config.channels, config.latent_channels
        speaker_channels = config.speaker_channels if speakers > 1 or "speaker" in config.always_embed else 0
        language_channels = config.language_channels if languages > 1 or "language" in config.always_embed else 0
        width = channels + language_channels

        layers = [
            EncoderLayer(width, config.hidden_channels, config.heads, config.text_kernel, config.dropout)
            for _ in range(config.text_layers)
        ]
        self.text_encoder = TextEncoder(symbols, channels, layers, width, latent)
        stack = WaveNet(channels, config.posterior_layers, speaker_channels)
        self.posterior = PosteriorEncoder(audio.n_fft // 2 + 1, channels, latent, stack, config.log_spectrogram)
        stacks = [WaveNet(channels, config.coupling_layers, speaker_channels) for _ in range(config.couplings)]
        self.flow = Flow(latent, channels, stacks)
        conditions = speaker_channels, language_channels
        self.durations = (
            StochasticDurations(width, config.duration_channels or channels, *conditions)
            if config.durations == "stochastic"
            else DeterministicDurations(
                width, config.duration_channels or channels * 4 // 3, *conditions, config.duration_epsilon
            )
        )
        self.decoder = HiFiGAN(config.decoder, latent, plain_ends=True)
        self.decoder_speaker = nn.Conv1d(speaker_channels, config.decoder.channels, 1) if speaker_channels else None
        self.speakers = nn.Embedding(speakers, speaker_channels) if speaker_channels else None
        self.languages = nn.Embedding(languages, language_channels) if language_channels else None
        if self.languages:
            nn.init.xavier_uniform_(self.languages.weight)

    def embed(self, speakers: Tensor, languages: Tensor) -> Embeddings:
        pairs = (self.speakers, speakers), (self.languages, languages)
        return Embeddings(*(table(ids)[..., None] if table else None for table, ids in pairs))

    def decode(self, latent: Tensor, speaker: Tensor | None) -> Tensor:
        """(B, latent, F) -> (B, T)."""
        wave: Tensor = self.decoder(latent, self.decoder_speaker(speaker) if self.decoder_speaker else None)
        return wave

    def prior_losses(
        self, ids: Tensor, token_mask: Tensor, latent: Tensor, log_scale: Tensor, mask: Tensor, embeddings: Embeddings
    ) -> PriorLosses:
        """Align tokens (B, L) with frames drawn from a posterior of that `log_scale`."""
        text: Encoded = self.text_encoder(ids, token_mask, embeddings.language)
        flowed = self.flow(latent, mask, embeddings.speaker)
        with torch.autocast(ids.device.type, enabled=False):
            counts = (each.sum((1, 2)).long() for each in (mask, token_mask))
            path = search(log_densities(flowed, text.mean, text.log_scale), *counts)[:, None]
            mean, prior_log_scale = (prior.gather(2, path.expand_as(flowed)) for prior in (text.mean, text.log_scale))
            kl = prior_log_scale - log_scale - 0.5 + ((flowed - mean) * (-prior_log_scale).exp()).square() / 2
            frames = torch.zeros_like(token_mask).scatter_add_(2, path, mask)
            duration = self.durations.loss(self.durations.read(text.state, token_mask, *embeddings), token_mask, frames)
        return PriorLosses((kl * mask).sum(), duration, frames)

    def predict(self, ids: Tensor, mask: Tensor, embeddings: Embeddings, noise: Tensor) -> tuple[Encoded, Tensor]:
        """Each token's prior, and its frames (B, 1, L) before rounding. `noise` is (B, 2, L)."""
        text: Encoded = self.text_encoder(ids, mask, embeddings.language)
        return text, self.durations.log_frames(
            self.durations.read(text.state, mask, *embeddings), mask, noise
        ).exp() * mask
