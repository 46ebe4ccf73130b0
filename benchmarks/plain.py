"""The baseline: a step in the order of the original trainers, on our networks and losses."""

import torch
from torch import Tensor

from tenuto.losses import feature_matching_loss
from tenuto.step import GANStep


def plain_step(gan: GANStep, batch: Tensor) -> None:
    """The whole batch and every critic's graph are alive at once, and gradients stay until their next zeroing."""
    assert gan.critic_optimizer
    (part,) = gan.task.split(batch, None, None)  # type: ignore[arg-type]
    real, fake, _, losses = part(True)
    miss = gan.loss.miss

    gan.critic_optimizer.adamw.zero_grad()
    verdicts = [(critic(real), critic(fake.detach())) for critic in gan.critics]
    torch.stack(
        [miss(of_real.scores, True) + miss(of_fake.scores, False) for of_real, of_fake in verdicts]
    ).sum().backward()
    gan.critic_optimizer.adamw.step()
    del verdicts

    gan.generator_optimizer.adamw.zero_grad()
    verdicts = [(critic(real), critic(fake)) for critic in gan.critics]
    fooling = [
        miss(of_fake.scores, True) + feature_matching_loss(of_real.features, of_fake.features)
        for of_real, of_fake in verdicts
    ]
    torch.stack([*losses.values(), *fooling]).sum().backward()
    gan.generator_optimizer.adamw.step()
