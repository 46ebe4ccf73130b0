"""Every key that decides what trains at a step becomes a stage here."""

import sys
from collections.abc import Sequence

from tenuto.config.stages import VOCODER_LOSSES, Loss, Stage, StageConfig
from tenuto.config.train import TrainConfig
from tenuto.gan.state import EVERYTHING
from tenuto.models.voice import ModelConfig, VoiceConfig, VoiceModel

DISTILLATION_CLIPS, DISTILLATION_LR = 2, 1e-3
ENDLESS = sys.maxsize  # where a stage without a length ends


def schedule(
    written: dict[str, StageConfig],
    train: TrainConfig,
    losses: tuple[Loss, ...],
    has_discriminators: bool,
    new_weights: Sequence[str],
    warm_up: bool,
) -> list[Stage]:
    """The `written` stages, or else those that the other keys imply. `losses` are the model's own."""
    configs = dict(written)
    if not written:
        if steps := train.reconstruction_steps:
            configs["reconstruction"] = StageConfig(steps=steps, parts=(EVERYTHING,), losses=losses)
        if warm_up and (steps := train.discriminator_warmup_steps):
            configs["warm-up"] = StageConfig(steps=steps, parts=tuple(new_weights), losses=(*losses, "discriminator"))
        if has_discriminators:
            losses += ("adversarial",)
        configs["training"] = StageConfig(parts=(EVERYTHING,), losses=losses)
    stages, start = [] if replaces_posterior(written) else _distillation(train.rebuild_steps, new_weights), 0
    for name, stage in configs.items():
        stop = start + stage.steps if stage.steps else ENDLESS
        stages.append(Stage(name, range(start, stop), stage, train.freeze))
        start = stop
    return stages


def replaces_posterior(written: dict[str, StageConfig]) -> bool:
    """A stage with the posterior loss trains a new posterior encoder, of the size that the recipe gives."""
    return any("posterior" in stage.losses for stage in written.values())


def _distillation(most: int, new_weights: Sequence[str]) -> list[Stage]:
    """A voice's ONNX file lacks the layers that only training uses. These stages distil them from its own speech.

    They complete the base before step 0. So their steps are negative, and do not count towards train.steps.
    """
    if "posterior.input.bias" not in new_weights:
        return []
    missing = [name for name in new_weights if name.startswith(VoiceModel.TRAINING_ONLY)]
    lengths: dict[Loss, int] = {"duration": most // 4 + 1, "posterior": most}  # from the last stage to the first
    stages, stop = list[Stage](), 0
    for loss, steps in lengths.items():
        if parts := tuple(name for name in missing if name.startswith(loss)):
            stage = StageConfig(steps=steps, parts=parts, losses=(loss,), learning_rate=DISTILLATION_LR, data="base")
            stages.insert(0, Stage(f"{loss} distillation", range(stop - steps, stop), stage, clips=DISTILLATION_CLIPS))
            stop -= steps
    return stages


def check_written_stages(
    stages: dict[str, StageConfig], train: TrainConfig, model: ModelConfig, has_discriminators: bool
) -> None:
    last = list(stages)[-1]
    for key in ("reconstruction_steps", "discriminator_warmup_steps"):
        if getattr(train, key) not in (0, getattr(type(train), key)):
            raise ValueError(f"train.{key} would be ignored, since the stages say what is trained. Set it to 0")
    if any(stage.phase.train_discriminators for stage in stages.values()) != has_discriminators:
        raise ValueError("give both discriminators and a stage with the adversarial loss, or neither")
    if stages[last].control:
        raise ValueError(f"stages.{last} is a control, so another stage must follow it")
    for name, stage in stages.items():
        if not stage.steps and name != last:
            raise ValueError(f"stages.{name}.steps is missing. Only the last stage may leave it out")
        if getattr(model, "latent", None) == "mel" and {"posterior", "rate"} & set(stage.losses):
            raise ValueError(f"stages.{name} needs model.latent=learnt, for its {stage.losses[0]} loss")
        if not isinstance(model, VoiceConfig) and (
            stage.data == "base" or not set(stage.losses) <= set(VOCODER_LOSSES)
        ):
            raise ValueError(f"stages.{name} is for a voice. A vocoder has recordings and {', '.join(VOCODER_LOSSES)}")
