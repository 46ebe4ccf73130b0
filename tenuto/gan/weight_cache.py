"""Computing a network's normalised weights once for many forward passes. It saves time and changes no result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

WEIGHTS_PER_BACKWARD = 8  # few, so that the cached gradients are freed while the parameters' own are allocated


class _Cached(nn.Module):
    """Takes the place of a parametrization, and gives the weight that it computed."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight.detach().requires_grad_(weight.requires_grad)

    def forward(self) -> Tensor:
        return self.weight


@contextmanager
def cached_weights(network: nn.Module) -> Iterator[None]:
    """Apply weight norm and spectral norm once, and reuse the weights for all passes within the `with` block.

    The cached weights are detached, so several backward passes can accumulate gradients on them, which PyTorch's own
    `parametrize.cached()` does not allow. On exit, those gradients are backpropagated to the underlying parameters.
    """
    holders = [cast(nn.ModuleDict, layer.parametrizations) for layer in network.modules() if is_parametrized(layer)]
    norms = [(holder, name, norm) for holder in holders for name, norm in holder.items()]
    weights = [norm() for _, _, norm in norms]
    cached = [_Cached(weight) for weight in weights]
    try:
        for index, (holder, name, _) in enumerate(norms):
            holder[name] = cached[index]
        yield
    finally:
        for holder, name, norm in norms:
            holder[name] = norm
    while cached:
        popped = [(weights.pop(), cached.pop().weight.grad) for _ in range(min(WEIGHTS_PER_BACKWARD, len(cached)))]
        if pairs := [(weight, gradient) for weight, gradient in popped if gradient is not None]:
            torch.autograd.backward([weight for weight, _ in pairs], [gradient for _, gradient in pairs])
