"""AdamW (Loshchilov and Hutter, 2019; arXiv 1711.05101) with a learning rate schedule and gradient clipping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tenuto.gan.muon import MuonAdamW
from tenuto.runtime.distributed import Ranks

Fraction = Annotated[float, Field(ge=0, lt=1)]
Metrics = dict[str, Tensor]
"""Scalars under the names by which they are logged. They stay on the device, since reading one makes the host wait."""


@dataclass(frozen=True)
class OptimizerConfig:
    """Shared by the generator and the discriminators. The defaults are HiFi-GAN's."""

    learning_rate: PositiveFloat = 2e-4
    discriminator_lr_factor: PositiveFloat = 1.0  # multiplies the discriminators' learning rate
    muon: bool = False  # for the generator's weight matrices
    betas: tuple[Fraction, Fraction] = (0.8, 0.99)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.01
    weight_decay_on_biases: bool = True
    decay: Annotated[float, Field(gt=0, le=1)] = 0.999  # the factor of the learning rate's exponential decay
    decay_every: PositiveInt | None = 810  # in steps: an epoch of LJ Speech. None is an epoch of the run's own data
    decay_floor: Fraction = 0.0  # the exponential decay stops at this fraction of the learning rate
    cosine_steps: PositiveInt | None = None  # where a cosine decay reaches zero; a run cannot go beyond it
    warmup_steps: Annotated[int, Field(ge=0)] = 0  # of the learning rate
    clip_norm: PositiveFloat | None = None

    def lr_at(self, step: int, epoch: int) -> float:
        """The learning rate after `step` steps and `epoch` whole epochs."""
        decays = step // self.decay_every if self.decay_every else epoch
        cosine = (1 + math.cos(math.pi * step / self.cosine_steps)) / 2 if self.cosine_steps else 1
        warm_up = min(1, (step + 1) / (self.warmup_steps + 1))
        return self.learning_rate * max(self.decay**decays, self.decay_floor) * cosine * warm_up

    def half_life(self, steps_per_epoch: int) -> float:
        """The number of steps in which the exponential decay halves the learning rate."""
        return (self.decay_every or steps_per_epoch) * math.log(0.5, self.decay) if self.decay < 1 else math.inf


class Optimizer:
    def __init__(
        self,
        name: str,
        networks: Sequence[nn.Module],
        config: OptimizerConfig,
        scaler: torch.amp.GradScaler,
        lr_factor: float = 1.0,
    ) -> None:
        """`name` labels its metrics. The gradients of each of the `networks` are clipped by their own norm."""
        self.name, self.clip_norm, self.scaler, self._lr_factor = name, config.clip_norm, scaler, lr_factor
        self.networks = [list(network.parameters()) for network in networks]
        self.named = {name: weight for network in networks for name, weight in network.named_parameters()}
        self.parameters = list(self.named.values())
        self.enabled = True  # false in the dry run, a trial step that checks whether a batch fits in memory
        self.is_updating = False  # true after an error from within `update`
        self.updated: list[Tensor] = []  # the weights that had a gradient in the last update
        self.device = self.parameters[0].device
        self.fused = self.device.type in ("cpu", "cuda")
        by_decay: dict[float, list[Tensor]] = {}
        for key, weight in self.named.items():
            is_bias_or_gain = weight.ndim == 1 or key.endswith("original0")  # original0 is weight norm's gain
            decay = config.weight_decay if config.weight_decay_on_biases or not is_bias_or_gain else 0.0
            by_decay.setdefault(decay, []).append(weight)
        groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
        kind = MuonAdamW if config.muon else torch.optim.AdamW
        self.adamw = kind(groups, config.learning_rate, config.betas, config.epsilon, fused=self.fused)
        self._lr = torch.zeros((), device=self.device)

    def set_lr(self, lr: float) -> None:
        """On CUDA the learning rate is a tensor, so that a CUDA graph sees it change."""
        lr *= self._lr_factor
        settings = {"lr": self._lr.fill_(lr), "capturable": True} if self._lr.is_cuda else {"lr": lr}
        for group in self.adamw.param_groups:
            group.update(settings)

    def update(self, losses: Metrics, step_metrics: Metrics, ranks: Ranks) -> None:
        """Sum the gradients over the ranks, clip them, apply them and free them.

        `losses` are this rank's. Their sums over the ranks and the gradient norm are added to `step_metrics`. If any
        value in `step_metrics` is then NaN or infinite, the weights stay as they are.
        """
        self.is_updating = True
        gradients = [[weight.grad for weight in network if weight.grad is not None] for network in self.networks]
        self.updated = [weight for weight in self.parameters if weight.grad is not None]
        ranks.all_reduce([*losses.values(), *(gradient for each in gradients for gradient in each)])
        step_metrics |= losses
        if any(gradients):
            self.scaler.unscale_(self.adamw)
            norms = [_norm(each) if each else torch.zeros_like(self._lr) for each in gradients]
            if self.clip_norm:
                for network, norm in zip(self.networks, norms, strict=True):
                    nn.utils.clip_grads_with_norm_(network, self.clip_norm, norm)
            step_metrics[f"grad_norm/{self.name}"] = torch.linalg.vector_norm(torch.stack(norms))
            self._step_if(all_finite(step_metrics) & self.enabled)
        self.discard_gradients()

    def discard_gradients(self) -> None:
        self.adamw.zero_grad(set_to_none=True)
        self.is_updating = False

    def _step_if(self, condition: Tensor) -> None:
        if self.fused:
            # The fused kernel reads this flag on the device, so the host need not wait. GradScaler does the same.
            self.adamw.found_inf = (~condition).float()  # type: ignore[attr-defined]
        if self.fused or condition:
            self.adamw.step()

    def state_dict(self) -> dict[str, Any]:
        """Only Adam's moments, by the name of their parameter. The settings always come from the config."""
        return {name: self.adamw.state[weight] for name, weight in self.named.items() if weight in self.adamw.state}

    def load_state_dict(self, moments: dict[str, Any]) -> None:
        grouped = (weight for group in self.adamw.param_groups for weight in group["params"])
        indices = {weight: index for index, weight in enumerate(grouped)}
        state = {indices[self.named[name]]: values for name, values in moments.items()}
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": state})


def all_finite(metrics: Metrics) -> Tensor:
    return torch.stack(list(metrics.values())).isfinite().all()


def _norm(gradients: list[Tensor]) -> Tensor:
    # The CPU's norm of a large tensor has a relative error of about 1e-4, so take the norm of the norms of its rows.
    if gradients[0].is_cpu:
        gradients = [torch.linalg.vector_norm(each.reshape(*each.shape[:1], -1), dim=-1) for each in gradients]
    return nn.utils.get_total_norm(gradients)
