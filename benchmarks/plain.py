"""The baseline: a step in the order of the original trainers, on our networks and losses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tenuto.gan.plan import Plan
from tenuto.gan.runner import StepRunner
from tenuto.losses import feature_matching_loss
from tenuto.models.bigvgan import Snake
from tenuto.models.discriminators.waveform import PeriodDiscriminator
from tenuto.runtime.cpu_conv import Conv1d, ConvTranspose1d, RowConv2d


@contextmanager
def plain_layers() -> Iterator[None]:
    """The same weights and results through PyTorch's own layers, as upstream has them."""
    rows = PeriodDiscriminator.preprocess
    with (
        patch.object(Conv1d, "forward", nn.Conv1d.forward),
        patch.object(ConvTranspose1d, "forward", nn.ConvTranspose1d.forward),
        patch.object(RowConv2d, "forward", nn.Conv2d.forward),
        patch.object(
            PeriodDiscriminator, "preprocess", lambda discriminator, wave: rows(discriminator, wave).mT.contiguous()
        ),
        patch.object(Snake, "forward", Snake._activate),
    ):
        yield


def discriminators_loss(gan: StepRunner, real: Tensor, fake: Tensor) -> Tensor:
    pairs = [(discriminator(real), discriminator(fake.detach())) for discriminator in [*gan.discriminators.values()]]
    return torch.stack(
        [gan.loss.miss(one.logits, True) + gan.loss.miss(other.logits, False) for one, other in pairs]
    ).sum()


def fooling_loss(gan: StepRunner, real: Tensor, fake: Tensor) -> Tensor:
    pairs = [(discriminator(real), discriminator(fake)) for discriminator in [*gan.discriminators.values()]]
    matching = torch.stack([feature_matching_loss(one.features, other.features) for one, other in pairs]).sum()
    return gan.loss.feature_matching * matching + sum(gan.loss.miss(other.logits, True) for _, other in pairs)


def plain_step(gan: StepRunner, batch: Any) -> None:
    """The whole batch and every critic's graph are alive at once, and gradients stay until their next zeroing."""
    assert gan.discriminator_optimizer
    (part,) = gan.task.split(batch, Plan(), gan.task.count(batch))
    real, fake, _, losses = part(True)
    for optimizer in (gan.discriminator_optimizer, gan.generator_optimizer):
        optimizer.adamw.zero_grad()
        if optimizer is gan.discriminator_optimizer:
            discriminators_loss(gan, real, fake).backward()
        else:
            (fooling_loss(gan, real, fake) + sum(losses.values())).backward()
        gan.ranks.all_reduce(weight.grad for weight in optimizer.parameters if weight.grad is not None)
        optimizer.adamw.step()
