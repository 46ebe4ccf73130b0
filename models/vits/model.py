"""VITS (Kim, Kong and Son, 2021; arXiv 2106.06103): a conditional VAE whose decoder is a GAN's generator.

    In the paper                         Here             In the authors' code
    posterior encoder, q(z | x_lin)      posterior        enc_q
    text encoder and its projection      text_encoder     enc_p
    normalising flow, f(z)               flow             flow
    stochastic duration predictor        durations        dp
    decoder, G(z)                        decoder          dec

Training (figure 1a, run by voices/vits_task.py) draws the latent z from the posterior and decodes a segment of it.
`prior_losses` then fits the prior and the durations to z. Synthesis (figure 1b) predicts the durations, draws from the
prior, inverts the flow and decodes. `VoiceModel` builds the duration predictor, the decoder and the embeddings.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tenuto.dsp import AudioSpec
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.models.vits.alignment import log_densities, search
from tenuto.models.vits.latents import Flow, PosteriorEncoder
from tenuto.models.vits.layers import WaveNet
from tenuto.models.vits.text_encoder import PriorEncoder
from tenuto.models.voice import Embeddings, VoiceConfig, VoiceModel


class PriorLosses(NamedTuple):
    """L_kl and L_dur of the paper, summed over the batch. The caller divides them by its frames and tokens."""

    kl: Tensor
    duration: Tensor
    frames: Tensor  # (B, 1, L): each token's duration under the alignment


class VITS(VoiceModel):
    def __init__(self, config: VoiceConfig, audio: AudioSpec, symbols: int, speakers: int, languages: int) -> None:
        super().__init__(config, audio, speakers, languages)
        channels, latent, speaker_channels = config.channels, config.latent_channels, self.speaker_channels
        self.text_encoder = PriorEncoder(symbols, channels, self.text_layers(config), self.width, latent)
        stack = WaveNet(channels, config.posterior_layers, speaker_channels)
        self.posterior = PosteriorEncoder(audio.n_fft // 2 + 1, channels, latent, stack, config.log_spectrogram)
        stacks = [WaveNet(channels, config.coupling_layers, speaker_channels) for _ in range(config.couplings)]
        self.flow = Flow(latent, channels, stacks)
        if speaker_channels:  # as in the paper, HiFi-GAN gets the speaker after its first layer
            outputs = config.decoder.channels if isinstance(config.decoder, HiFiGANConfig) else latent
            self.decoder_speaker = nn.Conv1d(speaker_channels, outputs, 1)
        self.noise_channels, self.frame_context, self.encoder_context = latent, self.flow.context, stack.context

    def read_text(self, ids: Tensor, mask: Tensor, language: Tensor | None) -> tuple[Tensor, Tensor]:
        """A token's vector is the mean and the log standard deviation of its Gaussian prior."""
        state = self.text_encoder(ids, mask, language)
        return state, self.text_encoder.project(state, mask)

    def to_frames(self, vectors: Tensor, noise: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        """Draw f(z) from the prior, and invert the flow to get the latent z."""
        mean, log_scale = vectors.chunk(2, 1)
        return self.flow.inverse((mean + noise * log_scale.exp()) * mask, mask, speaker)

    def encode(self, spectrogram: Tensor, mask: Tensor, speaker: Tensor | None) -> Tensor:
        mean: Tensor = self.posterior(spectrogram, mask, speaker)[0]
        return mean

    def prior_losses(
        self, ids: Tensor, token_mask: Tensor, latent: Tensor, log_scale: Tensor, mask: Tensor, embeddings: Embeddings
    ) -> PriorLosses:
        """Run the text encoder, the flow and monotonic alignment search, and return the KL and duration losses.

        `latent` (B, C, F) is a draw from the posterior, and `log_scale` is the posterior's log standard deviation.
        """
        state, prior = self.read_text(ids, token_mask, embeddings.language)
        flowed = self.flow(latent, mask, embeddings.speaker)  # f(z)
        with torch.autocast(ids.device.type, enabled=False):
            # Section 2.2.1: the most likely monotonic alignment, as the index of each frame's token (B, 1, F).
            lengths = (each.sum((1, 2)).long() for each in (mask, token_mask))
            path = search(log_densities(flowed, *prior.chunk(2, 1)), *lengths)[:, None]

            # Section 2.1.3: log q(z | x_lin) - log p(z | text, alignment). Each frame has the prior of its token.
            mean, prior_log_scale = (each.gather(2, path.expand_as(flowed)) for each in prior.chunk(2, 1))
            kl = prior_log_scale - log_scale - 0.5 + ((flowed - mean) * (-prior_log_scale).exp()).square() / 2

            # Section 2.2.2: the duration predictor learns the number of frames that each token was given.
            frames = torch.zeros_like(token_mask).scatter_add_(2, path, mask)
            duration = self.durations.loss(self.durations.read(state, token_mask, *embeddings), token_mask, frames)
        return PriorLosses((kl * mask).sum(), duration, frames)
