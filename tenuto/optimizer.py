"""AdamW with a schedule, clipping, and a guard against non-finite steps that never waits for the device."""

import math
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
    decay: Annotated[float, Field(gt=0, le=1)] = 0.999
    decay_every: PositiveInt | None = None
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    clip_norm: PositiveFloat | None = None

    def rate(self, step: int, epoch: int) -> float:
        """The learning rate after `step` steps and `epoch` whole epochs."""
        decays = step // self.decay_every if self.decay_every else epoch
        return self.learning_rate * self.decay**decays * min(1, (step + 1) / (self.warmup_steps + 1))

    def half_life(self, steps_per_epoch: int) -> float:
        """The steps in which the rate halves."""
        return (self.decay_every or steps_per_epoch) * math.log(0.5, self.decay) if self.decay < 1 else math.inf


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimizerConfig, scaler: torch.amp.GradScaler) -> None:
        self.parameters = list(model.parameters())
        self.clip_norm, self.scaler = config.clip_norm, scaler
        self.fused = self.parameters[0].device.type in ("cpu", "cuda")
        self.adamw = torch.optim.AdamW(
            self.parameters, config.learning_rate, config.betas, config.epsilon, config.weight_decay, fused=self.fused
        )

    def update(self, rate: float, healthy: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the gradients if `healthy` holds and they are finite, then release them.

        Returns their norm before clipping, and whether they were applied.
        """
        self.scaler.unscale_(self.adamw)
        norm = _norm([weight.grad for weight in self.parameters if weight.grad is not None])
        if self.clip_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip_norm, norm)
        healthy = healthy & norm.isfinite()
        self.adamw.param_groups[0]["lr"] = rate
        if self.fused:
            # The fused kernel reads this flag on the device. It is how GradScaler skips a step, too.
            self.adamw.found_inf = (~healthy).float()  # type: ignore[attr-defined]
        if self.fused or healthy:
            self.adamw.step()
        self.adamw.zero_grad(set_to_none=True)
        return norm, healthy

    def state_dict(self) -> dict[int, Any]:
        """The moments alone, by parameter position. The settings always come from the config."""
        moments: dict[int, Any] = self.adamw.state_dict()["state"]
        return moments

    def load_state_dict(self, moments: dict[int, Any]) -> None:
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": moments})


def _norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cpu:  # the CPU kernel drifts by parts in 10,000 over a large tensor, so go by rows
        gradients = [torch.linalg.vector_norm(gradient.reshape(len(gradient), -1), dim=1) for gradient in gradients]
    return nn.utils.get_total_norm(gradients)
