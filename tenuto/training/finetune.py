"""Fine-tuning (`--from`): which settings a run inherits from the pretrained model, and how its weights are loaded.

The pretrained model is called the base.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tenuto.checkpoints.pretrained import WEIGHT_V, Pretrained, State, load_matching, summarise_names
from tenuto.checkpoints.progress import Progress
from tenuto.checkpoints.reader import read_model
from tenuto.config.recipes import load_recipe
from tenuto.config.schema import Config, flatten
from tenuto.config.train import TrainConfig
from tenuto.data.batches.loader import DataConfig
from tenuto.data.text.vocabulary import Vocabulary, language_family, list_symbols
from tenuto.dsp import AudioSpec
from tenuto.gan.state import EVERYTHING, GAN
from tenuto.models.voice import VoiceModel
from tenuto.runtime.messages import TenutoError, plural, row, shorten, warn
from tenuto.training.resume import FIXED_SECTIONS

# The recipe may differ from the base in these without a warning.
EXPECTED_CHANGES = (
    "discriminators.",
    "optimizer.",
    "model.always_embed",
    "model.language_channels",
    "model.output_filter",
)
# These come from the recipe, and not from the base, when a stage trains a new posterior encoder.
POSTERIOR_KEYS = ("model.posterior_layers", "model.log_spectrogram", "audio.power_epsilon")
LOSS_KEYS = ("weight", "first_features")  # a discriminator's loss settings, which come from the recipe


def read_base(model: str | Path | None, config: str | Path | None) -> Pretrained | None:
    """What --from and --config name."""
    if config and not model:
        raise TenutoError("--config describes the model of --from. Give both, or neither.")
    return read_model(model, config, with_discriminators=True) if model else None


def lacks_posterior(base: Pretrained | None) -> bool:
    return bool(base and base.vocabulary and "posterior.input.bias" in base.network()[1])


def configure(recipe: str | Path, overrides: Sequence[str], base: Pretrained | None, gpu: bool) -> Config:
    """The configuration of a new run: the recipe, combined with the settings of any base."""
    if not base:
        config = load_recipe(recipe, overrides, gpu=gpu)
        if any(stage.config.needs_base for stage in config.schedule):
            raise TenutoError(f"{recipe} fine-tunes in stages. Name the model to start from with --from.")
        for key in ("discriminator_warmup_steps", "rebuild_steps", "keep_discriminators"):
            if getattr(config.train, key) != getattr(TrainConfig, key):
                warn(f"train.{key} does nothing without --from.")
        return config
    base.network()  # raises if the base lacks tensors
    config = load_recipe(recipe, overrides, partial(_inherited_from_base, base), gpu)
    expected = EXPECTED_CHANGES + (POSTERIOR_KEYS if config.replaces_posterior else ())
    for key, change in base.config.differences(config).items():
        if key in ("audio.sample_rate", "audio.hop", "model.kind"):
            raise TenutoError(
                f"{base.name} cannot be fine-tuned with another {key} ({change}): its weights were trained for "
                "the first value. Leave the option out; recordings at any sample rate are resampled."
            )
        if key.startswith(FIXED_SECTIONS) and not key.startswith(expected):
            warn(f"your {key} replaces the one that {base.name} was trained with: {change}.")
    return config


def _inherited(base: Config, recipe: dict[str, Any], pretrained: set[str]) -> dict[str, Any]:
    """The config values that a run takes from its base. `pretrained` names the discriminators that have weights."""
    written = dict(flatten(recipe))
    if base.is_voice != (written.get("model.kind") == "vits"):
        kind, example = ("a voice", "vits_finetune") if base.is_voice else ("a vocoder", "vocoder_finetune")
        raise TenutoError(f"The model given by --from is {kind}, and the recipe is not. Take one such as {example}.")
    if (latent := getattr(base.model, "latent", "learnt")) != written.get("model.latent", "learnt"):
        example = "vits_quick" if latent == "mel" else "vits_finetune"
        raise TenutoError(f"The voice given by --from has model.latent={latent}, unlike the recipe. Take {example}.")
    values, wanted = base.to_dict(), recipe.get("discriminators")
    keeps_all = written.get("train.keep_discriminators") is True
    discriminators = {
        name: {key: value for key, value in values["discriminators"][name].items() if key not in LOSS_KEYS}
        for name in base.discriminators.enabled
        if (keeps_all or (isinstance(wanted, dict) and wanted.get(name) is not None)) and name in pretrained
    }
    del values["text"]["test_sentences"]
    taken = {name: values[name] for name in ("audio", "model", "text", "delivery")}
    if keeps_all and discriminators:  # their logits mean nothing under another objective
        taken["loss"] = {"objective": base.loss.objective}
    segment = {"segment": _segment(base.audio, written)}
    return taken | {"discriminators": discriminators, "data": segment, "train": {"reconstruction_steps": 0}}


def _segment(audio: AudioSpec, written: dict[str, Any]) -> int:
    """The recipe's segment at the pretrained model's rate: scaled by a power of two, and rounded to whole hops."""
    samples, rate = written.get("data.segment"), written.get("audio.sample_rate")
    samples = samples if isinstance(samples, int) else DataConfig.segment
    rate = rate if isinstance(rate, int) and rate > 0 else AudioSpec.sample_rate
    scaled: float = samples * 2 ** round(math.log2(audio.sample_rate / rate))
    return audio.hop * max(round(scaled / audio.hop), 1)


def _inherited_from_base(base: Pretrained, recipe: dict[str, Any]) -> dict[str, Any]:
    values = _inherited(base.config, recipe, set(_discriminator_names(base.discriminators)))
    if base.vocabulary:
        # Keep the base's embeddings even for one speaker or language, so that step 0 sounds like the base.
        # A language embedding widens the text encoder, so it cannot be added to a base that has none.
        embedded = [kind for kind in ("speaker", "language") if f"{kind}s.weight" in base.generator]
        values["model"] |= {"always_embed": embedded} | ({} if "language" in embedded else {"language_channels": 0})
        if len(base.vocabulary.languages) == 1:
            values["text"]["language"] = base.vocabulary.languages[0] or None
        if not values["model"]["output_filter"]:  # the recipe may add one
            del values["model"]["output_filter"]
        if _replaces_posterior(recipe):
            for section, name in (key.split(".") for key in POSTERIOR_KEYS):
                del values[section][name]
    return values


def _replaces_posterior(recipe: dict[str, Any]) -> bool:
    """`Config.replaces_posterior`, for a recipe that has not been validated yet."""
    stages = (value for key, value in flatten(recipe) if key.startswith("stages.") and key.endswith(".losses"))
    return any(isinstance(losses, list) and "posterior" in losses for losses in stages)


def start_from(base: Pretrained, gan: GAN, config: Config, vocabulary: Vocabulary | None, progress: Progress) -> None:
    """Load the base's weights, and report which tensors were loaded, which are new and which were dropped."""
    generator, state = gan.task.generator, dict(base.generator)
    row("from", f"{base.name}, in the format of {base.format}")
    if isinstance(generator, VoiceModel):
        assert base.vocabulary and vocabulary
        state |= _remap_embeddings(generator, state, base.vocabulary, vocabulary)
    own, discriminators = generator.state_dict(), gan.discriminators.state_dict()
    if "prior.inverse" in state.keys() & own.keys():  # it belongs to the mel filters, which the recipe may change
        state["prior.inverse"] = own["prior.inverse"]
    replaced = [name for name in state if config.replaces_posterior and name.startswith("posterior.")]
    new, dropped = load_matching(own, {name: each for name, each in state.items() if name not in replaced}, base.name)
    dropped += replaced
    if isinstance(generator, VoiceModel) and "speakers.weight" in new:
        _zero_speaker_layers(generator)
    new_discriminators, unused = load_matching(discriminators, base.discriminators, base.name)

    loaded_discriminators = _discriminator_names(name for name in discriminators if name not in new_discriminators)
    _report("loaded", f"{len(own) - len(new):,} of the generator's {len(own):,} tensors", *loaded_discriminators)
    _report("new", summarise_names(new, own), *_discriminator_names(new_discriminators))
    _report("dropped", summarise_names(dropped, state), *_discriminator_names(unused), "any optimiser state")
    progress.new_weights, progress.warm_up = new, bool(new_discriminators)
    progress.step = progress.schedule(config)[0].steps.start
    if gan.ema_generator:
        gan.ema_generator.load_state_dict(generator.state_dict())


