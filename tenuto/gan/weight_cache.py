"""Preparing a network's weights once for many forward passes. It saves time and changes no result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from tenuto.runtime.multi_tensor import cast_all

AUTOCAST_LAYERS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.Linear)
WEIGHTS_PER_BACKWARD = 8  # few, so that the cached gradients are freed while the parameters' own are allocated


@contextmanager
def cached_weights(network: nn.Module, half: torch.dtype | None = None) -> Iterator[None]:
    """Apply weight norm and spectral norm once, and reuse the weights for all passes within the `with` block.

    The cached weights are detached, so several backward passes can accumulate gradients on them, which PyTorch's own
    `parametrize.cached()` does not allow. On exit, those gradients are backpropagated to the underlying parameters.
    With `half`, the weights are also cast to that type in a few kernels, where autocast would launch one for each.
    """
    norms = [module for module in network.modules() if isinstance(module, ParametrizationList)]
    weights = [norm() for norm in norms]
    cached = [weight.detach().requires_grad_(weight.requires_grad) for weight in weights]
    with ExitStack() as undo:
        for index, norm in enumerate(norms):
            vars(norm)["forward"] = lambda index=index: cached[index]  # hides the method that computes the weight
            undo.callback(vars(norm).pop, "forward")
        if half:
            _cast_layers(network, half, undo)
        yield
    while cached:
        popped = [(weights.pop(), cached.pop().grad) for _ in range(min(WEIGHTS_PER_BACKWARD, len(cached)))]
        if pairs := [(weight, gradient) for weight, gradient in popped if gradient is not None]:
            torch.autograd.backward([weight for weight, _ in pairs], [gradient for _, gradient in pairs])


def _cast_layers(network: nn.Module, half: torch.dtype, undo: ExitStack) -> None:
    """Give each layer its weights in half precision whenever it is called under autocast, and in fp32 otherwise."""
    layers = [module for module in network.modules() if isinstance(module, AUTOCAST_LAYERS)]
    names = {layer: ["weight"] if layer.bias is None else ["weight", "bias"] for layer in layers}
    halves = iter(cast_all([getattr(layer, name) for layer in layers for name in names[layer]], half))
    for layer in layers:
        versions = {name: (getattr(layer, name), next(halves)) for name in names[layer]}
        undo.enter_context(layer.register_forward_pre_hook(partial(_choose_precision, versions)))
        for name in versions:
            undo.callback(vars(layer).pop, name, None)


def _choose_precision(versions: dict[str, tuple[Tensor, Tensor]], layer: nn.Module, _: Any) -> None:
    for name, (full, half) in versions.items():
        weight = half if torch.is_autocast_enabled(full.device.type) else full
        if is_parametrized(layer, name):
            vars(layer.get_submodule(f"parametrizations.{name}"))["forward"] = lambda weight=weight: weight
        else:
            vars(layer)[name] = weight  # Python looks here before nn.Module looks among its parameters
