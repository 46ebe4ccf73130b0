"""What all critics share."""

from collections.abc import ItemsView, ValuesView
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import leaky_relu


class DiscriminatorOutput(NamedTuple):
    logits: Tensor  # (B, positions)
    features: list[Tensor]


class Discriminator(nn.Module):
    """Waveform (B, T) -> Verdict, through a stack of convolutions over some view of the sound."""

    slope = 0.1
    matched = slice(None)  # of the layers' outputs and the scores, those that feature matching compares
    loss_weight = 1.0  # multiplies every loss that this critic takes part in

    def __init__(self, layers: list[nn.Module], output: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.output = output

    def preprocess(self, wave: Tensor) -> Tensor:
        raise NotImplementedError

    def update_spectral_norm(self) -> None:
        """Update any state that follows the weights. A forward pass must not: their number depends on the plan."""

    def forward(self, wave: Tensor) -> DiscriminatorOutput:
        features = activations(self.layers, self.preprocess(wave), self.slope)
        logits = self.output(features[-1])
        return DiscriminatorOutput(logits.flatten(1), [*features, logits][self.matched])


class Discriminators(nn.ModuleDict):
    """All sub-discriminators of a run, under names such as mpd0."""

    def __init__(self, groups: dict[str, list[Discriminator]]) -> None:
        super().__init__({f"{name}{index}": each for name in groups for index, each in enumerate(groups[name])})

    def update_spectral_norm(self) -> None:
        for discriminator in self.values():
            discriminator.update_spectral_norm()

    if TYPE_CHECKING:

        def values(self) -> ValuesView[Discriminator]: ...
        def items(self) -> ItemsView[str, Discriminator]: ...


def activations(layers: nn.Module, x: Tensor, slope: float) -> list[Tensor]:
    return [x := leaky_relu(layer(x), slope, inplace=True) for layer in layers.children()]


def narrow(channels: int, width: float, multiple: int = 1) -> int:
    return multiple * max(1, round(channels * width / multiple))


@dataclass(frozen=True)
class DiscriminatorConfig:
    """The config of one discriminator."""

    width: PositiveFloat = 1.0
    weight: PositiveFloat = 1.0

    def check(self, sample_rate: int, segment: int) -> None:
        """Raise a ValueError that begins with the name of the key at fault."""

    def build(self, sample_rate: int) -> list[Discriminator]:
        raise NotImplementedError