def check_new_languages(config: Config, before: Vocabulary, after: Vocabulary, named: Collection[str]) -> None:
    """A frozen text encoder cannot learn a language. The user may still insist, by having `named` it."""
    known = {language_family(code) for code in before.languages if code}
    new = [code for code in after.languages if code and language_family(code) not in known]
    parts = {part for stage in config.schedule for part in stage.config.parts}
    if not known or not new or parts & {"text_encoder", EVERYTHING}:
        return
    message = (
        f"The base does not speak {shorten(new)}, and no stage trains the text encoder. The voice would sound like the "
        "speaker and be hard to understand. Take a base in that language, or train vits_quick, which needs none."
    )
    if unnamed := [code for code in new if language_family(code) not in named]:
        raise TenutoError(f"{message} To go on anyway, write --data PATH,language={unnamed[0]}.")
    warn(message)


def _report(heading: str, *items: str) -> None:
    row(heading, ", ".join(filter(None, items)) or "nothing")


def _discriminator_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.split(".")[0].rstrip("0123456789") for name in names))


def _remap_embeddings(model: VoiceModel, state: State, before: Vocabulary, after: Vocabulary) -> State:
    """The base's symbol, speaker and language embeddings, rearranged by name for the new vocabulary."""
    trained, table = state["text_encoder.embedding.weight"], model.state_dict()["text_encoder.embedding.weight"].cpu()
    tables = {"text_encoder.embedding.weight": torch.cat([trained, table[len(trained) :, : trained.shape[1]]])}
    if added := after.symbols.keys() - before.symbols.keys():
        row("symbols", f"{len(added)} new: {list_symbols(added)}")
    embeddings = {"speaker": (before.speakers, after.speakers), "language": (before.languages, after.languages)}
    for kind, (old, new) in embeddings.items():
        if (weight := state.get(f"{kind}s.weight")) is None:
            if len(new) > 1:
                row(kind + "s", f"the base has one, and all {len(new)} start as that")
            continue
        tables[f"{kind}s.weight"] = weight[[old.index(name) if name in old else 0 for name in new]]
        groups = {
            "kept": [name for name in new if name in old],
            f"new and starting as {old[0] or 'the first'}": [name or "the unnamed" for name in new if name not in old],
            "dropped": [name or "the unnamed" for name in old if name not in new],
        }
        lines = (f"{plural(len(names), kind)} {what}: {shorten(names, 8)}" for what, names in groups.items() if names)
        row(kind + "s", "; ".join(lines))
    return tables


def _zero_speaker_layers(model: VoiceModel) -> None:
    """Zero the new speaker-conditioning layers, so that every speaker starts as the base's single speaker.

    The speaker embeddings stay random. If they were equal too, all speakers would get the same gradient.
    """
    for name, tensor in model.state_dict().items():
        if "speaker." in name and not name.endswith(WEIGHT_V):
            tensor.zero_()
