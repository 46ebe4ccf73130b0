"""VITS's task with two more losses, each for a stage of its own: `posterior` and `rate`."""

from collections.abc import Callable, Collection
from typing import NamedTuple, cast

import torch
from torch import Tensor

from tenuto.config.schema import Config
from tenuto.data.batches.utterances import TTSBatch
from tenuto.gan.tasks import Output
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS, PriorLosses
from tenuto.models.voice import Embeddings
from tenuto.staging.perturb import perturb_timbre
from tenuto.voices.vits_task import VITSTask

EDGE_TOKENS = 4  # the rate loss leaves these out at each end of a sentence, since they hold its silence


class OwnSpeechBatch(NamedTuple):
    """A TTSBatch of the base's own speech, with the latents from which it was decoded."""

    audio: Tensor
    ids: Tensor
    frames: Tensor
    tokens: Tensor
    speakers: Tensor
    languages: Tensor
    starts: Tensor
    latents: Tensor  # (B, C, F)


class StagedTask(VITSTask):
    def __init__(self, generator: VITS, config: Config) -> None:
        super().__init__(generator, config.audio, config.loss, config.data.segment)
        self.delivery = config.delivery

    def select(self, losses: Collection[str]) -> None:
        super().select(losses)
        self.generator.train("rate" not in losses)  # the rate is that of synthesis, which has no dropout

    def forward(self, batch: TTSBatch[Tensor], denominators: Tensor, with_losses: bool) -> Output:
        """The posterior loss is the Gaussian negative log-likelihood of the latents that the base's speech came from.

        The timbre is perturbed so that the encoder learns to ignore it. Otherwise it would encode a new speaker's
        timbre as errors in the phonemes.
        """
        if "posterior" not in self.selected:
            return super().forward(batch, denominators, with_losses)
        total_clips, total_frames, _ = denominators
        speaker = self.generator.embed(batch.speakers, batch.languages).speaker
        spectrogram = perturb_timbre(self.mel.stft.magnitude(batch.audio), self.mel.audio)
        mask = length_mask(batch.frames, spectrogram.shape[-1])
        mean, log_scale = self.generator.posterior(spectrogram, mask, speaker)
        error = ((cast(OwnSpeechBatch, batch).latents - mean) * (-log_scale).exp()).square() / 2 + log_scale
        losses = {"posterior": (error * mask).mean(1).sum() / total_frames}
        return Output(batch.audio[:, :0], batch.audio[:, :0], len(batch.ids) / total_clips, losses)

    def text_losses(
        self,
        batch: TTSBatch[Tensor],
        embeddings: Embeddings,
        fit_prior: Callable[[Tensor], PriorLosses],
        token_mask: Tensor,
        denominators: Tensor,
    ) -> dict[str, Tensor]:
        """The rate loss is the squared log ratio between the length of a clip's speech and its length in synthesis.

        VITS's duration loss would also learn the alignment's errors on each token. Over a sentence, those cancel.
        """
        if "rate" not in self.selected:
            return super().text_losses(batch, embeddings, fit_prior, token_mask, denominators)
        with torch.no_grad():
            aligned = fit_prior(token_mask).frames
        clips, tokens = batch.ids.shape
        noise = self.delivery.duration_noise * torch.randn(clips, 2, tokens, device=token_mask.device)
        predicted = self.generator.predict(batch.ids, token_mask, embeddings, noise)[1] / self.delivery.speed
        predicted = predicted + (predicted.ceil() - predicted).detach()  # synthesis rounds up
        inner = length_mask(batch.tokens - EDGE_TOKENS, tokens)[..., EDGE_TOKENS:]
        spoken, recorded = (
            ((frames[..., EDGE_TOKENS:] * inner).sum((1, 2)) + 1).log() for frames in (predicted, aligned)
        )
        return {"rate": (spoken - recorded).square().sum() / denominators[0]}
