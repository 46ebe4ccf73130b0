"""Following a run's stages (config/stages.py): what trains at each step, on which data and at what learning rate."""

from collections.abc import Iterable
from typing import Any

from tenuto.config.stages import Stage
from tenuto.gan.optimizer import OptimizerConfig
from tenuto.gan.state import weights_within
from tenuto.runtime.messages import note, plural, warn
from tenuto.speedups.gan import FastGAN
from tenuto.staging.hook import Staging


class StageFollower:
    def __init__(
        self, gan: FastGAN, stages: list[Stage], optimizer: OptimizerConfig, staging: Staging | None = None
    ) -> None:
        self.gan, self.stages, self.optimizer, self.staging = gan, stages, optimizer, staging
        self._stage: Stage | None = None
        self._is_new = False  # whether the stage has taken no step in this process
        for stage in stages:  # a misspelt part is refused before the first step
            weights_within(gan.task.generator, stage.config.parts, f"stages.{stage.name}.parts")
            weights_within(gan.task.generator, stage.config.blend, f"stages.{stage.name}.blend")

    def stage_at(self, step: int) -> Stage:
        return next(stage for stage in self.stages if step < stage.steps.stop)

    def lr_at(self, step: int, epoch: int) -> float:
        return self.stage_at(step).lr_at(step) or self.optimizer.lr_at(step, epoch)

    def validates_at(self, step: int, interval: int) -> bool:
        """Validate at the interval, and where a stage's own learning rate has fallen to zero."""
        stage = self.stage_at(step - 1)  # that of the step that was just taken
        is_due = step % interval == 0 or (step == stage.steps.stop and stage.config.learning_rate is not None)
        return step == 0 or (is_due and stage.config.data == "recordings")

    def before_step(self, batch: Any, step: int) -> Any:
        """Enter the step's stage, and return the batch to train on. `step` is the number of steps taken so far."""
        stage = self.stage_at(step)
        self._is_new = stage is not self._stage
        if self._is_new:
            self._enter(stage, step)
        return self.staging.batch(batch, stage, step) if self.staging else batch

    def after_step(self, step: int) -> None:
        stage = self.stage_at(step)
        if self._is_new:
            self._warn_of_idle_parts(stage)
        if self.staging and step + 1 == stage.steps.stop:
            self.staging.end(stage)

    def _enter(self, stage: Stage, step: int) -> None:
        gan, config, number = self.gan, stage.config, self.stages.index(stage)
        self._stage = stage
        gan.select(config.parts, config.losses, config.phase, stage.frozen)
        if gan.graphs:
            gan.graphs.forget()
        if step == stage.steps.start and any(self.stage_at(each).config.learning_rate for each in (step - 1, step)):
            gan.generator_optimizer.adamw.state.clear()  # a stage with its own learning rate has its own moments
        if self.staging and not self.staging.begin(stage, step, self.stages[number:]):
            self.staging = None
        if len(self.stages) > 1 and gan.ranks.is_main:
            steps = plural(stage.steps.stop - step, "step") if config.steps else "the remaining steps"
            parts = ", ".join(dict.fromkeys(part.split(".")[0] for part in config.parts)) or "the discriminators"
            data = "the base's own speech" if config.data == "base" else "the recordings"
            note(f"Stage {number + 1} of {len(self.stages)}, {stage.name}: {steps}, training {parts} on {data}.")

    def _warn_of_idle_parts(self, stage: Stage) -> None:
        """Only a step shows which weights a stage's losses reach."""
        generator, updated = self.gan.task.generator, set(self.gan.generator_optimizer.updated)
        reached = {name for name, weight in generator.named_parameters() if weight in updated}
        parts = [part for part in stage.config.parts if part not in generator.state_dict()]
        idle = [part for part in parts if not reached & weights_within(generator, [part], stage.name)]
        if idle and self.gan.ranks.is_main:
            warn(
                f"stages.{stage.name} does not change {', '.join(idle)}: it is frozen, or none of the stage's losses "
                f"({', '.join(stage.config.losses)}) depends on it. Change the stage's parts or its losses."
            )

    def dry_run(self, batches: Iterable[Any], step: int) -> None:
        """Check that these batches fit in memory when everything trains."""
        moments = self.gan.generator_optimizer.adamw.state
        before = set(moments)
        for batch in batches:
            self.gan.dry_run(batch)
        if self.stage_at(step).config.learning_rate:  # such a stage keeps moments only for the weights that it trains
            for weight in moments.keys() - before:
                del moments[weight]

    def state_dict(self) -> dict[str, Any]:
        return self.gan.state_dict() | (self.staging.state_dict() if self.staging else {})
