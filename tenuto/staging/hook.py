"""The base of a fine-tune, kept for the stages that train on its speech, blend with it, or are controls.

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
from tenuto.config.stages import Stage
from tenuto.data.batches.utterances import TTSBatch
from tenuto.data.clips.corpus import Corpus
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.gan.state import GAN, weights_within
from tenuto.inference.voice import Synthesizer
from tenuto.models.vits.model import VITS
from tenuto.models.voice import VoiceModel
from tenuto.staging.advice import advise
from tenuto.staging.own_speech import OwnSpeech
from tenuto.staging.task import StagedTask


def add_stage_losses(gan: GAN, config: Config) -> None:
    """Give VITS the task that also has the posterior loss and the rate loss."""
    if isinstance(gan.task.generator, VITS):
        gan.task = StagedTask(gan.task.generator, config).to(gan.device)


class Staging:
    def __init__(self, gan: GAN, config: Config, clips: Corpus, vocabulary: Vocabulary | None) -> None:
        """Keep a copy of the generator as the base, whose weights a resumed run then loads."""
        self.gan, self.config = gan, config
        self.network = copy.deepcopy(gan.task.generator).requires_grad_(False).eval()
        self.own_speech = None
        if isinstance(self.network, VoiceModel) and vocabulary:
            self.own_speech = OwnSpeech(Synthesizer(self.network, config.audio, vocabulary), clips, config)
        # During a control stage, the weights from before it. During the next stage, the control's change of them.
        self._control: dict[str, Tensor] = {}

    def compare_with_recordings(self) -> None:
        """Say what fine-tuning will change, and make the base's speech as loud as the recordings."""
        if self.own_speech and any(stage.config.needs_base for stage in self.config.schedule):
            self.own_speech.level = advise(self.own_speech)

    def batch(self, batch: Any, stage: Stage, step: int) -> Any:
        """The batch of recordings, or in a stage on the base's own speech a batch of that in the same shape."""
        if not self.own_speech or stage.config.data != "base":
            return batch
        if stage.clips:
            batch = [TTSBatch(*(field[: stage.clips] for field in batch[0]))]
        random = np.random.default_rng([self.config.train.seed, step % 2**32, self.gan.ranks.rank])
        return [self.own_speech.like(group, random) for group in batch]

    def begin(self, stage: Stage, step: int, remaining: list[Stage]) -> bool:
        """Return whether to keep the base. Written stages keep it to the end, for the option --blend."""
        generator = self.gan.task.generator
        if stage.config.control and step == stage.steps.start:
            names = sorted(weights_within(generator, stage.config.parts, stage.name))
            self._control = {name: generator.get_parameter(name).detach().clone() for name in names}
        will_speak = any(each.config.data == "base" for each in remaining)
        if self.own_speech and not will_speak:
            self.own_speech.forget()
        return will_speak or bool(self.config.written_stages)

    @torch.no_grad()
    def end(self, stage: Stage) -> None:
        generator, edited = self.gan.task.generator, set(self._control)
        for name, held in self._control.items():
            weight = generator.get_parameter(name)
            if stage.config.control:
                self._control[name] = weight - held
                weight.copy_(held)
            else:
                weight.sub_(held)
        if not stage.config.control:
            self._control = {}
        for part, fraction in stage.config.blend.items():
            for name in weights_within(generator, [part], stage.name):
                generator.get_parameter(name).lerp_(self.network.get_parameter(name), 1 - fraction)
                edited.add(name)
        for name in edited:  # the EMA, which is what gets exported, would not follow a jump
            self.gan.eval_generator.get_parameter(name).copy_(generator.get_parameter(name))

    def state_dict(self) -> dict[str, Any]:
        level = torch.tensor(self.own_speech.level if self.own_speech else 1, dtype=torch.float64)
        return {"base": self.network.state_dict(), "control": self._control, "level": level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["base"])
        self._control = {name: tensor.to(self.gan.device, copy=True) for name, tensor in state["control"].items()}
        if self.own_speech:
            self.own_speech.level = float(state["level"])
