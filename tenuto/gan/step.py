"""The one GAN step. Its update is upstream's; only the order of the work differs, to keep little alive."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenuto.gan.optimizer import Optimizer
from tenuto.gan.state import GAN
from tenuto.gan.tasks import Generated, MicroBatch
from tenuto.losses import feature_matching_loss
from tenuto.models.base import cached_weight_norm, set_checkpointing
from tenuto.models.discriminators.base import Discriminator
from tenuto.runtime.devices import autocast, is_out_of_memory, tuned
from tenuto.runtime.distributed import SINGLE_PROCESS
from tenuto.runtime.messages import RunError, warn

Metrics = dict[str, Tensor]
"""Scalars still on the device, under the names they are logged by. Reading one makes the host wait."""


class Work(NamedTuple):
    """What the two halves of a step share."""

    batch: Any
    step: int
    totals: Tensor  # of the batches of all ranks, by which each micro-batch divides its losses
    made: list[Generated]  # one for each micro-batch, once the critics have needed them


class GANStep(GAN):
    def __call__(self, batch: Any, step: int, rate: float) -> Metrics:
        """Take the step that follows `step` earlier ones."""
        if self._warming != (step in self.warm_up):
            self._set_learners(step in self.warm_up)
        metrics = self._update(batch, step, rate, adversarial=step >= self.config.reconstruction_steps, apply=True)
        self._update_ema(step)
        return metrics

    def _update(self, batch: Any, step: int, rate: float, adversarial: bool, apply: bool) -> Metrics:
        """The critics' half, then the generator's."""
        work = Work(batch, step, self.task.count(batch), [])
        self.ranks.all_reduce([work.totals])
        metrics: Metrics = {}
        is_finite = torch.full((), apply, device=self.device)
        discriminators = self.sub_discriminators if adversarial else []

        if discriminators and self.discriminator_optimizer:
            self._prepare_discriminators(learning=True)
            metrics |= self._gradients(self._of_discriminators, work, self.discriminator_optimizer)
            metrics["grad_norm/discriminator"], is_finite = self.discriminator_optimizer.update(
                rate, is_finite & _finite(metrics)
            )
            self._prepare_discriminators(learning=False)

        half = partial(self._of_generator, [] if self._warming else discriminators)
        metrics |= self._gradients(half, work, self.generator_optimizer)
        if any(weight.grad is not None for weight in self.generator_optimizer.parameters):
            metrics["grad_norm/generator"], is_finite = self.generator_optimizer.update(
                rate, is_finite & _finite(metrics)
            )

        metrics["skipped"] = (~is_finite).float()
        metrics["loss_scale"] = self.scaler.scale(torch.ones((), device=self.device))
        self.scaler.update()
        return metrics

    def _of_discriminators(self, work: Work, metrics: Metrics) -> None:
        """One critic at a time sees real and generated clips in one batch. Each graph dies before the next is made."""
        made = self._sounds(work)
        for discriminator in self.sub_discriminators:
            with cached_weight_norm(discriminator):
                for real, fake, batch_fraction, _ in made:
                    with autocast(self.precision, self.device):
                        of_real, of_fake = discriminator(torch.cat([real, fake.detach()])).logits.chunk(2)
                    loss = self.loss.miss(of_real, real=True) + self.loss.miss(of_fake, real=False)
                    self._record(
                        {"discriminator": batch_fraction * discriminator.loss_weight * loss}, metrics
                    ).backward()

    def _of_generator(self, discriminators: list[Discriminator], work: Work, metrics: Metrics) -> None:
        """The frozen critics' gradients gather on copies of the sound, so the generator's graph is walked once."""
        waves = [each.fake.detach().requires_grad_() for each in self._sounds(work)] if discriminators else []
        for discriminator in discriminators:
            with cached_weight_norm(discriminator):
                for (real, _, batch_fraction, _), wave in zip(work.made, waves, strict=True):
                    self._record(
                        self._judge(discriminator, real, wave, batch_fraction * discriminator.loss_weight), metrics
                    ).backward()

        def learn(index: int, generated: Generated) -> None:
            total = self._record(generated.losses, metrics)
            if waves and (waveform_grad := waves[index].grad) is not None:
                total = total + (generated.fake * waveform_grad).sum()
            if total.requires_grad:
                total.backward()

        if work.made and work.made[0].losses:
            return learn(0, work.made[0])
        with cached_weight_norm(self.task):
            for index, part in enumerate(self._parts(work)):
                learn(index, self._generate(part, work.step, index, scored=True))

    def _judge(
        self, discriminator: Discriminator, real: Tensor, wave: Tensor, batch_fraction: Tensor
    ) -> dict[str, Tensor]:
        with autocast(self.precision, self.device):
            target, output = discriminator(real), discriminator(wave)  # nothing in the first call needs a gradient
        matching = feature_matching_loss(target.features, output.features)
        return {
            "adversarial": batch_fraction * self.loss.adversarial * self.loss.miss(output.logits, real=True),
            "feature_matching": batch_fraction * self.loss.feature_matching * matching,
        }

    def _sounds(self, work: Work) -> list[Generated]:
        """A batch that fits is generated once, with its graph. Micro-batches are made without, and later again."""
        if not work.made:
            parts = self._parts(work)
            if len(parts) == 1:
                work.made.append(self._generate(parts[0], work.step, 0, scored=True))
            else:
                with torch.no_grad(), cached_weight_norm(self.task):
                    work.made.extend(self._generate(part, work.step, index, False) for index, part in enumerate(parts))
        return work.made

    def _parts(self, work: Work) -> list[MicroBatch]:
        set_checkpointing(self.task, self.plan.checkpointing)
        return list(self.task.split(work.batch, self.plan, work.totals))

    def _generate(self, part: MicroBatch, step: int, index: int, scored: bool) -> Generated:
        # Draws depend on the position alone: a second pass repeats them, and a checkpoint needs no generator state.
        torch.manual_seed(hash((self.config.seed, step, index * self.ranks.world_size + self.ranks.rank)) % 2**63)
        with autocast(self.precision, self.device):
            return part(scored)

    def _record(self, losses: dict[str, Tensor], metrics: Metrics) -> Tensor:
        """Add the losses to the figures, and return their sum at the loss scale."""
        for name, loss in losses.items():
            metrics[f"loss/{name}"] += loss.detach()
        return self.scaler.scale(torch.stack(list(losses.values())).sum())

    def _gradients(self, half: Callable[[Work, Metrics], None], work: Work, optimizer: Optimizer) -> Metrics:
        """Run one half, under leaner plans while memory runs out, and sum its gradients and figures over the ranks.

        A half changes no weight and talks to no other rank, so it can be taken again.
        """
        while True:
            metrics: Metrics = defaultdict(lambda: torch.zeros((), device=self.device))
            try:
                with tuned(self.precision, self.device, self.config.compile):
                    half(work, metrics)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            optimizer.adamw.zero_grad()  # only here is the traceback gone, and with it the tensors
            work.made.clear()
            if not (leaner := self.plan.leaner(self.task.rows(work.batch))):
                raise RunError(
                    "Memory ran out even for one clip at a time. Stop whatever else is using it, or lower "
                    "data.segment or data.max_seconds, and repeat the command."
                )
            self.plan = leaner
            warn(f"memory ran out in step {work.step + 1:,}, which is taken again with {leaner}.")
        self.ranks.all_reduce(
            [*metrics.values(), *(each.grad for each in optimizer.parameters if each.grad is not None)]
        )
        return metrics

    def dry_run(self, batch: Any) -> None:
        """Take all the memory that a step with critics would take on this batch, and change nothing."""
        buffers = [*self.task.buffers(), *self.discriminators.buffers()]
        values, scale, ranks = [buffer.clone() for buffer in buffers], self.scaler.state_dict(), self.ranks
        self.ranks = SINGLE_PROCESS  # the others may have fewer batches to try
        self._set_learners(False)
        self._update(batch, 0, 0, adversarial=True, apply=False)
        self.ranks = ranks
        self.scaler.load_state_dict(scale)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _finite(metrics: Metrics) -> Tensor:
    return torch.stack(list(metrics.values())).isfinite().all()
