"""The one GAN step. Its update is upstream's; only the order of the work differs, to keep little alive."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tenuto.devices import DTYPES, Precision, pick_precision
from tenuto.losses import LossConfig, feature_matching_loss
from tenuto.messages import TenutoError, nearest
from tenuto.models.base import Generator, set_checkpointing
from tenuto.models.discriminators.critic import Critic
from tenuto.models.vits.model import VITS
from tenuto.optimizer import Fraction, Optimizer, OptimizerConfig
from tenuto.tasks import Generated, Part, Task

Figures = dict[str, Tensor]
"""Scalars still on the device, under the names they are logged by. Reading one makes the host wait."""


@dataclass(frozen=True)
class StepConfig:
    seed: NonNegativeInt = 1234
    precision: Precision = "auto"
    micro_batch: PositiveInt | None = None
    micro_batch_frames: PositiveInt | None = 8192
    checkpointing: bool = False
    reconstruction_steps: NonNegativeInt = 0
    critic_warmup_steps: NonNegativeInt = 500
    freeze: tuple[str, ...] = ()
    ema: Fraction | None = None


class GANStep:
    """Owns everything that a step changes: networks, optimisers, loss scale and moving average."""

    def __init__(
        self,
        task: Task,
        families: dict[str, list[Critic]],
        config: StepConfig,
        loss: LossConfig,
        optimizer: OptimizerConfig,
        device: torch.device,
    ) -> None:
        self.config, self.loss, self.device = config, loss, device
        self.task = task.to(device)
        critics = {f"{name}{index}": each for name, family in families.items() for index, each in enumerate(family)}
        self.critics = list(critics.values())
        self.discriminators = nn.ModuleDict(critics).to(device)
        self.average = copy.deepcopy(task.generator).requires_grad_(False).eval() if config.ema else None
        self.precision = pick_precision(config.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.precision == "fp16")
        self.generator_optimizer = Optimizer([task.generator], optimizer, self.scaler)
        networks = [nn.ModuleList(family) for family in families.values()]
        self.critic_optimizer = Optimizer(networks, optimizer, self.scaler) if critics else None
        set_checkpointing(task, config.checkpointing)
        self.warm_up, self.new_weights = range(0), set[str]()
        self._frozen, self._warming = _weights_in(task.generator, config.freeze), False
        self._set_learners(False)

    def plan_warm_up(self, new_weights: Iterable[str]) -> None:
        """New critics first learn with no say in the generator, of which only the new weights move meanwhile."""
        first = self.config.reconstruction_steps
        self.warm_up, self.new_weights = range(first, first + self.config.critic_warmup_steps), set(new_weights)

    def __call__(self, batch: Any, step: int, rate: float) -> Figures:
        """Take the step that follows `step` earlier ones."""
        if self._warming != (step in self.warm_up):
            self._set_learners(step in self.warm_up)
        figures = self._update(batch, step, rate, adversarial=step >= self.config.reconstruction_steps, apply=True)
        self._update_average(step)
        return figures

    def rehearse(self, batch: Any) -> None:
        """Take all the memory that a step with critics would take on this batch, and change nothing."""
        buffers = [*self.task.buffers(), *self.discriminators.buffers()]
        values, scale = [buffer.clone() for buffer in buffers], self.scaler.state_dict()
        self._set_learners(False)
        self._update(batch, 0, 0, adversarial=True, apply=False)
        self.scaler.load_state_dict(scale)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)

    def _update(self, batch: Any, step: int, rate: float, adversarial: bool, apply: bool) -> Figures:
        """The critics' update, then the generator's."""
        parts = list(self.task.split(batch, self.config.micro_batch, self.config.micro_batch_frames))
        figures: Figures = defaultdict(lambda: torch.zeros((), device=self.device))
        healthy = torch.full((), apply, device=self.device)
        # A batch that fits is generated once. Micro-batches are generated twice, first without a graph.
        whole = self._generate(parts[0], (step, 0), scored=True) if len(parts) == 1 else None

        if adversarial and self.critic_optimizer:
            self._prepare_critics(learning=True)
            for index, part in enumerate(parts):
                with torch.no_grad():
                    real, fake, share, _ = whole or self._generate(part, (step, index), scored=False)
                    pair = torch.cat([real, fake])
                for critic in self.critics:
                    self._teach(critic, pair, share * critic.importance, figures)
            figures["grad_norm/discriminator"], healthy = self.critic_optimizer.update(rate, healthy & _finite(figures))
            self._prepare_critics(learning=False)

        for index, part in enumerate(parts):
            real, fake, share, losses = whole or self._generate(part, (step, index), scored=True)
            # The critics' gradients gather on a copy, so the generator's graph is walked only once.
            wave = fake.detach().requires_grad_()
            for critic in self.critics if adversarial and not self._warming else ():
                self._consult(critic, real, wave, share * critic.importance, figures)
            total = self._record(losses, figures)
            total = total if wave.grad is None else total + (fake * wave.grad).sum()
            if total.requires_grad:
                total.backward()
        if total.requires_grad:
            figures["grad_norm/generator"], healthy = self.generator_optimizer.update(rate, healthy & _finite(figures))

        figures["skipped"] = (~healthy).float()
        figures["loss_scale"] = self.scaler.scale(torch.ones((), device=self.device))
        self.scaler.update()
        return dict(figures)

    def _generate(self, part: Part, position: tuple[int, int], scored: bool) -> Generated:
        # Draws depend on the position alone: a second pass repeats them, and a checkpoint needs no generator state.
        torch.manual_seed(hash((self.config.seed, *position)) % 2**63)
        with self._autocast():
            return part(scored)

    def _teach(self, critic: Critic, pair: Tensor, share: float, figures: Figures) -> None:
        """Add to one critic's gradients, from real and generated clips in one batch. Its graph dies on return."""
        with self._autocast():
            real_scores, fake_scores = critic(pair).scores.chunk(2)
        loss = self.loss.miss(real_scores, real=True) + self.loss.miss(fake_scores, real=False)
        self._record({"discriminator": share * loss}, figures).backward()

    def _consult(self, critic: Critic, real: Tensor, wave: Tensor, share: float, figures: Figures) -> None:
        """Add one frozen critic's gradient to `wave.grad`. Its graph dies on return."""
        with self._autocast(), parametrize.cached():
            target, verdict = critic(real), critic(wave)  # nothing in the first call needs a gradient
        matching = feature_matching_loss(target.features, verdict.features)
        losses = {
            "adversarial": share * self.loss.adversarial * self.loss.miss(verdict.scores, real=True),
            "feature_matching": share * self.loss.feature_matching * matching,
        }
        del target, verdict  # or the backward pass could not free the feature maps as it goes
        self._record(losses, figures).backward()

    def _record(self, losses: dict[str, Tensor], figures: Figures) -> Tensor:
        """Add the losses to the figures, and return their sum at the loss scale."""
        for name, loss in losses.items():
            figures[f"loss/{name}"] += loss.detach()
        return self.scaler.scale(torch.stack(list(losses.values())).sum())

    def _set_learners(self, warming: bool) -> None:
        self._warming = warming
        for name, weight in self.task.generator.named_parameters():
            weight.requires_grad_(name not in self._frozen and (not warming or name in self.new_weights))

    def _prepare_critics(self, learning: bool) -> None:
        for critic in self.critics:
            critic.requires_grad_(learning).refresh()

    def _autocast(self) -> torch.autocast:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def _update_average(self, step: int) -> None:
        if self.average is not None and self.config.ema:
            decay = min(self.config.ema, (step + 1) / (step + 10))  # forget the random start quickly
            get_ema_multi_avg_fn(decay)(list(self.average.parameters()), self.generator_optimizer.parameters, None)

    @property
    def result(self) -> Generator | VITS:
        """The generator to listen to: the moving average where there is one."""
        return self.average or self.task.generator

    def _stateful(self) -> dict[str, Any]:
        parts = {
            "generator": self.task.generator,
            "average": self.average,
            "discriminators": self.discriminators,
            "generator_optimizer": self.generator_optimizer,
            "discriminator_optimizer": self.critic_optimizer,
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


def _finite(figures: Figures) -> Tensor:
    return torch.stack(list(figures.values())).isfinite().all()
