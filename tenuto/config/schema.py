"""The whole configuration of a run. Each section is declared beside the code that reads it."""

import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from functools import lru_cache, reduce
from typing import Annotated, Any, Literal

import torch
from pydantic import ConfigDict, Field, TypeAdapter, with_config

from tenuto.config import plugins
from tenuto.config.schedule import check_written_stages, replaces_posterior, schedule
from tenuto.config.stages import Loss, Stage, StageConfig
from tenuto.config.train import TrainConfig
from tenuto.data.batches.loader import DataConfig
from tenuto.data.text.sentences import SynthesisConfig
from tenuto.data.text.vocabulary import TextConfig, Vocabulary
from tenuto.dsp import AudioSpec
from tenuto.gan.optimizer import Optimizer, OptimizerConfig
from tenuto.gan.tasks import Task, VocoderTask
from tenuto.losses import LossConfig
from tenuto.models.discriminators.config import DiscriminatorsConfig
from tenuto.models.generators import GeneratorConfig
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.models.mel_voice import MelVoice
from tenuto.models.vits.model import VITS
from tenuto.models.voice import BY_KIND, ModelConfig, VoiceConfig
from tenuto.runtime import limits
from tenuto.runtime.distributed import SINGLE_PROCESS, Ranks
from tenuto.speedups.gan import FastGAN
from tenuto.voices.mel_task import MelVoiceTask
from tenuto.voices.vits_task import VITSTask

VOICE_KEYS = (
    "text.",
    "loss.kl",
    "loss.duration",
    "data.max_seconds",
    "train.micro_batch_frames",
    "train.rebuild_steps",
    "train.score_sentences",
    "train.whisper",
    "delivery.",
)
ALIASES = {  # other spellings of a key
    "audio.n_mels": "audio.bands",
    "audio.hop_length": "audio.hop",
    "audio.win_length": "audio.window",
    "data.segment_size": "data.segment",
    "optimizer.lr": "optimizer.learning_rate",
    "delivery.noise_scale": "delivery.noise",
    "delivery.noise_scale_w": "delivery.duration_noise",
}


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
    stages: dict[str, StageConfig | None] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        """Check the rules that involve more than one section."""
        audio, segment = self.audio, self.data.segment
        for key, value in flatten(self.to_dict()):
            limits.check_size(key, value)
        if hasattr(self.model, "check"):
            self.model.check(audio)
        if segment % audio.hop:
            raise ValueError(f"data.segment, {segment}, must be a multiple of audio.hop, {audio.hop}")
        if self.loss.mel_fmax and not audio.fmin < self.loss.mel_fmax <= audio.sample_rate / 2:
            raise ValueError("loss.mel_fmax must lie between audio.fmin and half of audio.sample_rate, or be null")
        self.discriminators.check(audio.sample_rate, segment)
        if self.train.steps > (self.optimizer.cosine_steps or self.train.steps):
            raise ValueError(
                "train.steps lies beyond optimizer.cosine_steps, where the learning rate is zero. Raise that too"
            )
        for key in ("mels", "augment"):
            if self.is_voice and getattr(self.data, key):
                raise ValueError(f"data.{key} is for vocoders, and a voice would ignore it. Leave it out")
        if self.data.mels and self.data.augment:
            raise ValueError("data.augment would change the audio, but not the mels of data.mels. Set it to false")
        if not self.is_voice and self.data.balance not in (None, "speaker"):
            raise ValueError("a vocoder has no languages. Set data.balance to speaker, or leave it out")
        for name in () if self.is_voice else ("text", "loss", "data", "train", "delivery"):
            section = getattr(self, name)
            for option in fields(section):
                key = f"{name}.{option.name}"
                is_set = getattr(section, option.name) != option.default
                if is_set and (key in VOICE_KEYS or f"{name}." in VOICE_KEYS):
                    raise ValueError(f"{key} is for voices, and a vocoder would ignore it. Leave it out")
        if self.written_stages:
            check_written_stages(self.written_stages, self.train, self.model, bool(self.discriminators.enabled))

    @property
    def written_stages(self) -> dict[str, StageConfig]:
        return {name: stage for name, stage in self.stages.items() if stage}

    @property
    def schedule(self) -> list[Stage]:
        """The stages of a run whose base, if it has one, lacks nothing."""
        return self.schedule_from((), warm_up=False)

    def schedule_from(self, new_weights: Sequence[str], warm_up: bool) -> list[Stage]:
        """`new_weights` are those that the pretrained model lacks. With `warm_up` it lacks discriminators too."""
        losses: tuple[Loss, ...] = ("mel", "kl", "duration") if self.is_voice else ("mel",)
        return schedule(
            self.written_stages, self.train, losses, bool(self.discriminators.enabled), new_weights, warm_up
        )

    @property
    def replaces_posterior(self) -> bool:
        return replaces_posterior(self.written_stages)

    @property
    def is_voice(self) -> bool:
        return isinstance(self.model, VoiceConfig)

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Config":
        limits.check_values(values)
        config: Config = _adapter(config_class()).validate_python(without_aliases(values))
        return config

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = _adapter(type(self)).dump_python(self, mode="json")
        for section, name in plugins.named_in(values):
            # An unused part must not tie a checkpoint to its plug-in.
            if values.get(section, {}).get(name, True) is None:
                del values[section][name]
        return values

    def differences(self, other: "Config") -> dict[str, str]:
        """Each dotted key that differs, with "this value -> the other value"."""
        old, new = dict(flatten(self.to_dict())), dict(flatten(other.to_dict()))
        changed = [key for key in old | new if old.get(key) != new.get(key)]
        return {key: f"{json.dumps(old.get(key))} -> {json.dumps(new.get(key))}" for key in changed}

    def build_task(self, vocabulary: Vocabulary | None = None) -> Task:
        if not isinstance(self.model, VoiceConfig):
            return VocoderTask(self.model.build(self.audio), self.audio, self.loss)
        assert vocabulary, "the vocabulary sets the size of a voice's embeddings"
        network, task = (MelVoice, MelVoiceTask) if self.model.latent == "mel" else (VITS, VITSTask)
        model = network(self.model, self.audio, vocabulary.rows, len(vocabulary.speakers), len(vocabulary.languages))
        return task(model, self.audio, self.loss, self.data.segment)

    def build_step(
        self,
        device: torch.device,
        vocabulary: Vocabulary | None = None,
        ranks: Ranks = SINGLE_PROCESS,
        optimizer_class: type[Optimizer] = Optimizer,
    ) -> FastGAN:
        """New networks and their optimisers. The initial weights depend only on the seed."""
        torch.manual_seed(self.train.seed)
        task = self.build_task(vocabulary)
        discriminators = self.discriminators.build(self.audio.sample_rate, averaged=self.loss.reduction == "mean")
        gan = FastGAN(task, discriminators, self.train, self.loss, self.optimizer, device, ranks, optimizer_class)
        gan.speed_up()
        return gan


