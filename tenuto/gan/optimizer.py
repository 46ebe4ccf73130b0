"""AdamW with a schedule, clipping, and a guard against non-finite steps that never waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

Fraction = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class OptimizerConfig:
    """Shared by the generator and the discriminators. The defaults are HiFi-GAN's."""

    learning_rate: PositiveFloat = 2e-4
    betas: tuple[Fraction, Fraction] = (0.8, 0.99)
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.01
    weight_decay_on_biases: bool = True
    decay: Annotated[float, Field(gt=0, le=1)] = 0.999
    decay_every: PositiveInt | None = None
    cosine_steps: PositiveInt | None = None
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    clip_norm: PositiveFloat | None = None

    def lr_at(self, step: int, epoch: int) -> float:
        """The learning rate after `step` steps and `epoch` whole epochs."""
        decays = step // self.decay_every if self.decay_every else epoch
        cosine = (1 + math.cos(math.pi * step / self.cosine_steps)) / 2 if self.cosine_steps else 1
        return self.learning_rate * self.decay**decays * cosine * min(1, (step + 1) / (self.warmup_steps + 1))

    def half_life(self, steps_per_epoch: int) -> float:
        """The steps in which the exponential decay halves the rate."""
        return (self.decay_every or steps_per_epoch) * math.log(0.5, self.decay) if self.decay < 1 else math.inf


class Optimizer:
    def __init__(self, networks: Sequence[nn.Module], config: OptimizerConfig, scaler: torch.amp.GradScaler) -> None:
        """Each network is clipped by its own norm."""
        self.networks = [list(network.parameters()) for network in networks]
        self.parameters = [weight for network in self.networks for weight in network]
        self.clip_norm, self.scaler = config.clip_norm, scaler
        self.fused = self.parameters[0].device.type in ("cpu", "cuda")
        decays: dict[float, list[Tensor]] = {}
        for name, weight in nn.ModuleList(networks).named_parameters():
            spared = not config.weight_decay_on_biases and (weight.ndim == 1 or name.endswith("original0"))  # a gain
            decays.setdefault(0.0 if spared else config.weight_decay, []).append(weight)
        groups = [{"params": weights, "weight_decay": decay} for decay, weights in decays.items()]
        self.adamw = torch.optim.AdamW(groups, config.learning_rate, config.betas, config.epsilon, fused=self.fused)

    def update(self, rate: float, is_finite: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the gradients if `healthy` holds and they are finite, then release them.

        Returns their norm before clipping, and whether they were applied.
        """
        self.scaler.unscale_(self.adamw)
        norms = [_norm([weight.grad for weight in network if weight.grad is not None]) for network in self.networks]
        if self.clip_norm:
            for network, norm in zip(self.networks, norms, strict=True):
                nn.utils.clip_grads_with_norm_(network, self.clip_norm, norm)
        norm = torch.linalg.vector_norm(torch.stack(norms))
        is_finite = is_finite & norm.isfinite()
        for group in self.adamw.param_groups:
            group["lr"] = rate
        if self.fused:
            # The fused kernel reads this flag on the device. It is how GradScaler skips a step, too.
            self.adamw.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        if self.fused or is_finite:
            self.adamw.step()
        self.adamw.zero_grad(set_to_none=True)
        return norm, is_finite

    def state_dict(self) -> dict[int, Any]:
        """The moments alone, by parameter position. The settings always come from the config."""
        state = self.adamw.state
        return {position: state[weight] for position, weight in enumerate(self.parameters) if weight in state}

    def load_state_dict(self, moments: dict[int, Any]) -> None:
        grouped = (weight for group in self.adamw.param_groups for weight in group["params"])
        places = {weight: place for place, weight in enumerate(grouped)}
        state = {places[self.parameters[position]]: values for position, values in moments.items()}
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": state})


def _norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cpu:  # the CPU kernel drifts by parts in 10,000 over a large tensor, so go by rows
        gradients = [torch.linalg.vector_norm(gradient.reshape(len(gradient), -1), dim=1) for gradient in gradients]
    return nn.utils.get_total_norm(gradients)
