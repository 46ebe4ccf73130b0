"""Everything that a step changes: the networks, their optimisers, the fp16 loss scale and the generator's EMA."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tenuto.gan.optimizer import Fraction, Optimizer, OptimizerConfig
from tenuto.gan.plan import Plan
from tenuto.gan.tasks import Task
from tenuto.losses import LossConfig
from tenuto.models.base import stored_buffers
from tenuto.models.discriminators.base import Discriminator, Discriminators
from tenuto.runtime.devices import HALVES, Precision, pick_precision
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks
from tenuto.runtime.messages import TenutoError, nearest

EVERYTHING = "all"  # listed among the parts to train, it stands for the whole generator


@dataclass(frozen=True)
class StepConfig:
    """The keys of a recipe's `train` section that the step reads. docs/configuration.md describes them."""

    seed: NonNegativeInt = 1234
    precision: Precision = "auto"
    micro_batch: PositiveInt | None = None  # this and the next two are the user's limits on the memory plan
    micro_batch_frames: PositiveInt | None = None
    checkpointing: bool | None = None
    compile: bool = False
    cuda_graphs: bool = False
    freeze: tuple[str, ...] = ()
    ema: Fraction | None = None  # the decay of the exponential moving average (EMA) of the generator's weights

    @property
    def plan(self) -> Plan:
        """The plan that has only the user's limits."""
        return Plan(self.micro_batch, self.micro_batch_frames, bool(self.checkpointing))


class Phase(NamedTuple):
    """What a step does with the discriminators."""

    train_discriminators: bool = True
    adversarial_losses: bool = True  # whether the generator learns from them


class StepInput(NamedTuple):
    """A batch, as `GAN.prepare` returns it."""

    batch: Any
    denominators: Tensor  # what the losses are averaged over, such as the number of clips in all processes
    reseed: Callable[[int], object]  # is called with a micro-batch's index before each of its forward passes


