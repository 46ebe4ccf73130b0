"""An adversarial objective of your own. Train with `--plugin examples/relativistic.py loss.objective=relativistic`."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn.functional import softplus

from tenuto.losses import Objective


@dataclass(frozen=True)
class Relativistic(Objective):
    """Each generated logit competes with the real one at the same place (Jolicoeur-Martineau; arXiv 1807.00734)."""

    kind: Literal["relativistic"] = "relativistic"

    def discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(fake - real).mean()

    def generator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return softplus(real - fake).mean()
