"""The interface of a generator, and gradient checkpointing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Generator(nn.Module):
    """A vocoder: log-mel spectrogram (B, C, F) -> waveform (B, T). The waveform is in fp32, even under autocast."""

    context: int
    """The one-sided receptive field in frames. Inference adds it to both sides of a chunk, and so is exact."""

    postprocess = False
    """Whether to apply post-processing, if the generator has any. It is off in training and validation."""

    def forward_with_losses(self, mel: Tensor, real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The forward pass in training. Override it to add weighted losses on internal outputs, as APNet does."""
        return self(mel), {}


class CheckpointedBlock(nn.Module):
    """A unit of gradient checkpointing (Chen et al., 2016; arXiv 1604.06174). Subclasses define `_forward`.

    When the memory plan turns checkpointing on, the block keeps only its inputs and runs again in the backward pass.
    """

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


def stored_buffers(network: nn.Module) -> list[str]:
    """The names of the buffers that checkpoints hold, such as batch norm's statistics. The others are constants."""
    stored = network.state_dict()
    return [name for name, _ in network.named_buffers() if name in stored]