class GAN:
    def __init__(
        self,
        task: Task,
        discriminators: dict[str, list[Discriminator]],
        config: StepConfig,
        loss: LossConfig,
        optimizer: OptimizerConfig,
        device: torch.device,
        ranks: Ranks = SINGLE_PROCESS,
        optimizer_class: type[Optimizer] = Optimizer,
    ) -> None:
        """`discriminators` maps a name, such as "mpd", to its sub-discriminators. A rank is one process of torchrun."""
        self.task, self.config, self.loss, self.device, self.ranks = task, config, loss, device, ranks
        self.objective = loss.OBJECTIVES[loss.objective]()
        named = {key: each for name, subs in discriminators.items() for key, each in _numbered(name, subs).items()}
        self.discriminators = Discriminators(named)
        self.networks = nn.ModuleList([task, self.discriminators])
        if device.type != "cpu":
            self.networks.to(device)
        self.stored_buffers = stored_buffers(self.networks)
        self.ema_generator = copy.deepcopy(task.generator).requires_grad_(False).eval() if config.ema else None
        self._averaged_buffers = stored_buffers(task.generator)

        self.plan, self.precision = config.plan, pick_precision(config.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.precision == "fp16")
        self.generator_optimizer = optimizer_class("generator", [task.generator], optimizer, self.scaler)
        self.discriminator_optimizer = None
        if discriminators:
            networks = [nn.ModuleDict(_numbered(name, each)) for name, each in discriminators.items()]
            without_muon, factor = replace(optimizer, muon=False), optimizer.discriminator_lr_factor
            self.discriminator_optimizer = optimizer_class("discriminator", networks, without_muon, self.scaler, factor)
        self.optimizers = [each for each in (self.generator_optimizer, self.discriminator_optimizer) if each]

        self.phase = Phase(bool(discriminators), bool(discriminators))
        self._trainable = {name for name, weight in task.generator.named_parameters() if weight.requires_grad}
        if not self._train_only(self._trainable, config.freeze):
            raise TenutoError("train.freeze leaves nothing of the generator to train. Take a part out of it.")

    def set_lr(self, lr: float) -> None:
        for optimizer in self.optimizers:
            optimizer.set_lr(lr)

    def prepare(self, batch: Any, step: int) -> StepInput:
        """`step` is the number of steps taken before this batch."""
        denominators = self.task.denominators(batch)
        self.ranks.all_reduce([denominators])
        return StepInput(batch, denominators, lambda index: torch.manual_seed(self.seed(step, index)))

    def seed(self, step: int, micro_batch: int) -> int:
        """Each micro-batch has a seed of its own, which depends only on its position in the run.

        Its second forward pass then draws the same noise and dropout as its first, and checkpoints need no RNG state.
        """
        return hash((self.config.seed, step, micro_batch * self.ranks.world_size + self.ranks.rank)) % 2**63

    def select(self, parts: Collection[str], losses: Collection[str], phase: Phase, frozen: tuple[str, ...]) -> None:
        """From now on, train only these parts of the generator, and only on these losses."""
        self.phase = phase
        self.task.select(losses)
        self._train_only(weights_within(self.task.generator, parts, "parts"), frozen)

    def _train_only(self, names: set[str], frozen: tuple[str, ...]) -> set[str]:
        trained = (names & self._trainable) - weights_within(self.task.generator, frozen, "train.freeze")
        for name, weight in self.task.generator.named_parameters():
            weight.requires_grad_(name in trained)
        return trained

    def autocast(self) -> torch.autocast:
        """Mixed precision (Micikevicius et al., 2018; arXiv 1710.03740). It does nothing in fp32."""
        return torch.autocast(self.device.type, HALVES.get(self.precision), enabled=self.precision in HALVES)

    def update_ema(self, step: int) -> None:
        """Average the generator's weights over time (Yazici et al., 2019; arXiv 1806.04498)."""
        if self.ema_generator is None or not self.config.ema:
            return
        steps = max(step + 1, 0)
        decay = min(self.config.ema, steps / (steps + 9))  # low at first, to forget the random initial weights
        get_ema_multi_avg_fn(decay)(list(self.ema_generator.parameters()), self.generator_optimizer.parameters, None)
        for name in self._averaged_buffers:  # such as batch norm's statistics, which are running averages already
            self.ema_generator.get_buffer(name).copy_(self.task.generator.get_buffer(name))

    @property
    def eval_generator(self) -> nn.Module:
        """The generator that is validated and exported: the EMA, if there is one."""
        return self.ema_generator or self.task.generator

    def _stateful(self) -> dict[str, Any]:
        parts = {
            "generator": self.task.generator,
            "average": self.ema_generator,
            "discriminators": self.discriminators,
            "generator_optimizer": self.generator_optimizer,
            "discriminator_optimizer": self.discriminator_optimizer,
            "scaler": self.scaler if self.scaler.is_enabled() else None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A resumed run may turn on the EMA or fp16. The EMA then starts from the generator, and the loss scale afresh.
        state = {"average": state["generator"], "scaler": self.scaler.state_dict(), **state}
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])


def _numbered(name: str, subs: list[Discriminator]) -> dict[str, Discriminator]:
    return {f"{name}{index}": each for index, each in enumerate(subs)}


def weights_within(generator: nn.Module, parts: Collection[str], key: str) -> set[str]:
    """The names of the weights within these parts, which the config lists under `key`."""
    weights = [name for name, _ in generator.named_parameters()]
    modules = [name for name, module in generator.named_modules() if name and list(module.parameters())]
    known = {EVERYTHING, *modules, *generator.state_dict()}
    for part in parts:
        if part not in known:
            raise TenutoError(
                f"{key}: there is no part {part}. Did you mean {nearest(part, modules)}? The main ones are "
                f"{', '.join(name for name in modules if '.' not in name)}."
            )
    prefixes = tuple(f"{part}." for part in parts)
    return {name for name in weights if EVERYTHING in parts or f"{name}.".startswith(prefixes)}
