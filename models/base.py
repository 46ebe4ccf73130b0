"""What all generators share."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Generator(nn.Module):
    """Log-mel (B, C, F) -> waveform (B, T), in fp32 even under autocast."""

    context: int
    """Frames on each side that can change a frame's samples. Chunked inference is exact because of it."""


class Block(nn.Module):
    """A unit of gradient checkpointing. Subclasses define `compute` in place of `forward`."""

    checkpointing = False

    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if self.checkpointing and x.requires_grad:
            recomputed: Tensor = checkpoint(self.compute, x, use_reentrant=False)
            return recomputed
        return self.compute(x)


def set_checkpointing(model: nn.Module, enabled: bool) -> None:
    for module in model.modules():
        if isinstance(module, Block):
            module.checkpointing = enabled
