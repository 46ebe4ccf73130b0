"""Muon (Jordan et al., 2024; kellerjordan.github.io/posts/muon) for the weight matrices, and AdamW for the rest.

torch.optim.Muon is not used. It needs PyTorch 2.9, takes no convolutions, and works in bf16, which most CPUs lack.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
MIN_SIDE = 16  # a narrower matrix, such as a depthwise convolution, is left to AdamW
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5
ADAM_RMS = 0.2  # updates are scaled to AdamW's usual size, so both share a learning rate (arXiv 2502.16982)


class MuonAdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and min(weight.flatten(1).shape) >= MIN_SIDE:
                    self._update(weight, group["lr"], group["weight_decay"])
                    weight.grad = None  # so that AdamW leaves it out
        super().step()

    def _update(self, weight: Tensor, lr: float | Tensor, weight_decay: float) -> None:
        """Like the fused AdamW, this changes nothing if `found_inf` is set, and does not read that flag on the host."""
        assert weight.grad is not None
        applies, state = 1 - getattr(self, "found_inf", weight.new_zeros(())), self.state[weight]
        if not state:  # AdamW's load_state_dict expects a step in every state
            state |= {"step": weight.new_zeros(()), "momentum": torch.zeros_like(weight)}
        gradient = weight.grad.where(applies > 0, 0)
        state["momentum"].lerp_(gradient, (1 - MOMENTUM) * applies)
        update = orthogonalise(gradient.lerp(state["momentum"], MOMENTUM).flatten(1))  # Nesterov momentum
        update = ADAM_RMS * max(update.shape) ** 0.5 * update.reshape_as(weight) + weight_decay * weight
        weight -= lr * applies * update


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1, by a Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
