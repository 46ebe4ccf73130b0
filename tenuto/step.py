"""The one GAN step. Its update is upstream's; only the order of the work differs, to keep little alive."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tenuto.devices import Precision, autocast, is_out_of_memory, pick_precision, tuned
from tenuto.losses import LossConfig, feature_matching_loss
from tenuto.messages import RunError, TenutoError, nearest, warn
from tenuto.models.base import Generator, folded, set_checkpointing
from tenuto.models.discriminators.critic import Critic
from tenuto.models.vits.model import VITS
from tenuto.optimizer import Fraction, Optimizer, OptimizerConfig
from tenuto.portions import Plan
from tenuto.ranks import ALONE, Ranks
from tenuto.tasks import Generated, Part, Task

Figures = dict[str, Tensor]
"""Scalars still on the device, under the names they are logged by. Reading one makes the host wait."""


@dataclass(frozen=True)
class StepConfig:
    seed: NonNegativeInt = 1234
    precision: Precision = "auto"
    micro_batch: PositiveInt | None = None
    micro_batch_frames: PositiveInt | None = None
    checkpointing: bool | None = None
    compile: bool = False
    reconstruction_steps: NonNegativeInt = 0
    critic_warmup_steps: NonNegativeInt = 500
    freeze: tuple[str, ...] = ()
    ema: Fraction | None = None


class Work(NamedTuple):
    """What the two halves of a step share."""

    batch: Any
    step: int
    totals: Tensor  # of the batches of all ranks, by which each micro-batch divides its losses
    made: list[Generated]  # one for each micro-batch, once the critics have needed them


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
        ranks: Ranks = ALONE,
    ) -> None:
        self.task, self.config, self.loss, self.device, self.ranks = task, config, loss, device, ranks
        critics = {f"{name}{index}": each for name, family in families.items() for index, each in enumerate(family)}
        self.critics, self.discriminators = list(critics.values()), nn.ModuleDict(critics)
        if device.type != "cpu":
            nn.ModuleList([task, self.discriminators]).to(device)
        self.average = copy.deepcopy(task.generator).requires_grad_(False).eval() if config.ema else None
        self.precision = pick_precision(config.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.precision == "fp16")
        self.generator_optimizer = Optimizer([task.generator], optimizer, self.scaler)
        networks = [nn.ModuleList(family) for family in families.values()]
        self.critic_optimizer = Optimizer(networks, optimizer, self.scaler) if critics else None
        self.plan = Plan(config.micro_batch, config.micro_batch_frames, bool(config.checkpointing))
        self.warm_up, self.new_weights = range(0), set[str]()
        self._frozen, self._warming = _weights_in(task.generator, config.freeze), False
        self._set_learners(False)
        for network in (*task.networks, *self.critics) if config.compile else ():
            network.compile()

    def __call__(self, batch: Any, step: int, rate: float) -> Figures:
        """Take the step that follows `step` earlier ones."""
        if self._warming != (step in self.warm_up):
            self._set_learners(step in self.warm_up)
        figures = self._update(batch, step, rate, adversarial=step >= self.config.reconstruction_steps, apply=True)
        if self.average is not None and self.config.ema:
            decay = min(self.config.ema, (step + 1) / (step + 10))  # forget the random start quickly
            get_ema_multi_avg_fn(decay)(list(self.average.parameters()), self.generator_optimizer.parameters, None)
        return figures

    def _update(self, batch: Any, step: int, rate: float, adversarial: bool, apply: bool) -> Figures:
        """The critics' half, then the generator's."""
        work = Work(batch, step, self.task.count(batch), [])
        self.ranks.add_up([work.totals])
        figures: Figures = {}
        healthy = torch.full((), apply, device=self.device)
        critics = self.critics if adversarial else []

        if critics and self.critic_optimizer:
            self._prepare_critics(learning=True)
            figures |= self._gradients(self._of_critics, work, self.critic_optimizer)
            figures["grad_norm/discriminator"], healthy = self.critic_optimizer.update(rate, healthy & _finite(figures))
            self._prepare_critics(learning=False)

        half = partial(self._of_generator, [] if self._warming else critics)
        figures |= self._gradients(half, work, self.generator_optimizer)
        if any(weight.grad is not None for weight in self.generator_optimizer.parameters):
            figures["grad_norm/generator"], healthy = self.generator_optimizer.update(rate, healthy & _finite(figures))

        figures["skipped"] = (~healthy).float()
        figures["loss_scale"] = self.scaler.scale(torch.ones((), device=self.device))
        self.scaler.update()
        return figures

    def _of_critics(self, work: Work, figures: Figures) -> None:
        """One critic at a time sees real and generated clips in one batch. Each graph dies before the next is made."""
        made = self._sounds(work)
        for critic in self.critics:
            with folded(critic):
                for real, fake, share, _ in made:
                    with autocast(self.precision, self.device):
                        of_real, of_fake = critic(torch.cat([real, fake.detach()])).scores.chunk(2)
                    loss = self.loss.miss(of_real, real=True) + self.loss.miss(of_fake, real=False)
                    self._record({"discriminator": share * critic.importance * loss}, figures).backward()

    def _of_generator(self, critics: list[Critic], work: Work, figures: Figures) -> None:
        """The frozen critics' gradients gather on copies of the sound, so the generator's graph is walked once."""
        waves = [each.fake.detach().requires_grad_() for each in self._sounds(work)] if critics else []
        for critic in critics:
            with folded(critic):
                for (real, _, share, _), wave in zip(work.made, waves, strict=True):
                    self._record(self._judge(critic, real, wave, share * critic.importance), figures).backward()

        def learn(index: int, generated: Generated) -> None:
            total = self._record(generated.losses, figures)
            total = total + (generated.fake * waves[index].grad).sum() if waves else total
            if total.requires_grad:
                total.backward()

        if work.made and work.made[0].losses:
            return learn(0, work.made[0])
        with folded(self.task):
            for index, part in enumerate(self._parts(work)):
                learn(index, self._generate(part, work.step, index, scored=True))

    def _judge(self, critic: Critic, real: Tensor, wave: Tensor, share: Tensor) -> dict[str, Tensor]:
        with autocast(self.precision, self.device):
            target, verdict = critic(real), critic(wave)  # nothing in the first call needs a gradient
        matching = feature_matching_loss(target.features, verdict.features)
        return {
            "adversarial": share * self.loss.adversarial * self.loss.miss(verdict.scores, real=True),
            "feature_matching": share * self.loss.feature_matching * matching,
        }

    def _sounds(self, work: Work) -> list[Generated]:
        """A batch that fits is generated once, with its graph. Micro-batches are made without, and later again."""
        if not work.made:
            parts = self._parts(work)
            if len(parts) == 1:
                work.made.append(self._generate(parts[0], work.step, 0, scored=True))
            else:
                with torch.no_grad(), folded(self.task):
                    work.made.extend(self._generate(part, work.step, index, False) for index, part in enumerate(parts))
        return work.made

    def _parts(self, work: Work) -> list[Part]:
        set_checkpointing(self.task, self.plan.checkpointing)
        return list(self.task.split(work.batch, self.plan, work.totals))

    def _generate(self, part: Part, step: int, index: int, scored: bool) -> Generated:
        # Draws depend on the position alone: a second pass repeats them, and a checkpoint needs no generator state.
        torch.manual_seed(hash((self.config.seed, step, index * self.ranks.count + self.ranks.index)) % 2**63)
        with autocast(self.precision, self.device):
            return part(scored)

    def _record(self, losses: dict[str, Tensor], figures: Figures) -> Tensor:
        """Add the losses to the figures, and return their sum at the loss scale."""
        for name, loss in losses.items():
            figures[f"loss/{name}"] += loss.detach()
        return self.scaler.scale(torch.stack(list(losses.values())).sum())

    def _gradients(self, half: Callable[[Work, Figures], None], work: Work, optimizer: Optimizer) -> Figures:
        """Run one half, under leaner plans while memory runs out, and sum its gradients and figures over the ranks.

        A half changes no weight and talks to no other rank, so it can be taken again.
        """
        while True:
            figures: Figures = defaultdict(lambda: torch.zeros((), device=self.device))
            try:
                with tuned(self.precision, self.device, self.config.compile):
                    half(work, figures)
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
        self.ranks.add_up([*figures.values(), *(each.grad for each in optimizer.parameters if each.grad is not None)])
        return figures

    def rehearse(self, batch: Any) -> None:
        """Take all the memory that a step with critics would take on this batch, and change nothing."""
        buffers = [*self.task.buffers(), *self.discriminators.buffers()]
        values, scale, ranks = [buffer.clone() for buffer in buffers], self.scaler.state_dict(), self.ranks
        self.ranks = ALONE  # the others may have fewer batches to try
        self._set_learners(False)
        self._update(batch, 0, 0, adversarial=True, apply=False)
        self.ranks = ranks
        self.scaler.load_state_dict(scale)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)

    def plan_warm_up(self, new_weights: Iterable[str]) -> None:
        """New critics first learn with no say in the generator, of which only the new weights move meanwhile."""
        first = self.config.reconstruction_steps
        self.warm_up, self.new_weights = range(first, first + self.config.critic_warmup_steps), set(new_weights)

    def _set_learners(self, warming: bool) -> None:
        self._warming = warming
        for name, weight in self.task.generator.named_parameters():
            weight.requires_grad_(name not in self._frozen and (not warming or name in self.new_weights))

    def _prepare_critics(self, learning: bool) -> None:
        for critic in self.critics:
            critic.requires_grad_(learning).refresh()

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
