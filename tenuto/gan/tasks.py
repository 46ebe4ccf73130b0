"""A task turns a batch into what the GAN step needs, so that the step knows no model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from tenuto.data.buckets import Shape
from tenuto.data.utterances import TTSBatch
from tenuto.dsp import AudioSpec, LogMel
from tenuto.gan.plan import Plan
from tenuto.losses import LossConfig, mel_loss, multiscale_mel_loss
from tenuto.models.base import Generator
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS


class Generated(NamedTuple):
    real: Tensor  # (B, T)
    fake: Tensor  # (B, T)
    batch_fraction: Tensor  # these rows' share of the batch
    losses: dict[str, Tensor]  # weighted, and these rows' share of the whole batch's loss


MicroBatch = Callable[[bool], Generated]
"""Generates one micro-batch. Called with False it leaves out the losses, but makes the same sound."""


class VocoderTask(nn.Module):
    """Rebuild each crop from its own mel, or from an acoustic model's."""

    def __init__(self, generator: Generator, audio: AudioSpec, loss: LossConfig) -> None:
        super().__init__()
        self.generator, self.networks = generator, [generator]
        self.mel = LogMel(audio)
        self.weights = {"mel": loss.mel, "multiscale_mel": loss.multiscale_mel}
        self.distances = nn.ModuleDict()
        if loss.mel or not loss.multiscale_mel:
            self.distances["mel"] = mel_loss(audio, loss.mel_fmax)
        if loss.multiscale_mel:
            self.distances["multiscale_mel"] = multiscale_mel_loss(audio.sample_rate)

    def rows(self, batch: Tensor | list[Tensor]) -> int:
        """The batch is crops (B, T), or those and the mels that were given for them."""
        return len(batch if isinstance(batch, Tensor) else batch[0])

    def count(self, batch: Tensor | list[Tensor]) -> Tensor:
        return batch[0].new_full((), self.rows(batch))

    def split(self, batch: Tensor | list[Tensor], plan: Plan, total: Tensor) -> Iterator[MicroBatch]:
        fields = [batch] if isinstance(batch, Tensor) else batch
        for real, *mel in zip(*(field.split(plan.rows or len(field)) for field in fields), strict=True):
            yield partial(self, real, mel[0] if mel else None, len(real) / total)

    def forward(self, real: Tensor, given: Tensor | None, batch_fraction: Tensor, scored: bool) -> Generated:
        mel = self.mel(real) if given is None else given
        fake, losses = self.generator.forward_with_losses(mel, real) if scored else (self.generator(mel), {})
        fake = fake[:, : real.shape[1]]  # upsampling centred frames gives a hop too many
        for name, distance in self.distances.items() if scored else ():
            losses[name] = self.weights[name] * distance(real, fake)
        return Generated(real, fake, batch_fraction, {name: batch_fraction * loss for name, loss in losses.items()})


class VoiceTask(nn.Module):
    """Encode each whole clip and fit its text to it, but decode only a segment."""

    def __init__(self, generator: VITS, audio: AudioSpec, loss: LossConfig, segment: int) -> None:
        super().__init__()
        self.generator, self.weights, self.hop, self.segment = generator, loss, audio.hop, segment
        self.mel = LogMel(audio.for_errors(loss.mel_fmax))
        self.multiscale = multiscale_mel_loss(audio.sample_rate) if loss.multiscale_mel else None
        self.networks = [generator.text_encoder, generator.posterior, generator.flow, generator.decoder]

    def rows(self, batch: list[TTSBatch[Tensor]]) -> int:
        return sum(len(group.ids) for group in batch)

    def count(self, batch: list[TTSBatch[Tensor]]) -> Tensor:
        """Its clips, frames and tokens."""
        return torch.cat([torch.stack([each.frames > 0, each.frames, each.tokens]) for each in batch], 1).sum(1)

    def split(self, batch: list[TTSBatch[Tensor]], plan: Plan, totals: Tensor) -> Iterator[MicroBatch]:
        for group in batch:
            shape = Shape(len(group.ids), group.audio.shape[1] // self.hop, group.ids.shape[1])
            rows = plan.part(shape).rows
            for fields in zip(*(field.split(rows) for field in group), strict=True):
                yield partial(self, TTSBatch(*fields), totals)

    def forward(self, speech: TTSBatch[Tensor], totals: Tensor, scored: bool) -> Generated:
        model, weights, (all_rows, all_frames, all_tokens) = self.generator, self.weights, totals
        batch_fraction = len(speech.ids) / all_rows
        embeddings = model.embed(speech.speakers, speech.languages)
        spectrogram = self.mel.stft.magnitude(speech.audio)
        mask = length_mask(speech.frames, spectrogram.shape[-1])
        mean, log_scale = model.posterior(spectrogram, mask, embeddings.speaker)
        latent = (mean + torch.randn_like(mean) * log_scale.exp()) * mask  # the first draw, whether scored or not

        frames = self.segment // self.hop
        fake = model.decode(_cut(latent, speech.starts, frames), embeddings.speaker)
        real = _cut(speech.audio[:, None], speech.starts * self.hop, self.segment)[:, 0]
        if not scored:
            return Generated(real, fake, batch_fraction, {})

        target = self.mel.compress(_cut(spectrogram, speech.starts, frames))  # of the whole clip, as upstream has it
        losses = {"mel": batch_fraction * weights.mel * l1_loss(self.mel(fake), target)}
        if weights.kl or weights.duration:
            token_mask = length_mask(speech.tokens, speech.ids.shape[1])
            fit = model.prior_losses(speech.ids, token_mask, latent, log_scale, mask, embeddings)
            losses |= {"kl": weights.kl * fit.kl / all_frames, "duration": weights.duration * fit.duration / all_tokens}
        if self.multiscale:
            losses["multiscale_mel"] = batch_fraction * weights.multiscale_mel * self.multiscale(real, fake)
        return Generated(real, fake, batch_fraction, losses)


def _cut(x: Tensor, starts: Tensor, length: int) -> Tensor:
    """(B, C, any) -> (B, C, length), each row from its own start."""
    index = starts[:, None, None] + torch.arange(length, device=x.device)
    return x.gather(2, index.expand(-1, x.shape[1], -1))


Task = VocoderTask | VoiceTask
