"""VITS's training (Kim, Kong and Son, 2021; arXiv 2106.06103, figure 1a)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tenuto.data.batches.utterances import TTSBatch
from tenuto.models.vits.model import VITS, PriorLosses
from tenuto.models.voice import Embeddings
from tenuto.voices.task import TextLosses, VoiceTask


class VITSTask(VoiceTask):
    generator: VITS

    def encode(
        self, batch: TTSBatch[Tensor], spectrogram: Tensor, mask: Tensor, embeddings: Embeddings
    ) -> tuple[Tensor, TextLosses]:
        """Draw the latent z from the posterior. The draws for the losses come later, so they do not change this one."""
        mean, log_scale = self.generator.posterior(spectrogram, mask, embeddings.speaker)
        latent = (mean + torch.randn_like(mean) * log_scale.exp()) * mask

        def fit_prior(token_mask: Tensor) -> PriorLosses:
            return self.generator.prior_losses(batch.ids, token_mask, latent, log_scale, mask, embeddings)

        return latent, partial(self.text_losses, batch, embeddings, fit_prior)

    def text_losses(
        self,
        batch: TTSBatch[Tensor],
        embeddings: Embeddings,
        fit_prior: Callable[[Tensor], PriorLosses],
        token_mask: Tensor,
        denominators: Tensor,
    ) -> dict[str, Tensor]:
        weights, (_, frames, tokens) = self.loss_weights, denominators
        if not self.selected & {"kl", "duration"} or not (weights.kl or weights.duration):
            return {}
        prior = fit_prior(token_mask)
        losses = {"kl": weights.kl * prior.kl / frames, "duration": weights.duration * prior.duration / tokens}
        return {name: loss for name, loss in losses.items() if name in self.selected}
