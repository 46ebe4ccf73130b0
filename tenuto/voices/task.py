"""What the voices' tasks share: whole clips and their text are encoded, but only a segment of each is decoded."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from tenuto.data.batches.shape import Shape
from tenuto.data.batches.utterances import TTSBatch
from tenuto.dsp import AudioSpec, LogMel
from tenuto.gan.plan import Plan
from tenuto.gan.tasks import ForwardPass, Output, Task
from tenuto.losses import LossConfig, mel_loss
from tenuto.models.vits.latents import PosteriorEncoder
from tenuto.models.vits.layers import length_mask
from tenuto.models.voice import Embeddings, VoiceModel

WAVEFORM_LOSSES = {"mel", "adversarial", "discriminator"}  # a stage without any of these decodes nothing
TextLosses = Callable[[Tensor, Tensor], dict[str, Tensor]]  # from the mask of the tokens and the denominators


class VoiceTask(Task):
    """A batch is a list of groups, usually one. Each holds clips of similar length, padded alike, and is at least one
    micro-batch. That way, one long clip does not make the whole batch long.
    """

    generator: VoiceModel

    def __init__(self, generator: VoiceModel, audio: AudioSpec, loss: LossConfig, segment: int) -> None:
        super().__init__()
        self.generator, self.loss_weights = generator, loss
        self.hop, self.segment = audio.hop, segment
        self.mel, self.mel_loss = LogMel(audio.for_mel_loss(loss.mel_fmax)), mel_loss(audio, loss.mel_fmax)
        self.losses = nn.ModuleDict(loss.waveform_losses(audio))
        self.selected = {"mel", "kl", "duration"}

    def encode(
        self, batch: TTSBatch[Tensor], spectrogram: Tensor, mask: Tensor, embeddings: Embeddings
    ) -> tuple[Tensor, TextLosses]:
        """The decoder's input for the whole clips, and a function that gives the losses which tie it to the text."""
        raise NotImplementedError

    def select(self, losses: Collection[str]) -> None:
        self.selected = set(losses)

    def compile_networks(self) -> None:
        for name, network in self.generator.named_children():
            if name in ("text_encoder", "flow", "decoder") or isinstance(network, PosteriorEncoder):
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
                yield partial(self.forward, type(group)(*fields), denominators)

    def forward(self, batch: TTSBatch[Tensor], denominators: Tensor, with_losses: bool) -> Output:
        model, batch_fraction = self.generator, len(batch.ids) / denominators[0]
        embeddings = model.embed(batch.speakers, batch.languages)
        spectrogram = self.mel.stft.magnitude(batch.audio)
        mask, token_mask = (
            length_mask(batch.frames, spectrogram.shape[-1]),
            length_mask(batch.tokens, batch.ids.shape[1]),
        )
        encoded, text_losses = self.encode(batch, spectrogram, mask, embeddings)
        if not self.selected & WAVEFORM_LOSSES:
            no_audio = batch.audio[:, :0]
            return Output(no_audio, no_audio, batch_fraction, text_losses(token_mask, denominators))

        # Decode one random segment of each clip.
        frames = self.segment // self.hop
        real = _slice_segments(batch.audio[:, None], batch.starts * self.hop, self.segment)[:, 0]
        segments = _slice_segments(encoded, batch.starts, frames)
        fake, decoder_losses = model.decode_with_losses(segments, embeddings.speaker, real if with_losses else None)
        if not with_losses:
            return Output(real, fake, batch_fraction, {})

        # As in VITS's code, the target mel is sliced from the whole clip's spectrogram.
        target = self.mel.compress(_slice_segments(spectrogram, batch.starts, frames))
        scale = batch_fraction * ("mel" in self.selected)  # the step needs a loss, even if its weight is zero
        losses = {"mel": scale * self.loss_weights.mel * self.mel_loss(real, fake, [target])}
        losses |= text_losses(token_mask, denominators)
        waveform_losses = {name: loss.weight * loss(real, fake) for name, loss in self.losses.items()}
        losses |= {name: scale * loss for name, loss in (waveform_losses | decoder_losses).items()}
        return Output(real, fake, batch_fraction, losses)


def _slice_segments(x: Tensor, starts: Tensor, length: int) -> Tensor:
    """(B, C, any) -> (B, C, length), each clip from its own start."""
    index = starts[:, None, None] + torch.arange(length, device=x.device)
    return x.gather(2, index.expand(-1, x.shape[1], -1))
