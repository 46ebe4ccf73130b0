"""How a batch becomes waveforms and losses, for a vocoder and for a text-to-speech model (a "voice").

A task gives the step one function per micro-batch, so the step needs to know nothing about the model.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from tenuto.data.buckets import Shape
from tenuto.data.utterances import TTSBatch
from tenuto.dsp import AudioSpec, LogMel
from tenuto.gan.plan import Plan
from tenuto.losses import LossConfig, WaveformLoss, mel_loss
from tenuto.models.base import Generator
from tenuto.models.vits.layers import length_mask
from tenuto.models.vits.model import VITS


class Output(NamedTuple):
    """The result of the generator's forward pass on one micro-batch."""

    real: Tensor  # (B, T)
    fake: Tensor  # (B, T)
    batch_fraction: Tensor  # B divided by the size of the whole batch
    losses: dict[str, Tensor]  # weighted, and scaled so that their sum over the micro-batches is the batch's loss


class ForwardPass(Protocol):
    """A task's `forward`, bound to one micro-batch.

    runner.py sets the same seed before each call of it, so that every call generates the same waveforms.
    """

    def __call__(self, with_losses: bool) -> Output: ...


class VocoderTask(nn.Module):
    """Reconstruct each crop from its log-mel spectrogram.

    A batch is the crops (B, T). When fine-tuning on an acoustic model's mels, it is [crops, mels].
    """

    def __init__(self, generator: Generator, audio: AudioSpec, loss: LossConfig) -> None:
        super().__init__()
        self.generator = generator
        self.mel = LogMel(audio)
        losses = loss.waveform_losses(audio)
        if loss.mel or not losses:  # the step needs at least one loss, even if its weight is zero
            losses = {"mel": WaveformLoss(mel_loss(audio, loss.mel_fmax), loss.mel)} | losses
        self.losses = nn.ModuleDict(losses)

    def compile_networks(self) -> None:
        self.generator.compile()
        # Module.compile covers only `forward`, which an overriding forward_with_losses may never call.
        vars(self.generator)["forward_with_losses"] = torch.compile(self.generator.forward_with_losses)

    def batch_size(self, batch: Tensor | list[Tensor]) -> int:
        return len(batch if isinstance(batch, Tensor) else batch[0])

    def denominators(self, batch: Tensor | list[Tensor]) -> Tensor:
        """What the losses are averaged over: the number of clips. The caller sums it over the ranks."""
        return batch[0].new_full((), self.batch_size(batch))

    def split(self, batch: Tensor | list[Tensor], plan: Plan, total_clips: Tensor) -> Iterator[ForwardPass]:
        fields = [batch] if isinstance(batch, Tensor) else batch
        for real, *mel in zip(*(field.split(plan.rows or len(field)) for field in fields), strict=True):
            yield partial(self.forward, real, mel[0] if mel else None, len(real) / total_clips)

    def forward(self, real: Tensor, mel: Tensor | None, batch_fraction: Tensor, with_losses: bool) -> Output:
        if mel is None:
            mel = self.mel(real)
        fake, losses = self.generator.forward_with_losses(mel, real) if with_losses else (self.generator(mel), {})
        fake = fake[:, : real.shape[1]]  # with centred frames, upsampling gives one hop too many
        if with_losses:
            losses |= {name: loss.weight * loss(real, fake) for name, loss in self.losses.items()}
        return Output(real, fake, batch_fraction, {name: batch_fraction * loss for name, loss in losses.items()})


class VoiceTask(nn.Module):
    """VITS (Kim, Kong and Son, 2021; arXiv 2106.06103): encode whole clips and their text, but decode only a segment.

    A batch is a list of groups, usually one. Each holds clips of similar length, padded alike, and is at least one
    micro-batch. That way, one long clip does not make the whole batch long.
    """

    def __init__(self, generator: VITS, audio: AudioSpec, loss: LossConfig, segment: int) -> None:
        super().__init__()
        self.generator, self.loss_weights, self.hop, self.segment = generator, loss, audio.hop, segment
        self.mel = LogMel(audio.for_mel_loss(loss.mel_fmax))
        self.losses = nn.ModuleDict(loss.waveform_losses(audio))

    def compile_networks(self) -> None:
        model = self.generator
        for network in (model.text_encoder, model.posterior, model.flow, model.decoder):
            network.compile()

    def batch_size(self, batch: list[TTSBatch[Tensor]]) -> int:
        return sum(len(group.ids) for group in batch)

    def denominators(self, batch: list[TTSBatch[Tensor]]) -> Tensor:
        """What the losses are averaged over: the numbers of clips, frames and tokens, without the padding."""
        counts = [torch.stack([torch.ones_like(group.frames), group.frames, group.tokens]) for group in batch]
        return torch.cat(counts, 1).sum(1)

    def split(self, batch: list[TTSBatch[Tensor]], plan: Plan, denominators: Tensor) -> Iterator[ForwardPass]:
        for group in batch:
            shape = Shape(len(group.ids), group.audio.shape[1] // self.hop, group.ids.shape[1])
            size = plan.micro_batch_shape(shape).rows
            for fields in zip(*(field.split(size) for field in group), strict=True):
                yield partial(self.forward, TTSBatch(*fields), denominators)

    def forward(self, batch: TTSBatch[Tensor], denominators: Tensor, with_losses: bool) -> Output:
        model, weights = self.generator, self.loss_weights
        total_clips, total_frames, total_tokens = denominators
        batch_fraction = len(batch.ids) / total_clips

        # Sample latent frames from the posterior. The draws for the losses come later, so they do not change this one.
        embeddings = model.embed(batch.speakers, batch.languages)
        spectrogram = self.mel.stft.magnitude(batch.audio)
        mask = length_mask(batch.frames, spectrogram.shape[-1])
        mean, log_scale = model.posterior(spectrogram, mask, embeddings.speaker)
        latent = (mean + torch.randn_like(mean) * log_scale.exp()) * mask

        # Decode one random segment of each clip.
        frames = self.segment // self.hop
        fake = model.decode(_slice_segments(latent, batch.starts, frames), embeddings.speaker)
        real = _slice_segments(batch.audio[:, None], batch.starts * self.hop, self.segment)[:, 0]
        if not with_losses:
            return Output(real, fake, batch_fraction, {})

        # As in VITS's code, the target mel is sliced from the whole clip's spectrogram.
        target = self.mel.compress(_slice_segments(spectrogram, batch.starts, frames))
        losses = {"mel": batch_fraction * weights.mel * l1_loss(self.mel(fake), target)}
        if weights.kl or weights.duration:
            token_mask = length_mask(batch.tokens, batch.ids.shape[1])
            prior = model.prior_losses(batch.ids, token_mask, latent, log_scale, mask, embeddings)
            losses["kl"] = weights.kl * prior.kl / total_frames
            losses["duration"] = weights.duration * prior.duration / total_tokens
        losses |= {name: batch_fraction * loss.weight * loss(real, fake) for name, loss in self.losses.items()}
        return Output(real, fake, batch_fraction, losses)


def _slice_segments(x: Tensor, starts: Tensor, length: int) -> Tensor:
    """(B, C, any) -> (B, C, length), each clip from its own start."""
    index = starts[:, None, None] + torch.arange(length, device=x.device)
    return x.gather(2, index.expand(-1, x.shape[1], -1))


Task = VocoderTask | VoiceTask
