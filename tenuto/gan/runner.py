"""Everything around `train_step`: its phase, frozen weights, seeds, the dry run, and retrying when memory runs out."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tenuto.gan.cuda_graphs import Graphs, Reseed
from tenuto.gan.optimizer import Metrics, all_finite
from tenuto.gan.state import GAN
from tenuto.gan.step import Phase, train_step
from tenuto.gan.tasks import ForwardPass, Output
from tenuto.models.base import set_checkpointing, stored_buffers
from tenuto.runtime.devices import check_compiler, is_out_of_memory, training_settings
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks
from tenuto.runtime.messages import IncompleteStepError, RunError, TenutoError, nearest, warn

MEMORY_ADVICE = "Stop whatever else is using it, or lower data.segment or data.max_seconds, and repeat the command."


class StepRunner(GAN):
    """A GAN that trains: call it with a batch to take one step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.warm_up = range(0)  # the steps of the discriminator warm-up
        self._new_weights, self._frozen = set[str](), _frozen_weights(self.task.generator, self.config.freeze)
        self.set_trainable(warming_up=False)
        self._networks = nn.ModuleList([self.task, self.discriminators])
        # What a step changes besides the weights: the state of spectral norm and of batch norm.
        self._stored_buffers = stored_buffers(self._networks)
        self.graphs = None
        if self.config.cuda_graphs and self.device.type == "cuda" and self.ranks.world_size == 1:
            self.graphs = Graphs(self)
        elif self.config.cuda_graphs:
            warn("train.cuda_graphs is ignored, since it needs one process on one CUDA GPU.")
        if self.config.compile:
            check_compiler(self.device)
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
        phase = self._begin_phase(step)
        for optimizer in self.optimizers:
            optimizer.set_lr(lr)
        metrics = (self.graphs and self._replay(self.graphs, batch, step, phase)) or self._run(batch, step, phase)
        self.update_ema(step)
        return metrics

    def _begin_phase(self, step: int) -> Phase:
        warming_up = step in self.warm_up
        if warming_up != self.warming_up:
            self.set_trainable(warming_up)
        with_discriminators = bool(self.discriminators) and step >= self.config.reconstruction_steps
        return Phase(with_discriminators, with_discriminators and not warming_up)

    def dry_run(self, batch: Any) -> None:
        """Take a normal step on this batch without changing any weight, to find out early whether it fits."""
        self.set_trainable(warming_up=False)
        scale = self.scaler.state_dict()
        restore_buffers = self._snapshot_buffers()
        ranks = self.ranks
        self._set_updates(False, SINGLE_PROCESS)  # other ranks may have fewer batches to try, so nothing is exchanged
        try:
            self._run(batch, 0, Phase(bool(self.discriminators), bool(self.discriminators)))
        finally:
            self._set_updates(True, ranks)
        self.scaler.load_state_dict(scale)
        restore_buffers()

    def _set_updates(self, enabled: bool, ranks: Ranks) -> None:
        self.ranks = ranks
        for optimizer in self.optimizers:
            optimizer.enabled, optimizer.ranks = enabled, ranks

    def _run(self, batch: Any, step: int, phase: Phase) -> Metrics:
        """Take the step. Whenever memory runs out, repeat what is left of it with a plan that needs less."""
        denominators = self._denominators(batch)
        metrics: Metrics = {}
        restore_buffers = self._snapshot_buffers()
        while cause := self._try(batch, denominators, phase, step, metrics):
            if metrics:  # the discriminators' update is complete, and must not be applied twice
                phase = phase._replace(train_discriminators=False)
            else:
                restore_buffers()
            if not (smaller := self.plan.smaller(self.task.batch_size(batch))):
                error = IncompleteStepError if metrics else RunError
                raise error(f"Memory ran out even for one clip at a time. {MEMORY_ADVICE} PyTorch said: {cause}")
            self.plan = smaller
            warn(f"memory ran out in step {step + 1:,}, which is taken again with {smaller}.")
        return metrics

    def _try(self, batch: Any, denominators: Tensor, phase: Phase, step: int, metrics: Metrics) -> str | None:
        """If memory runs out, return the message. Returning drops the traceback, which holds the step's tensors."""
        try:
            self._step(batch, denominators, phase, lambda index: torch.manual_seed(self._seed(step, index)), metrics)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if any(optimizer.is_updating for optimizer in self.optimizers):
                raise IncompleteStepError(f"Memory ran out while updating the weights. {MEMORY_ADVICE}") from None
            self._discard_gradients()
            return str(error).partition("\n")[0][:200] or "out of memory"
        return None

    def _replay(self, graphs: Graphs, batch: Any, step: int, phase: Phase) -> Metrics | None:
        """Take the step as a CUDA graph. If that fails, turn graphs off and return None."""

        def whole_step(batch: Any, reseed: Reseed) -> Metrics:
            return self._step(batch, self._denominators(batch), phase, reseed, {})

        seeds = [self._seed(step, index) for index, _ in enumerate(self.task.split(batch, self.plan, torch.ones(())))]
        try:
            return graphs.run(whole_step, batch, seeds, (phase, self.warming_up, self.plan))
        except RuntimeError as error:
            warn(f"training goes on without CUDA graphs, which failed in step {step + 1:,}: {error}")
        self._discard_gradients()
        if self.scaler.is_enabled():  # reset it, so that the eager retry may unscale the gradients again
            self.scaler._per_optimizer_states.clear()
        self.release_graphs()
        self.graphs = None
        return None

    def release_graphs(self) -> None:
        """Free the memory that CUDA graphs hold, so that validation can use it."""
        if self.graphs:
            self.graphs.release()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.release_graphs()  # they point at the optimisers' old moments
        super().load_state_dict(state)

    def _step(self, batch: Any, denominators: Tensor, phase: Phase, reseed: Reseed, metrics: Metrics) -> Metrics:
        set_checkpointing(self.task, self.plan.checkpointing)
        forward_passes = enumerate(self.task.split(batch, self.plan, denominators))
        with training_settings(self.precision, self.device, self.config.compile):
            train_step(self, [partial(_seeded, each, reseed, index) for index, each in forward_passes], phase, metrics)
        metrics["skipped"] = (~all_finite(metrics)).float()
        metrics["loss_scale"] = self.scaler.scale(torch.ones((), device=self.device))
        self.scaler.update()
        return metrics

    def _denominators(self, batch: Any) -> Tensor:
        denominators = self.task.denominators(batch)
        self.ranks.all_reduce([denominators])
        return denominators

    def _seed(self, step: int, micro_batch: int) -> int:
        """Each micro-batch has a seed of its own, which depends only on its position in the run.

        Its second forward pass then draws the same noise and dropout as its first, and checkpoints need no RNG state.
        """
        return hash((self.config.seed, step, micro_batch * self.ranks.world_size + self.ranks.rank)) % 2**63

    def _snapshot_buffers(self) -> Callable[[], None]:
        """Return a function that gives the buffers their present values again."""
        values = {name: self._networks.get_buffer(name).clone() for name in self._stored_buffers}

        def restore() -> None:
            for name, value in values.items():
                self._networks.get_buffer(name).copy_(value)

        return restore

    def _discard_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.adamw.zero_grad()
            optimizer.is_updating = False


def weights_within(generator: nn.Module, parts: tuple[str, ...], key: str) -> set[str]:
    """The names of the weights within these submodules, which the config lists under `key`."""
    modules = [name for name, module in generator.named_modules() if name and list(module.parameters())]
    for part in parts:
        if part not in modules:
            raise TenutoError(
                f"{key}: there is no part {part}. Did you mean {nearest(part, modules)}? The main ones are "
                f"{', '.join(name for name in modules if '.' not in name)}."
            )
    return {name for name, _ in generator.named_parameters() if name.startswith(tuple(f"{part}." for part in parts))}


def _frozen_weights(generator: nn.Module, parts: tuple[str, ...]) -> set[str]:
    """The names of the weights within the submodules that `train.freeze` lists, and of those that were built frozen."""
    weights = dict(generator.named_parameters())
    frozen = weights_within(generator, parts, "train.freeze")
    frozen |= {name for name, weight in weights.items() if not weight.requires_grad}
    if frozen == weights.keys():
        raise TenutoError("train.freeze leaves nothing of the generator to train. Take a part out of it.")
    return frozen


def _seeded(forward: ForwardPass, reseed: Reseed, index: int, with_losses: bool) -> Output:
    reseed(index)
    return forward(with_losses=with_losses)
