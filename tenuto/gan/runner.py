"""Everything around `train_step`: its phase, frozen weights, seeds, the dry run, and retrying when memory runs out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tenuto.gan.optimizer import Metrics, all_finite
from tenuto.gan.state import GAN
from tenuto.gan.step import Phase, train_step
from tenuto.gan.tasks import ForwardPass, Output
from tenuto.models.base import set_checkpointing, stored_buffers
from tenuto.runtime.devices import is_out_of_memory, tuned
from tenuto.runtime.distributed import SINGLE_PROCESS
from tenuto.runtime.messages import IncompleteStepError, RunError, TenutoError, nearest, warn

OUT_OF_MEMORY = "Stop whatever else is using it, or lower data.segment or data.max_seconds, and repeat the command."


class StepRunner(GAN):
    """A GAN that trains: call it with a batch to take one step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.warm_up = range(0)  # the steps of the discriminator warm-up
        self._new_weights, self._frozen = set[str](), _frozen_weights(self.task.generator, self.config.freeze)
        self.set_trainable(warming_up=False)
        # What a step changes besides the weights: the state of spectral norm and of batch norm.
        self._stored_buffers = [
            (each, name) for each in (self.task, self.discriminators) for name in stored_buffers(each)
        ]
        if self.config.compile:
            self.task.compile_networks()
            for discriminator in self.discriminators.values():
                discriminator.compile()

    def schedule_warm_up(self, new_weights: Iterable[str]) -> None:
        """When fine-tuning with new discriminators, train them first.

        Meanwhile the generator's adversarial losses are off and its pretrained weights are frozen. `new_weights` names
        the generator's weights that are not pretrained.
        """
        first = self.config.reconstruction_steps
        self.warm_up = range(first, first + self.config.discriminator_warmup_steps)
        self._new_weights = set(new_weights)

    def set_trainable(self, warming_up: bool) -> None:
        self.warming_up = warming_up
        for name, weight in self.task.generator.named_parameters():
            weight.requires_grad_(name not in self._frozen and (not warming_up or name in self._new_weights))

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
        denominators = self.task.denominators(batch)
        self.ranks.all_reduce([denominators])
        metrics: Metrics = {}
        restore_buffers = _snapshot(self._stored_buffers)
        while not self._try(self._forward_passes(batch, denominators, step), phase, metrics):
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

    def _try(self, forward_passes: list[ForwardPass], phase: Phase, metrics: Metrics) -> bool:
        """Return False if memory ran out. Returning drops the traceback, which holds the failed step's tensors."""
        try:
            with tuned(self.precision, self.device, self.config.compile):
                train_step(self, forward_passes, phase, metrics)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if any(optimizer.is_updating for optimizer in self.optimizers):
                raise IncompleteStepError(f"Memory ran out while updating the weights. {OUT_OF_MEMORY}") from None
            for optimizer in self.optimizers:
                optimizer.adamw.zero_grad()
            return False
        return True

    def _forward_passes(self, batch: Any, denominators: Tensor, step: int) -> list[ForwardPass]:
        """Give each micro-batch a seed of its own, which depends only on its position in the run.

        Its second forward pass then draws the same noise and dropout as its first, and checkpoints need no RNG state.
        """
        set_checkpointing(self.task, self.plan.checkpointing)
        rank, world_size = self.ranks.rank, self.ranks.world_size
        return [
            partial(_seeded, forward, hash((self.config.seed, step, index * world_size + rank)) % 2**63)
            for index, forward in enumerate(self.task.split(batch, self.plan, denominators))
        ]


def _frozen_weights(generator: nn.Module, parts: tuple[str, ...]) -> set[str]:
    """The names of the weights within the submodules that `train.freeze` lists, and of those that were built frozen."""
    modules = [name for name, module in generator.named_modules() if name and list(module.parameters())]
    for part in parts:
        if part not in modules:
            raise TenutoError(
                f"train.freeze: there is no part {part}. Did you mean {nearest(part, modules)}? The main ones are "
                f"{', '.join(name for name in modules if '.' not in name)}."
            )
    weights, prefixes = dict(generator.named_parameters()), tuple(f"{part}." for part in parts)
    frozen = {name for name, weight in weights.items() if name.startswith(prefixes) or not weight.requires_grad}
    if frozen == weights.keys():
        raise TenutoError("train.freeze leaves nothing of the generator to train. Take a part out of it.")
    return frozen


def _seeded(forward: ForwardPass, seed: int, with_losses: bool) -> Output:
    torch.manual_seed(seed)
    return forward(with_losses=with_losses)


def _snapshot(buffers: Sequence[tuple[nn.Module, str]]) -> Callable[[], None]:
    """Return a function that gives the buffers their present values again."""
    values = [network.get_buffer(name).clone() for network, name in buffers]

    def restore() -> None:
        for (network, name), value in zip(buffers, values, strict=True):
            network.get_buffer(name).copy_(value)

    return restore
