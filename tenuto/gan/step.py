"""One training step, the same for every model: generate, update the discriminators, update the generator.

The gradients are those of HiFi-GAN's and VITS's own training loops. The order of the work differs, to save memory:
- The batch may be split into micro-batches, whose gradients accumulate.
- Each sub-discriminator's loss is backpropagated before the next one runs, so only one holds activations at a time.

This file does tensor work only. Its caller, runner.py, splits the batch, sets the seeds and the learning rate, updates
the EMA and the fp16 loss scale, and retries a step that runs out of memory.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from tenuto.gan.optimizer import Metrics
from tenuto.gan.state import GAN
from tenuto.gan.tasks import ForwardPass, Output
from tenuto.losses import feature_matching_loss
from tenuto.models.base import cached_weight_norm
from tenuto.models.discriminators.base import Discriminator


class Phase(NamedTuple):
    """Normally both are true. A run may begin with neither, and a fine-tune may warm up new discriminators first."""

    train_discriminators: bool
    adversarial_losses: bool  # whether the generator learns from the discriminators


def train_step(gan: GAN, forward_passes: list[ForwardPass], phase: Phase, metrics: Metrics) -> None:
    """Train on one batch, given as the generator's forward pass on each of its micro-batches.

    Each update adds its losses and its gradient norm to `metrics`. It is skipped if any of them is not finite.
    """
    outputs = generate(gan, forward_passes) if phase.train_discriminators or phase.adversarial_losses else []
    if phase.train_discriminators:
        update_discriminators(gan, outputs, metrics)
    update_generator(gan, forward_passes, outputs, phase, metrics)


def generate(gan: GAN, forward_passes: list[ForwardPass]) -> list[Output]:
    """Return the real and the generated waveforms of each micro-batch.

    A single micro-batch keeps its autograd graph for the generator's update. The graphs of several would not fit in
    memory, so those are generated without one here, and a second time in `update_generator`.
    """
    if len(forward_passes) == 1:
        with gan.autocast():
            return [forward_passes[0](with_losses=True)]
    with torch.no_grad(), cached_weight_norm(gan.task), gan.autocast():
        return [forward(with_losses=False) for forward in forward_passes]


def update_discriminators(gan: GAN, outputs: list[Output], metrics: Metrics) -> None:
    """Train each sub-discriminator to tell the real waveforms from the generated ones."""
    assert gan.discriminator_optimizer
    sums: Metrics = {}
    gan.discriminators.prepare(trainable=True)
    for name, discriminator in gan.discriminators.items():
        with cached_weight_norm(discriminator):
            for real, fake, batch_fraction, _ in outputs:
                with gan.autocast():
                    real_logits, fake_logits = discriminator(torch.cat([real, fake.detach()])).logits.chunk(2)
                loss = (
                    batch_fraction * discriminator.loss_weight * gan.loss.discriminator_loss(real_logits, fake_logits)
                )
                _log_and_scale(gan, {"discriminator": loss}, sums).backward()
                _accumulate(sums, f"accuracy/{name}", batch_fraction * gan.loss.accuracy(real_logits, fake_logits))
    gan.discriminator_optimizer.update(sums, metrics)
    gan.discriminators.prepare(trainable=False)  # for the generator's update


def update_generator(
    gan: GAN, forward_passes: list[ForwardPass], outputs: list[Output], phase: Phase, metrics: Metrics
) -> None:
    """Train the generator on the task's own losses, such as the mel loss, and on the adversarial ones."""
    sums: Metrics = {}
    waveform_grads = _adversarial_gradients(gan, outputs, sums) if phase.adversarial_losses else []

    def backward(index: int, output: Output) -> None:
        loss = _log_and_scale(gan, output.losses, sums)
        if waveform_grads:
            # The gradient of (fake * g).sum() with respect to fake is g. So this term backpropagates the adversarial
            # losses' gradient g through the generator. Under fp16, g already includes the loss scale.
            loss = loss + (output.fake * waveform_grads[index]).sum()
        if loss.requires_grad:  # false while the whole generator is frozen for the discriminator warm-up
            loss.backward()

    graph_was_kept = len(outputs) == 1
    if graph_was_kept:
        backward(0, outputs[0])
    else:  # the batch is split, or this phase did not call `generate`
        with cached_weight_norm(gan.task):
            for index, forward in enumerate(forward_passes):
                with gan.autocast():
                    output = forward(with_losses=True)
                backward(index, output)
    gan.generator_optimizer.update(sums, metrics)


def _adversarial_gradients(gan: GAN, outputs: list[Output], sums: Metrics) -> list[Tensor]:
    """The gradient of the adversarial and feature matching losses with respect to each generated waveform.

    Each sub-discriminator's loss is backpropagated only as far as a detached copy of the waveform, where the gradients
    add up. The caller then backpropagates the sum through the generator once.
    """
    fakes = [output.fake.detach().requires_grad_() for output in outputs]
    for discriminator in gan.discriminators.values():
        with cached_weight_norm(discriminator):
            for (real, _, batch_fraction, _), fake in zip(outputs, fakes, strict=True):
                weight = batch_fraction * discriminator.loss_weight
                _log_and_scale(gan, _adversarial_losses(gan, discriminator, real, fake, weight), sums).backward()
    return [cast(Tensor, fake.grad) for fake in fakes]


def _adversarial_losses(
    gan: GAN, discriminator: Discriminator, real: Tensor, fake: Tensor, weight: Tensor
) -> dict[str, Tensor]:
    with gan.autocast():
        on_real, on_fake = discriminator(real), discriminator(fake)  # its weights are frozen: only `fake` has a graph
    matching = feature_matching_loss(on_real.features, on_fake.features)
    return {
        "adversarial": weight * gan.loss.adversarial * gan.loss.generator_loss(on_fake.logits),
        "feature_matching": weight * gan.loss.feature_matching * matching,
    }


def _log_and_scale(gan: GAN, losses: dict[str, Tensor], sums: Metrics) -> Tensor:
    """Add the losses to `sums` for the log. Return their total, which under fp16 is multiplied by the loss scale."""
    for name, loss in losses.items():
        _accumulate(sums, f"loss/{name}", loss)
    return gan.scaler.scale(torch.stack(list(losses.values())).sum())


def _accumulate(sums: Metrics, name: str, value: Tensor) -> None:
    """Each metric is a sum over the sub-discriminators and the micro-batches."""
    sums[name] = sums[name] + value.detach() if name in sums else value.detach()
