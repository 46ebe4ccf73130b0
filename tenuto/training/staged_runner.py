"""Taking a fine-tune through the stages of its recipe. To the trainer it is a StepRunner like any other.

A control stage cancels a bias. A new posterior encoder gives latents that are noisier than true ones, so a flow that
is fitted to them learns that noise along with the speaker, and sounds rough. The control fits the flow in the same way
to the base's own speech, where there is only the noise to learn. Subtracting the control's change of the weights leaves
the speaker. This is task arithmetic (Ilharco et al., 2023; arXiv 2212.04089).
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tenuto.config.schema import Config
from tenuto.gan.optimizer import Metrics
from tenuto.gan.runner import StepRunner, weights_within
from tenuto.gan.stages import EVERYTHING, Stage, StageTask
from tenuto.gan.step import Phase
from tenuto.inference.voice import Synthesizer
from tenuto.runtime.messages import note, plural
from tenuto.training.dataset import TrainingData
from tenuto.training.own_speech import OwnSpeech


class StagedRunner(StepRunner):
    task: StageTask

    def __init__(self, config: Config, data: TrainingData, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert data.vocabulary
        model, self.stages = self.task.generator, config.schedule
        self.base = copy.deepcopy(model).requires_grad_(False).eval()  # the caller gives it the base's weights
        self.own_speech = OwnSpeech(Synthesizer(self.base, config.audio, data.vocabulary), data.split.training, config)
        self._weights = dict(model.named_parameters())
        self._trained = {
            name: set(self._weights)
            if EVERYTHING in stage.parts
            else weights_within(model, stage.parts, f"stages.{name}.parts")
            for name, _, stage in self.stages
        }
        self._blended = {
            (name, part): weights_within(model, (part,), f"stages.{name}.blend")
            for name, _, stage in self.stages
            for part in stage.blend
        }
        self._stage_at = config.stage_at
        self._stage: Stage | None = None
        # During a control stage, the weights from before it. During the next stage, the control's change of them.
        self._control: dict[str, Tensor] = {}

    def __call__(self, batch: Any, step: int, lr: float) -> Metrics:
        stage = self._stage_at(step)
        assert stage
        if stage != self._stage:
            self._enter(stage, step)
        if stage.config.data == "base":
            random = np.random.default_rng([self.config.seed, step, self.ranks.rank])
            batch = [self.own_speech.like(group, random) for group in batch]
        metrics = super().__call__(batch, step, lr)
        if step + 1 == stage.steps.stop:
            self._leave(stage)
        return metrics

    def _begin_phase(self, step: int) -> Phase:
        assert self._stage
        adversarial = "adversarial" in self._stage.config.losses
        return Phase(adversarial, adversarial and bool(self._stage.config.parts))

    def _enter(self, stage: Stage, step: int) -> None:
        self._stage, number, config = stage, self.stages.index(stage), stage.config
        self.release_graphs()
        self.task.select(config.losses)
        for name, weight in self._weights.items():
            weight.requires_grad_(name in self._trained[stage.name])
        if step == stage.steps.start:
            self.generator_optimizer.adamw.state.clear()
            if config.control:
                self._control = {
                    name: self._weights[name].detach().clone() for name in sorted(self._trained[stage.name])
                }
        if all(later.config.data != "base" for later in self.stages[number:]):
            self.own_speech.forget()
        if self.ranks.is_main:
            data = "the base's own speech" if config.data == "base" else "the recordings"
            note(
                f"Stage {number + 1} of {len(self.stages)}, {stage.name}: {plural(stage.steps.stop - step, 'step')} "
                f"that train {', '.join(config.parts) or 'the discriminators'} on {data}."
            )

    @torch.no_grad()
    def _leave(self, stage: Stage) -> None:
        for name, held in self._control.items():
            weight = self._weights[name]
            if stage.config.control:
                self._control[name] = weight - held
                weight.copy_(held)
            else:
                weight.sub_(held)
        if not stage.config.control:
            self._control = {}
        for part, fraction in stage.config.blend.items():
            for name in self._blended[stage.name, part]:
                self._weights[name].lerp_(self.base.get_parameter(name), 1 - fraction)

    def dry_run(self, batch: Any) -> None:
        """The dry run trains everything. Afterwards, only the weights of the current stage keep their moments."""
        moments = self.generator_optimizer.adamw.state
        before = set(moments)
        super().dry_run(batch)
        for weight in moments.keys() - before:
            del moments[weight]

    def state_dict(self) -> dict[str, Any]:
        level = torch.tensor(self.own_speech.level, dtype=torch.float64)
        return super().state_dict() | {"base": self.base.state_dict(), "control": self._control, "level": level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.base.load_state_dict(state["base"])
        self._control = {name: tensor.to(self.device, copy=True) for name, tensor in state["control"].items()}
        self.own_speech.level = float(state["level"])
