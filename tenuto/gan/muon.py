"""Muon (Jordan et al., 2024; kellerjordan.github.io/posts/muon) for the weight matrices, and AdamW for the rest.

torch.optim.Muon is not used. It needs PyTorch 2.9, takes no convolutions, and works in bf16, which most CPUs lack.
Unlike the authors' advice, output layers and 2-D gains take Muon too. Giving those to AdamW made no clear difference.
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
            matrices = [each for each in group["params"] if each.grad is not None and each.ndim > 1]
            for shape in {each.shape for each in matrices if min(each.flatten(1).shape) >= MIN_SIDE}:
                self._update([each for each in matrices if each.shape == shape], group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Any], lr: float | Tensor, weight_decay: float) -> None:
        """Update weights of one shape together. As in the fused AdamW, `found_inf` cancels that on the device."""
        applies = 1 - getattr(self, "found_inf", weights[0].new_zeros(()))
        gradient = torch.stack([weight.grad for weight in weights]).where(applies > 0, 0)
        for weight in weights:
            weight.grad = None  # so that AdamW leaves it out
            if not self.state[weight]:  # AdamW's load_state_dict expects a step in every state
                self.state[weight] = {"step": weight.new_zeros(()), "momentum": torch.zeros_like(weight)}
        momenta = [self.state[weight]["momentum"] for weight in weights]
        momentum = torch.stack(momenta).lerp_(gradient, (1 - MOMENTUM) * applies)
        torch._foreach_copy_(momenta, momentum.unbind())
        update = orthogonalise(gradient.lerp_(momentum, MOMENTUM).flatten(2))  # Nesterov momentum
        update = ADAM_RMS * max(update.shape[1:]) ** 0.5 * update.reshape_as(gradient)
        torch._foreach_sub_(weights, (lr * applies * (update + weight_decay * torch.stack(weights))).unbind())


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring all singular values of each matrix (N, rows, columns) near 1, by a Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    matrices = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
