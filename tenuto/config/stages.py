"""A run's schedule is a list of stages. Each says which weights train, on which losses and data, and at what rate.

A recipe either writes its stages, or implies them by keys such as `train.reconstruction_steps`. schedule.py turns
both into one list, and training/stages.py follows it.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from tenuto.gan.state import Phase

# "adversarial" trains the discriminators, and the generator against them. "discriminator" trains only the former.
Loss = Literal["posterior", "kl", "duration", "rate", "mel", "adversarial", "discriminator"]
VOCODER_LOSSES = ("mel", "adversarial", "discriminator")
WARMUP = 0.05  # the fraction of a stage over which its own learning rate rises


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    steps: PositiveInt | None = None  # None is for the last stage, which then lasts until train.steps
    parts: tuple[str, ...]  # the submodules or weights that are trained
    losses: tuple[Loss, ...]
    learning_rate: PositiveFloat | None = None  # None follows the optimizer section
    data: Literal["recordings", "base"] = "recordings"  # or speech that the base makes from their transcripts
    control: bool = False  # its change of the weights is undone, and then subtracted from that of the next stage
    # At its end, each of these submodules keeps only this fraction of its difference from the base.
    blend: dict[str, Annotated[float, Field(ge=0, le=1)]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.losses or not (self.parts or self.phase.train_discriminators):
            raise ValueError("a stage needs losses, and parts to train unless it only warms up the discriminators")
        if {"posterior", "rate"} & set(self.losses) and len(self.losses) > 1:
            raise ValueError("the posterior loss and the rate loss each need a stage to themselves")
        if "posterior" in self.losses and self.data != "base":
            raise ValueError("the posterior loss needs `data: base`, whose latents are known")
        if not self.steps and (self.learning_rate or self.blend):
            raise ValueError("a stage with a learning_rate or a blend needs steps, since both depend on its end")

    @property
    def phase(self) -> Phase:
        adversarial = "adversarial" in self.losses
        return Phase(adversarial or "discriminator" in self.losses, adversarial and bool(self.parts))

    @property
    def needs_base(self) -> bool:
        return self.data == "base" or self.control or bool(self.blend)


class Stage(NamedTuple):
    name: str
    steps: range  # its place in the run
    config: StageConfig
    frozen: tuple[str, ...] = ()  # submodules that do not train, although they lie within its parts
    clips: int | None = None  # the most clips of each batch that it uses

    def lr_at(self, step: int) -> float | None:
        """Its own learning rate, if it has one: a short linear rise, and a linear fall to zero."""
        done, total = step - self.steps.start, len(self.steps)
        peak = self.config.learning_rate
        return peak and peak * min((done + 1) / (WARMUP * total), 1 - done / total)
