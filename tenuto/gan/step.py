"""One training step, the same for every model: generate, update the discriminators, update the generator.

The gradients are those of HiFi-GAN's and VITS's own training loops. The order of the work differs, to save memory:
- The batch may be split into micro-batches, whose gradients accumulate.
- Each sub-discriminator's loss is backpropagated before the next one runs, so only one holds activations at a time.
  (On a GPU with memory to spare, the plan puts them all in one group, which takes a single backward pass.)

Two things may surprise you in a debugger. In `tenuto train`, the first calls come from the memory estimate and run on
fake tensors, which have shapes but no values; train.estimate_memory=false turns that off. And a weight-normed
parameter gets its gradient only when the `cached_weights` block around its backward pass ends.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor

from tenuto.gan.optimizer import Metrics, all_finite
from tenuto.gan.state import GAN, Phase, StepInput
from tenuto.gan.tasks import ForwardPass, Output
from tenuto.gan.weight_cache import cached_weights
from tenuto.losses import feature_matching_loss
from tenuto.models.base import set_checkpointing
from tenuto.models.discriminators.base import Discriminator
from tenuto.runtime.devices import training_settings


def train_step(gan: GAN, inputs: StepInput, phase: Phase, metrics: Metrics) -> Metrics:
    """Train on one batch.

    Each update adds its losses and its gradient norm to `metrics`. It is skipped if any of them is not finite.
    """
    set_checkpointing(gan.task, gan.plan.checkpointing)
    micro_batches = gan.task.split(inputs.batch, gan.plan, inputs.denominators)
    forward_passes = [partial(_seeded, each, inputs.reseed, index) for index, each in enumerate(micro_batches)]

    with training_settings(gan.precision, gan.device, gan.config.compile):
        with cached_weights(gan.task):
            outputs = generate(gan, forward_passes) if phase.train_discriminators or phase.adversarial_losses else []

            if phase.train_discriminators:
                assert gan.discriminator_optimizer
                gan.discriminators.prepare(trainable=True)
                gan.discriminator_optimizer.update(discriminator_backward(gan, outputs), metrics, gan.ranks)
                gan.discriminators.prepare(trainable=False)

            losses = generator_backward(gan, forward_passes, outputs, phase.adversarial_losses)
        gan.generator_optimizer.update(losses, metrics, gan.ranks)

    metrics["skipped"] = (~all_finite(metrics)).float()
    metrics["loss_scale"] = gan.scaler.scale(torch.ones((), device=gan.device))
    gan.scaler.update()
    return metrics


def _seeded(forward: ForwardPass, reseed: Callable[[int], object], index: int, with_losses: bool) -> Output:
    reseed(index)
    return forward(with_losses=with_losses)


def generate(gan: GAN, forward_passes: Sequence[ForwardPass]) -> list[Output]:
    """Return the real and the generated waveforms of each micro-batch.

    A single micro-batch keeps its autograd graph for the generator's update. The graphs of several would not fit in
    memory, so those are generated without one here, and a second time in `generator_backward`.
    """
    keep_graph = len(forward_passes) == 1
    with torch.set_grad_enabled(keep_graph), gan.autocast():
        return [forward(with_losses=keep_graph) for forward in forward_passes]


def discriminator_backward(gan: GAN, outputs: list[Output]) -> Metrics:
    """Backpropagate each sub-discriminator's loss for telling real waveforms from generated ones."""
    sums: Metrics = {}
    for group in gan.discriminators.groups(gan.plan.joint_backward):
        with cached_weights(group):
            for output in outputs:
                _backward(gan, [_discriminator_loss(gan, name, each, output, sums) for name, each in group.items()])
    return sums


def generator_backward(
    gan: GAN, forward_passes: Sequence[ForwardPass], outputs: list[Output], adversarial: bool
) -> Metrics:
    """Backpropagate the task's own losses, such as the mel loss, and the adversarial ones through the generator."""
    sums: Metrics = {}
    waveform_grads = _adversarial_gradients(gan, outputs, sums) if adversarial else []
    graph_was_kept = len(outputs) == 1  # false if the batch is split, or if this phase did not call `generate`
    for index, forward in enumerate(forward_passes):
        with gan.autocast():
            output = outputs[0] if graph_was_kept else forward(with_losses=True)
        loss = gan.scaler.scale(_logged_sum(output.losses, sums))
        if adversarial:
            # The gradient of (fake * g).sum() with respect to fake is g. So this term backpropagates the adversarial
            # losses' gradient g through the generator. Under fp16, g already includes the loss scale.
            loss = loss + (output.fake * waveform_grads[index]).sum()
        if loss.requires_grad:  # false while the whole generator is frozen for the discriminator warm-up
            loss.backward()
    return sums


def _adversarial_gradients(gan: GAN, outputs: list[Output], sums: Metrics) -> list[Tensor]:
    """The gradient of the adversarial and feature matching losses with respect to each generated waveform.

    Each sub-discriminator's loss is backpropagated only as far as a detached copy of the waveform, where the gradients
    add up. The caller then backpropagates the sum through the generator once.
    """
    detached = [output._replace(fake=output.fake.detach().requires_grad_()) for output in outputs]
    for group in gan.discriminators.groups(gan.plan.joint_backward):
        with cached_weights(group):
            for output in detached:
                _backward(gan, [_adversarial_loss(gan, each, output, sums) for each in group.values()])
    return [cast(Tensor, output.fake.grad) for output in detached]


def _discriminator_loss(gan: GAN, name: str, discriminator: Discriminator, output: Output, sums: Metrics) -> Tensor:
    with gan.autocast():
        real, fake = discriminator(torch.cat([output.real, output.fake.detach()])).logits.float().chunk(2)
    accuracy = gan.objective.correct(real, fake).mean(dtype=torch.float32)
    _accumulate(sums, f"accuracy/{name}", output.batch_fraction * accuracy)
    weight = output.batch_fraction * discriminator.loss_weight
    return _logged_sum({"discriminator": weight * gan.objective.discriminator_loss(real, fake)}, sums)


def _adversarial_loss(gan: GAN, discriminator: Discriminator, output: Output, sums: Metrics) -> Tensor:
    with gan.autocast():  # the discriminator is frozen, so only the second pass builds a graph
        real, fake = discriminator(output.real), discriminator(output.fake)
    adversarial = gan.objective.generator_loss(real.logits.float(), fake.logits.float())
    matching = feature_matching_loss(real.features, fake.features)
    weight = output.batch_fraction * discriminator.loss_weight
    losses = {
        "adversarial": weight * gan.loss.adversarial * adversarial,
        "feature_matching": weight * gan.loss.feature_matching * matching,
    }
    return _logged_sum(losses, sums)


def _backward(gan: GAN, losses: list[Tensor]) -> None:
    """Under fp16, the scaler multiplies the losses so that small gradients do not underflow."""
    torch.autograd.backward(gan.scaler.scale(losses))


def _logged_sum(losses: dict[str, Tensor], sums: Metrics) -> Tensor:
    for name, loss in losses.items():
        _accumulate(sums, f"loss/{name}", loss)
    return reduce(torch.add, losses.values())


def _accumulate(sums: Metrics, name: str, value: Tensor) -> None:
    """Each metric is a sum over the sub-discriminators and the micro-batches."""
    sums[name] = sums[name] + value.detach() if name in sums else value.detach()
