"""How a batch becomes waveforms and losses for a vocoder. tenuto/voices has the same for text-to-speech models.

A task gives the step one function per micro-batch, so the step needs to know nothing about the model.
"""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from tenuto.dsp import AudioSpec, LogMel
from tenuto.gan.plan import Plan
from tenuto.losses import LossConfig, WaveformLoss, mel_loss
from tenuto.models.base import Generator


class Output(NamedTuple):
    """The result of the generator's forward pass on one micro-batch."""

    real: Tensor  # (B, T)
    fake: Tensor  # (B, T)
    batch_fraction: Tensor  # B divided by the size of the whole batch
    losses: dict[str, Tensor]  # weighted, and scaled so that their sum over the micro-batches is the batch's loss


class ForwardPass(Protocol):
    """A task's `forward`, bound to one micro-batch.

    The step sets the same seed before each call of it, so that every call generates the same waveforms.
    """

    def __call__(self, with_losses: bool) -> Output: ...


class Task(nn.Module):
    generator: nn.Module

    def split(self, batch: Any, plan: Plan, denominators: Tensor) -> Iterator[ForwardPass]:
        """Divide the batch into micro-batches, as the memory plan says."""
        raise NotImplementedError

    def denominators(self, batch: Any) -> Tensor:
        """What the losses are averaged over, such as the number of clips. The caller sums it over the ranks."""
        raise NotImplementedError

    def batch_size(self, batch: Any) -> int:
        raise NotImplementedError

    def select(self, losses: Collection[str]) -> None:
        """From now on, compute only the losses of these names."""
        raise NotImplementedError

    def compile_networks(self) -> None:
        raise NotImplementedError


class VocoderTask(Task):
    """Reconstruct each crop from its log-mel spectrogram.

    A batch is the crops (B, T). When fine-tuning on an acoustic model's mels, it is [crops, mels].
    """

    def __init__(self, generator: Generator, audio: AudioSpec, loss: LossConfig) -> None:
        super().__init__()
        self.generator: Generator = generator
        self._forward_with_losses = generator.forward_with_losses
        self.mel = LogMel(audio)
        losses = loss.waveform_losses(audio)
        if loss.mel or not losses:  # the step needs at least one loss, even if its weight is zero
            losses = {"mel": WaveformLoss(mel_loss(audio, loss.mel_fmax), loss.mel)} | losses
        self.losses, self._reconstructs = nn.ModuleDict(losses), True

    def select(self, losses: Collection[str]) -> None:
        self._reconstructs = "mel" in losses  # it stands for all the losses that are not adversarial

    def compile_networks(self) -> None:
        self.generator.compile()
        # Module.compile covers only `forward`, which an overriding forward_with_losses may never call.
        self._forward_with_losses = torch.compile(self.generator.forward_with_losses)

    def batch_size(self, batch: Tensor | list[Tensor]) -> int:
        return len(batch if isinstance(batch, Tensor) else batch[0])

    def denominators(self, batch: Tensor | list[Tensor]) -> Tensor:
        return batch[0].new_full((), self.batch_size(batch))

    def split(self, batch: Tensor | list[Tensor], plan: Plan, total_clips: Tensor) -> Iterator[ForwardPass]:
        fields = [batch] if isinstance(batch, Tensor) else batch
        for real, *mel in zip(*(field.split(plan.rows or len(field)) for field in fields), strict=True):
            yield partial(self.forward, real, mel[0] if mel else None, len(real) / total_clips)

    def forward(self, real: Tensor, mel: Tensor | None, batch_fraction: Tensor, with_losses: bool) -> Output:
        if mel is None:
            mel = self.mel(real)
        fake, losses = self._forward_with_losses(mel, real) if with_losses else (self.generator(mel), {})
        fake = fake[:, : real.shape[1]]  # with centred frames, upsampling gives one hop too many
        if with_losses:
            losses |= {name: loss.weight * loss(real, fake) for name, loss in self.losses.items()}
        scale = batch_fraction if self._reconstructs else 0.0
        return Output(real, fake, batch_fraction, {name: scale * loss for name, loss in losses.items()})
