"""The `train` section of a recipe. docs/configuration.md describes its keys."""

from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt

from tenuto.gan.state import StepConfig


@dataclass(frozen=True)
class TrainConfig(StepConfig):
    steps: PositiveInt = 2_500_000
    batch_size: PositiveInt = 16
    log_every: PositiveInt = 100
    validate_every: PositiveInt = 1000
    save_every: PositiveInt = 5000
    keep_checkpoints: PositiveInt = 3
    max_skipped_steps: PositiveInt = 20
    reconstruction_steps: NonNegativeInt = 0  # schedule.py turns this and the next two into stages
    discriminator_warmup_steps: NonNegativeInt = 500
    rebuild_steps: PositiveInt = 1000
    estimate_memory: bool = True
    mos: bool | None = None
    score_sentences: bool = False
    whisper: str | None = None
    keep_discriminators: bool = False
