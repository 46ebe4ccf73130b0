"""The whole configuration of a run. Each section is declared beside the code that reads it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field, PositiveInt, TypeAdapter, with_config

from tenuto.data.loader import DataConfig
from tenuto.data.sentences import SynthesisConfig
from tenuto.data.text import TextConfig, Vocabulary
from tenuto.dsp import AudioSpec
from tenuto.gan.optimizer import OptimizerConfig
from tenuto.gan.state import StepConfig
from tenuto.gan.step import GANStep
from tenuto.gan.tasks import Task, VocoderTask, VoiceTask
from tenuto.losses import LossConfig
from tenuto.models import ModelConfig
from tenuto.models.discriminators import DiscriminatorsConfig
from tenuto.models.vits.model import VITS, VITSConfig
from tenuto.runtime import limits
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks

VOICE_KEYS = (
    "text.",
    "loss.kl",
    "loss.duration",
    "data.max_seconds",
    "data.balance",
    "train.micro_batch_frames",
    "train.rebuild_steps",
    "delivery.",
)
FORMER_DEFAULTS = [("train.micro_batch_frames", 8192)]  # which stored configurations hold


@dataclass(frozen=True)
class TrainConfig(StepConfig):
    steps: PositiveInt = 2_500_000
    batch_size: PositiveInt = 16
    log_every: PositiveInt = 100
    validate_every: PositiveInt = 1000
    save_every: PositiveInt = 5000
    keep_checkpoints: PositiveInt = 3
    max_skipped_steps: PositiveInt = 20
    rebuild_steps: PositiveInt = 1000


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class Config:
    model: Annotated[ModelConfig, Field(discriminator="kind")]
    audio: AudioSpec = field(default_factory=AudioSpec)
    discriminators: DiscriminatorsConfig = field(default_factory=DiscriminatorsConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    text: TextConfig = field(default_factory=TextConfig)
    delivery: SynthesisConfig = field(default_factory=SynthesisConfig)

    def __post_init__(self) -> None:
        audio, segment = self.audio, self.data.segment
        for key, value in flatten(self.to_dict()):
            limits.check_size(key, value)
        self.model.check(audio)
        if segment % audio.hop:
            raise ValueError(f"data.segment, {segment}, must be a multiple of audio.hop, {audio.hop}")
        if self.loss.mel_fmax and not audio.fmin < self.loss.mel_fmax <= audio.sample_rate / 2:
            raise ValueError("loss.mel_fmax must lie between audio.fmin and half of audio.sample_rate, or be null")
        self.discriminators.check(audio.sample_rate, segment)
        if self.train.steps > (self.optimizer.cosine_steps or self.train.steps):
            raise ValueError("train.steps lies beyond optimizer.cosine_steps, where the rate is zero. Raise that too")
        if self.is_voice and self.data.mels:
            raise ValueError("data.mels is for vocoders, and a voice would ignore it. Leave it out")
        for name in () if self.is_voice else ("text", "loss", "data", "train", "delivery"):
            section = getattr(self, name)
            for option in fields(section):
                key, value = f"{name}.{option.name}", getattr(section, option.name)
                if key.startswith(VOICE_KEYS) and value != option.default and (key, value) not in FORMER_DEFAULTS:
                    raise ValueError(f"{key} is for voices, and a vocoder would ignore it. Leave it out")

    @property
    def is_voice(self) -> bool:
        return isinstance(self.model, VITSConfig)

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Config":
        limits.check_values(values)
        return SCHEMA.validate_python(values)

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = SCHEMA.dump_python(self, mode="json")
        return values

    def differences(self, other: "Config") -> dict[str, str]:
        """Each dotted key that differs, with "this value -> the other"."""
        old, new = dict(flatten(self.to_dict())), dict(flatten(other.to_dict()))
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        return {key: f"{json.dumps(old.get(key))} -> {json.dumps(new.get(key))}" for key in changed}

    def build_task(self, vocabulary: Vocabulary | None = None) -> Task:
        if not isinstance(self.model, VITSConfig):
            return VocoderTask(self.model.build(self.audio), self.audio, self.loss)
        assert vocabulary, "a voice's tables are sized by its vocabulary"
        model = VITS(self.model, self.audio, vocabulary.rows, len(vocabulary.speakers), len(vocabulary.languages))
        return VoiceTask(model, self.audio, self.loss, self.data.segment)

    def build_step(
        self, device: torch.device, vocabulary: Vocabulary | None = None, ranks: Ranks = SINGLE_PROCESS
    ) -> GANStep:
        """Fresh networks, whose weights depend on the seed alone, with all that trains them."""
        torch.manual_seed(self.train.seed)
        task = self.build_task(vocabulary)
        discriminators = self.discriminators.build(self.audio.sample_rate, averaged=self.loss.reduction == "mean")
        return GANStep(task, discriminators, self.train, self.loss, self.optimizer, device, ranks)


SCHEMA = TypeAdapter(Config)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
