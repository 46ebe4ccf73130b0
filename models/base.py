"""What all networks share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.checkpoint import checkpoint


class Generator(nn.Module):
    """Log-mel (B, C, F) -> waveform (B, T), in fp32 even under autocast."""

    context: int
    """Frames on each side that can change a frame's samples. Chunked inference is exact because of it."""

    postprocess = False
    """True once loaded. Only then may it add steps that would hide its errors from training and validation."""

    def forward_with_losses(self, mel: Tensor, real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The pass for training: the waveform, and any weighted losses of the generator's own against `real`."""
        return self(mel), {}


class CheckpointedBlock(nn.Module):
    """A unit of gradient checkpointing. Subclasses define `compute` in place of `forward`."""

    checkpointing = False
    _forward: Callable[..., Tensor]

    def forward(self, *inputs: Tensor | float | None) -> Tensor:
        if self.checkpointing and torch.is_grad_enabled():
            recomputed: Tensor = checkpoint(self._forward, *inputs, use_reentrant=False)
            return recomputed
        return self._forward(*inputs)


def set_checkpointing(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, CheckpointedBlock):
            module.checkpointing = enabled


def stored_buffers(network: nn.Module) -> list[Tensor]:
    """The buffers that checkpoints hold, such as batch norm's statistics. The others are constants."""
    return [each for each in network.state_dict(keep_vars=True).values() if not isinstance(each, nn.Parameter)]


@contextmanager
def cached_weight_norm(network: nn.Module) -> Iterator[None]:
    """Compute each normed weight once for all passes in the block. What they gave it is carried back at the end."""
    norms = [module for module in network.modules() if isinstance(module, ParametrizationList)]
    weights = [norm() for norm in norms]
    leaves = [weight.detach().requires_grad_(weight.requires_grad) for weight in weights]
    for norm, leaf in zip(norms, leaves, strict=True):
        vars(norm)["forward"] = lambda leaf=leaf: leaf
    try:
        yield
    finally:
        for norm in norms:
            del vars(norm)["forward"]
    while leaves:  # one by one, so that the two sets of gradients are never both whole
        if (gradient := leaves.pop().grad) is not None:
            weights[-1].backward(gradient)
        weights.pop()


class Block(CheckpointedBlock):
    """A CheckpointedBlock whose subclasses define `compute`. Models written for format version 1 use this name."""

    compute: Callable[..., Tensor]

    def _forward(self, *inputs: Any) -> Tensor:
        return self.compute(*inputs)
