"""Everything around `train_step`: its phase, its seeds, the dry run, and retrying when memory runs out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tenuto.gan.optimizer import Metrics, all_finite
from tenuto.gan.state import GAN
from tenuto.gan.step import Phase, train_step
from tenuto.gan.tasks import MicroBatch, Output
from tenuto.models.base import set_checkpointing, stored_buffers
from tenuto.runtime.devices import is_out_of_memory, tuned
from tenuto.runtime.distributed import SINGLE_PROCESS
from tenuto.runtime.messages import IncompleteStepError, RunError, warn

OUT_OF_MEMORY = "Stop whatever else is using it, or lower data.segment or data.max_seconds, and repeat the command."


class StepRunner(GAN):
    """A GAN that trains: call it with a batch to take one step."""

    def __call__(self, batch: Any, step: int, lr: float) -> Metrics:
        """Train on `batch`. `step` is the number of steps taken before this one."""
        warming_up = step in self.warm_up
        if warming_up != self.warming_up:
            self.set_trainable(warming_up)
        with_discriminators = bool(self.discriminators) and step >= self.config.reconstruction_steps
        for optimizer in self.optimizers:
            optimizer.set_lr(lr)
        metrics = self._run(batch, step, Phase(with_discriminators, with_discriminators and not warming_up))
        self.update_ema(step)
        return metrics

    def dry_run(self, batch: Any) -> None:
        """Take a normal step on this batch without changing any weight, to find out early whether it fits."""
        self.set_trainable(warming_up=False)
        scale = self.scaler.state_dict()
        restore_buffers = _snapshot(self._stored_buffers)
        with self._updates_disabled():
            self._run(batch, 0, Phase(bool(self.discriminators), bool(self.discriminators)))
        self.scaler.load_state_dict(scale)
        restore_buffers()

    @cached_property
    def _stored_buffers(self) -> list[tuple[nn.Module, str]]:
        """What a step changes besides the weights: the state of spectral norm and of batch norm."""
        return [(network, name) for network in (self.task, self.discriminators) for name in stored_buffers(network)]

    @contextmanager
    def _updates_disabled(self) -> Iterator[None]:
        """Other ranks may have fewer batches to try, so nothing is exchanged with them either."""
        ranks, self.ranks = self.ranks, SINGLE_PROCESS
        for optimizer in self.optimizers:
            optimizer.enabled, optimizer.ranks = False, SINGLE_PROCESS
        try:
            yield
        finally:
            self.ranks = ranks
            for optimizer in self.optimizers:
                optimizer.enabled, optimizer.ranks = True, ranks

    def _run(self, batch: Any, step: int, phase: Phase) -> Metrics:
        """Take the step. Whenever memory runs out, repeat what is left of it with a plan that needs less."""
        totals = self.task.totals(batch)
        self.ranks.all_reduce([totals])
        metrics: Metrics = {}
        restore_buffers = _snapshot(self._stored_buffers)
        while not self._try(self._micro_batches(batch, totals, step), phase, metrics):
            if metrics:  # the discriminators' update is complete, and must not be applied twice
                phase = phase._replace(train_discriminators=False)
            else:
                restore_buffers()
            if not (smaller := self.plan.smaller(self.task.batch_size(batch))):
                error = IncompleteStepError if metrics else RunError
                raise error(f"Memory ran out even for one clip at a time. {OUT_OF_MEMORY}")
            self.plan = smaller
            warn(f"memory ran out in step {step + 1:,}, which is taken again with {smaller}.")
        metrics["skipped"] = (~all_finite(metrics)).float()
        metrics["loss_scale"] = self.scaler.scale(torch.ones((), device=self.device))
        self.scaler.update()
        return metrics

    def _try(self, micro_batches: list[MicroBatch], phase: Phase, metrics: Metrics) -> bool:
        """Return False if memory ran out. Returning drops the traceback, which holds the failed step's tensors."""
        try:
            with tuned(self.precision, self.device, self.config.compile):
                train_step(self, micro_batches, phase, metrics)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if any(optimizer.is_updating for optimizer in self.optimizers):
                raise IncompleteStepError(f"Memory ran out while updating the weights. {OUT_OF_MEMORY}") from None
            for optimizer in self.optimizers:
                optimizer.adamw.zero_grad()
            return False
        return True

    def _micro_batches(self, batch: Any, totals: Tensor, step: int) -> list[MicroBatch]:
        """Give each micro-batch a seed of its own, which depends only on its position in the run.

        Its second forward pass then draws the same noise and dropout as its first, and checkpoints need no RNG state.
        """
        set_checkpointing(self.task, self.plan.checkpointing)
        rank, world_size = self.ranks.rank, self.ranks.world_size
        return [
            partial(_seeded, micro_batch, hash((self.config.seed, step, index * world_size + rank)) % 2**63)
            for index, micro_batch in enumerate(self.task.split(batch, self.plan, totals))
        ]


def _seeded(micro_batch: MicroBatch, seed: int, with_losses: bool) -> Output:
    torch.manual_seed(seed)
    return micro_batch(with_losses=with_losses)


def _snapshot(buffers: list[tuple[nn.Module, str]]) -> Callable[[], None]:
    """Return a function that gives the buffers their present values again."""
    values = [network.get_buffer(name).clone() for network, name in buffers]

    def restore() -> None:
        for (network, name), value in zip(buffers, values, strict=True):
            network.get_buffer(name).copy_(value)

    return restore
