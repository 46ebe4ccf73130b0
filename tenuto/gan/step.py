"""One training step, the same for every model: generate, update the discriminators, update the generator.

The update equals that of HiFi-GAN's and VITS's own training loops. Only the order of the work differs, to save memory:
- The batch may come in several micro-batches, whose gradients accumulate.
- Each sub-discriminator's loss is backpropagated before the next one runs, so only one holds activations at a time.

This file does tensor work only. runner.py calls it, and handles seeds, the learning rate and out-of-memory errors.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from tenuto.gan.optimizer import Metrics
from tenuto.gan.state import GAN
from tenuto.gan.tasks import MicroBatch, Output
from tenuto.losses import feature_matching_loss
from tenuto.models.base import cached_weight_norm
from tenuto.models.discriminators.base import Discriminator


class Phase(NamedTuple):
    """Both are true in normal training. A run may begin without the discriminators, or by warming them up."""

    train_discriminators: bool
    adversarial_losses: bool  # whether the generator learns from the discriminators


def train_step(gan: GAN, micro_batches: list[MicroBatch], phase: Phase, metrics: Metrics) -> None:
    """Update both networks, and add each update's losses and gradient norm to `metrics`."""
    outputs = generate(gan, micro_batches) if phase.train_discriminators or phase.adversarial_losses else []
    if phase.train_discriminators:
        update_discriminators(gan, outputs, metrics)
    update_generator(gan, micro_batches, outputs, phase, metrics)


def generate(gan: GAN, micro_batches: list[MicroBatch]) -> list[Output]:
    """Return the real and the generated waveforms of each micro-batch.

    A single micro-batch keeps its autograd graph for the generator's update. The graphs of several would not fit in
    memory, so those are generated without one here, and a second time in `update_generator`.
    """
    if len(micro_batches) == 1:
        with gan.autocast():
            return [micro_batches[0](with_losses=True)]
    with torch.no_grad(), cached_weight_norm(gan.task), gan.autocast():
        return [micro_batch(with_losses=False) for micro_batch in micro_batches]


def update_discriminators(gan: GAN, outputs: list[Output], metrics: Metrics) -> None:
    """Train each sub-discriminator to tell the real waveforms from the generated ones."""
    assert gan.discriminator_optimizer
    logged: Metrics = {}
    gan.discriminators.requires_grad_(True).update_spectral_norm()
    for name, discriminator in gan.discriminators.items():
        with cached_weight_norm(discriminator):
            for real, fake, batch_fraction, _ in outputs:
                with gan.autocast():
                    real_logits, fake_logits = discriminator(torch.cat([real, fake.detach()])).logits.chunk(2)
                loss = gan.loss.discriminator_loss(real_logits, fake_logits)
                _total(gan, {"discriminator": batch_fraction * discriminator.loss_weight * loss}, logged).backward()
                _log(logged, f"accuracy/{name}", batch_fraction * gan.loss.accuracy(real_logits, fake_logits))
    gan.discriminator_optimizer.update(logged, metrics)
    gan.discriminators.requires_grad_(False).update_spectral_norm()


def update_generator(
    gan: GAN, micro_batches: list[MicroBatch], outputs: list[Output], phase: Phase, metrics: Metrics
) -> None:
    """Train the generator on the task's own losses, such as the mel loss, and on the adversarial ones."""
    logged: Metrics = {}
    waveform_grads = _adversarial_gradients(gan, outputs, logged) if phase.adversarial_losses else []

    def backward(index: int, output: Output) -> None:
        loss = _total(gan, output.losses, logged)
        if waveform_grads:
            # The chain rule: this term's gradient with respect to the waveform is that of the adversarial losses.
            loss = loss + (output.fake * waveform_grads[index]).sum()
        if loss.requires_grad:  # false while the whole generator is frozen for the discriminator warm-up
            loss.backward()

    if len(outputs) == 1:
        backward(0, outputs[0])
    else:
        with cached_weight_norm(gan.task):
            for index, micro_batch in enumerate(micro_batches):
                with gan.autocast():
                    output = micro_batch(with_losses=True)
                backward(index, output)
    gan.generator_optimizer.update(logged, metrics)


def _adversarial_gradients(gan: GAN, outputs: list[Output], logged: Metrics) -> list[Tensor]:
    """The gradient of the adversarial and feature matching losses with respect to each generated waveform.

    Each sub-discriminator's loss is backpropagated only as far as a detached copy of the waveform, where the gradients
    add up. The caller then backpropagates the sum through the generator once.
    """
    fakes = [output.fake.detach().requires_grad_() for output in outputs]
    for discriminator in gan.discriminators.values():
        with cached_weight_norm(discriminator):
            for (real, _, batch_fraction, _), fake in zip(outputs, fakes, strict=True):
                weight = batch_fraction * discriminator.loss_weight
                _total(gan, _adversarial_losses(gan, discriminator, real, fake, weight), logged).backward()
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


def _total(gan: GAN, losses: dict[str, Tensor], logged: Metrics) -> Tensor:
    """Log the losses and return their sum. Under fp16, the sum is multiplied by the loss scale."""
    for name, loss in losses.items():
        _log(logged, f"loss/{name}", loss)
    return gan.scaler.scale(torch.stack(list(losses.values())).sum())


def _log(logged: Metrics, name: str, value: Tensor) -> None:
    """A metric is summed over the sub-discriminators and the micro-batches."""
    logged[name] = logged[name] + value.detach() if name in logged else value.detach()