_adapter: Any = lru_cache(16)(TypeAdapter)


def config_class() -> type[Config]:
    """`Config`, extended by the parts of the loaded plug-ins."""
    return _extended(tuple(plugins.available().items())) if plugins.available() else Config


@lru_cache(16)
def _extended(parts: tuple[tuple[plugins.Part, Any], ...]) -> type[Config]:
    def section(name: str, base: type) -> tuple[str, type, Any]:
        added = [(kind, config | None, field(default=None)) for (where, kind), config in parts if where == name]
        extended = make_dataclass(base.__name__, added, bases=(base,), frozen=True)
        return name, extended, field(default_factory=extended)

    objectives = LossConfig.OBJECTIVES | {kind: each for (where, kind), each in parts if where == "objective"}
    objective = "objective", Literal[tuple(objectives)], field(default=LossConfig.objective)
    loss = make_dataclass(
        "LossConfig", [objective], bases=(LossConfig,), namespace={"OBJECTIVES": objectives}, frozen=True
    )
    generators = reduce(operator.or_, [config for (where, _), config in parts if where == "model"], GeneratorConfig)
    decoder = "decoder", Annotated[generators, *BY_KIND], field(default_factory=HiFiGANConfig)
    voice = make_dataclass("VoiceConfig", [decoder], bases=(VoiceConfig,), frozen=True)
    model = "model", Annotated[generators | voice, Field(discriminator="kind")]
    sections = section("discriminators", DiscriminatorsConfig), section("loss", loss)
    return make_dataclass("Config", [model, *sections], bases=(Config,), frozen=True)


def without_aliases(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The same values under the keys' own names."""
    renamed = {}
    for name, value in values.items():
        key = ALIASES.get(f"{prefix}{name}")
        own_name = key.removeprefix(prefix) if key else name
        if key and own_name in values:
            raise AliasError(f"{prefix}{name}", key)
        if name == "blend" and isinstance(value, Mapping):  # its keys are the dotted names of parts
            value = dict(flatten(value))
        renamed[own_name] = without_aliases(value, f"{prefix}{name}.") if isinstance(value, Mapping) else value
    return renamed


class AliasError(ValueError):
    def __init__(self, alias: str, key: str) -> None:
        super().__init__(f"{alias} and {key} are two names for the same key. Keep one")
        self.alias = alias


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
