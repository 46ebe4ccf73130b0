"""Everything that a step changes: the networks, their optimisers, the fp16 loss scale and the generator's EMA."""

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tenuto.gan.optimizer import Fraction, Optimizer, OptimizerConfig
from tenuto.gan.plan import Plan
from tenuto.gan.voice_task import Task
from tenuto.gan.weight_cache import cached_weights
from tenuto.losses import LossConfig
from tenuto.models.base import Generator, stored_buffers
from tenuto.models.discriminators.base import Discriminator, Discriminators
from tenuto.models.vits.model import VITS
from tenuto.runtime.devices import HALVES, Precision, pick_precision
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks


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
    reconstruction_steps: NonNegativeInt = 0  # the first steps, which train without the discriminators
    discriminator_warmup_steps: NonNegativeInt = 500  # only when fine-tuning with new discriminators
    freeze: tuple[str, ...] = ()
    ema: Fraction | None = None  # the decay of the exponential moving average (EMA) of the generator's weights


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
    ) -> None:
        """`discriminators` maps a name, such as "mpd", to its sub-discriminators. A rank is one process of torchrun."""
        self.task, self.config, self.loss, self.device, self.ranks = task, config, loss, device, ranks
        named = {f"{name}{index}": each for name, subs in discriminators.items() for index, each in enumerate(subs)}
        self.discriminators = Discriminators(named)
        if device.type != "cpu":
            nn.ModuleList([task, self.discriminators]).to(device)
        self.ema_generator = copy.deepcopy(task.generator).requires_grad_(False).eval() if config.ema else None
        self._buffers = stored_buffers(task.generator)

        self.precision = pick_precision(config.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.precision == "fp16")
        self.generator_optimizer = Optimizer("generator", [task.generator], optimizer, self.scaler, ranks)
        self.discriminator_optimizer = None
        if discriminators:
            networks = [nn.ModuleList(each) for each in discriminators.values()]
            self.discriminator_optimizer = Optimizer("discriminator", networks, optimizer, self.scaler, ranks)
        self.optimizers = [each for each in (self.generator_optimizer, self.discriminator_optimizer) if each]
        self.plan = Plan(config.micro_batch, config.micro_batch_frames, bool(config.checkpointing))

    def autocast(self) -> torch.autocast:
        """Mixed precision (Micikevicius et al., 2018; arXiv 1710.03740). It does nothing in fp32."""
        return torch.autocast(self.device.type, HALVES.get(self.precision), enabled=self.precision in HALVES)

    def cached_weights(self, network: nn.Module) -> AbstractContextManager[None]:
        """Within the `with` block, weight norm is computed once for all passes through `network`.

        Gradients reach the parameters at the end of the block. On CUDA, autocast's casts are also made only once.
        """
        half = HALVES.get(self.precision) if self.device.type == "cuda" and not self.config.compile else None
        return cached_weights(network, half)

    def update_ema(self, step: int) -> None:
        """Average the generator's weights over time (Yazici et al., 2019; arXiv 1806.04498)."""
        if self.ema_generator is None or not self.config.ema:
            return
        decay = min(self.config.ema, (step + 1) / (step + 10))  # low at first, to forget the random initial weights
        get_ema_multi_avg_fn(decay)(list(self.ema_generator.parameters()), self.generator_optimizer.parameters, None)
        for name in self._buffers:  # such as batch norm's statistics, which are running averages already
            self.ema_generator.get_buffer(name).copy_(self.task.generator.get_buffer(name))

    @property
    def eval_generator(self) -> Generator | VITS:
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
