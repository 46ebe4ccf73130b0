"""What all critics share."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import leaky_relu


class Verdict(NamedTuple):
    scores: Tensor  # (B, positions)
    features: list[Tensor]


class Critic(nn.Module):
    """Waveform (B, T) -> Verdict, through a stack of convolutions over some view of the sound."""

    slope = 0.1
    matched = slice(None)  # of the layers' outputs and the scores, those that feature matching compares
    importance = 1.0  # multiplies every loss that this critic takes part in

    def __init__(self, layers: list[nn.Module], output: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.output = output

    def view(self, wave: Tensor) -> Tensor:
        raise NotImplementedError

    def refresh(self) -> None:
        """Update any state that follows the weights. A forward pass must not: their number depends on the plan."""

    def forward(self, wave: Tensor) -> Verdict:
        features = activations(self.layers, self.view(wave), self.slope)
        scores = self.output(features[-1])
        return Verdict(scores.flatten(1), [*features, scores][self.matched])


def activations(layers: nn.Module, x: Tensor, slope: float) -> list[Tensor]:
    return [x := leaky_relu(layer(x), slope, inplace=True) for layer in layers.children()]


def narrow(channels: int, width: float, multiple: int = 1) -> int:
    return multiple * max(1, round(channels * width / multiple))


@dataclass(frozen=True)
class Family:
    """The config of one discriminator."""

    width: PositiveFloat = 1.0
    weight: PositiveFloat = 1.0

    def check(self, sample_rate: int, segment: int) -> None:
        """Raise a ValueError that begins with the name of the key at fault."""

    def build(self, sample_rate: int) -> list[Critic]:
        raise NotImplementedError
