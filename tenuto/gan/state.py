"""Everything that a step changes: the networks, their optimisers, the loss scale and the moving average."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tenuto.gan.optimizer import Fraction, Optimizer, OptimizerConfig
from tenuto.gan.plan import Plan
from tenuto.gan.tasks import Task
from tenuto.losses import LossConfig
from tenuto.models.base import Generator
from tenuto.models.discriminators.base import Discriminator
from tenuto.models.vits.model import VITS
from tenuto.runtime.devices import Precision, pick_precision
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks
from tenuto.runtime.messages import TenutoError, nearest


@dataclass(frozen=True)
class StepConfig:
    seed: NonNegativeInt = 1234
    precision: Precision = "auto"
    micro_batch: PositiveInt | None = None
    micro_batch_frames: PositiveInt | None = None
    checkpointing: bool | None = None
    compile: bool = False
    reconstruction_steps: NonNegativeInt = 0
    discriminator_warmup_steps: NonNegativeInt = 500
    freeze: tuple[str, ...] = ()
    ema: Fraction | None = None


class GAN:
    def __init__(
        self,
        task: Task,
        families: dict[str, list[Discriminator]],
        config: StepConfig,
        loss: LossConfig,
        optimizer: OptimizerConfig,
        device: torch.device,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self.task, self.config, self.loss, self.device, self.ranks = task, config, loss, device, ranks
        discriminators = {
            f"{name}{index}": each for name, family in families.items() for index, each in enumerate(family)
        }
        self.sub_discriminators, self.discriminators = list(discriminators.values()), nn.ModuleDict(discriminators)
        if device.type != "cpu":
            nn.ModuleList([task, self.discriminators]).to(device)
        self.ema_generator = copy.deepcopy(task.generator).requires_grad_(False).eval() if config.ema else None
        self.precision = pick_precision(config.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.precision == "fp16")
        self.generator_optimizer = Optimizer([task.generator], optimizer, self.scaler)
        networks = [nn.ModuleList(family) for family in families.values()]
        self.discriminator_optimizer = Optimizer(networks, optimizer, self.scaler) if discriminators else None
        self.plan = Plan(config.micro_batch, config.micro_batch_frames, bool(config.checkpointing))
        self.warm_up, self.new_weights = range(0), set[str]()
        self._frozen, self._warming = _weights_in(task.generator, config.freeze), False
        self._set_learners(False)
        for network in (*task.networks, *self.sub_discriminators) if config.compile else ():
            network.compile()

    def plan_warm_up(self, new_weights: Iterable[str]) -> None:
        """New critics first learn with no say in the generator, of which only the new weights move meanwhile."""
        first = self.config.reconstruction_steps
        self.warm_up, self.new_weights = range(first, first + self.config.discriminator_warmup_steps), set(new_weights)

    def _set_learners(self, warming: bool) -> None:
        self._warming = warming
        for name, weight in self.task.generator.named_parameters():
            weight.requires_grad_(name not in self._frozen and (not warming or name in self.new_weights))

    def _prepare_discriminators(self, learning: bool) -> None:
        for discriminator in self.sub_discriminators:
            discriminator.requires_grad_(learning).update_spectral_norm()

    def _update_ema(self, step: int) -> None:
        if self.ema_generator is not None and self.config.ema:
            decay = min(self.config.ema, (step + 1) / (step + 10))  # forget the random start quickly
            get_ema_multi_avg_fn(decay)(
                list(self.ema_generator.parameters()), self.generator_optimizer.parameters, None
            )

    @property
    def eval_generator(self) -> Generator | VITS:
        """The generator to listen to: the moving average where there is one."""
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
        # On resume, a newly wanted average starts from the generator, and a newly needed loss scale afresh.
        state = {"average": state["generator"], "scaler": self.scaler.state_dict(), **state}
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])


def _weights_in(generator: nn.Module, parts: tuple[str, ...]) -> set[str]:
    modules = [name for name, module in generator.named_modules() if name and list(module.parameters())]
    for part in parts:
        if part not in modules:
            raise TenutoError(
                f"train.freeze: there is no part {part}. Did you mean {nearest(part, modules)}? The main ones are "
                f"{', '.join(name for name in modules if '.' not in name)}."
            )
    names = {name for name, _ in generator.named_parameters()}
    frozen = {name for name in names if name.startswith(tuple(f"{part}." for part in parts))}
    if frozen == names:
        raise TenutoError("train.freeze leaves nothing of the generator to train. Take a part out of it.")
    return frozen
