"""Starting a run from another model's weights: what it inherits, and how its tables are matched by name."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tenuto.checkpoints.format import Checkpoint
from tenuto.checkpoints.pretrained import WEIGHT_V, Pretrained, State, load_matching, parts
from tenuto.checkpoints.progress import Progress
from tenuto.config.recipes import load_recipe
from tenuto.config.schema import Config, TrainConfig, flatten
from tenuto.data.loader import DataConfig
from tenuto.data.text import Vocabulary, list_symbols
from tenuto.gan.runner import StepRunner
from tenuto.models.vits.model import VITS
from tenuto.runtime.messages import TenutoError, plural, row, shorten, warn
from tenuto.training.dataset import TrainingData
from tenuto.training.distill import distill
from tenuto.training.run_folder import FIXED_SECTIONS

ADAPTED = ("discriminators.", "model.always_embed", "model.language_channels")  # these may differ unasked
RECIPES_OWN = ("weight", "first_features")  # these keys of a discriminator shape the loss, not the network


def configure(
    recipe: str | Path, overrides: Sequence[str], base: Pretrained | None, saved: Checkpoint | None
) -> Config:
    """A resumed run finds what it inherited in its own checkpoint, so its base is never read again."""
    if saved and saved.progress.base:
        return load_recipe(recipe, overrides, partial(_inherited, saved.config))
    if not base:
        config = load_recipe(recipe, overrides)
        for key in ("discriminator_warmup_steps", "rebuild_steps"):
            if getattr(config.train, key) != getattr(TrainConfig, key):
                warn(f"train.{key} does nothing without --from.")
        return config
    base.network()  # refuses one that is not whole
    config = load_recipe(recipe, overrides, partial(_inherited_from_base, base))
    for key, change in base.config.differences(config).items():
        if key in ("audio.sample_rate", "audio.hop", "model.kind"):
            raise TenutoError(
                f"{base.name} cannot be fine-tuned with another {key} ({change}): its weights hold for that one "
                "alone. Leave the option out; recordings at any rate are resampled."
            )
        if key.startswith(FIXED_SECTIONS) and not key.startswith(ADAPTED):
            warn(f"your {key} replaces the one that {base.name} was trained with: {change}.")
    return config


def _inherited(base: Config, recipe: dict[str, Any], families: set[str] | None = None) -> dict[str, Any]:
    """The keys that a run takes from its base, whose trained discriminators are `families`."""
    written = dict(flatten(recipe))
    if base.is_voice != (written.get("model.kind") == "vits"):
        kind, example = ("a voice", "vits_medium") if base.is_voice else ("a vocoder", "hifigan_v1")
        raise TenutoError(f"The model given by --from is {kind}, and the recipe is not. Take one such as {example}.")
    values, wanted = base.to_dict(), recipe.get("discriminators")
    discriminators = {
        name: {key: value for key, value in values["discriminators"][name].items() if key not in RECIPES_OWN}
        for name in base.discriminators.enabled
        if isinstance(wanted, dict) and wanted.get(name) is not None and (families is None or name in families)
    }
    del values["text"]["test_sentences"]
    taken = {name: values[name] for name in ("audio", "model", "text", "delivery")}
    hop, samples = base.audio.hop, written.get("data.segment")
    segment = {"segment": hop * max(round((samples if isinstance(samples, int) else DataConfig.segment) / hop), 1)}
    return taken | {"discriminators": discriminators, "data": segment, "train": {"reconstruction_steps": 0}}


def _inherited_from_base(base: Pretrained, recipe: dict[str, Any]) -> dict[str, Any]:
    values = _inherited(base.config, recipe, set(_families(base.discriminators)))
    if base.vocabulary:
        # The base's embeddings stay even for one speaker or language, so that its sound does. A language embedding
        # widens the text encoder, so a base without one cannot be given it.
        embedded = [kind for kind in ("speaker", "language") if f"{kind}s.weight" in base.generator]
        values["model"] |= {"always_embed": embedded} | ({} if "language" in embedded else {"language_channels": 0})
        if len(base.vocabulary.languages) == 1:
            values["text"]["language"] = base.vocabulary.languages[0] or None
    return values


def start_from(base: Pretrained, gan: StepRunner, vocabulary: Vocabulary | None, progress: Progress) -> None:
    """Load the base, and tell the user what became of it."""
    generator, state = gan.task.generator, dict(base.generator)
    row("from", f"{base.name}, in the format of {base.format}")
    if isinstance(generator, VITS):
        assert base.vocabulary and vocabulary
        state |= _tables(generator, state, base.vocabulary, vocabulary)
    new, dropped = load_matching(generator, state, base.name)
    if isinstance(generator, VITS) and "speakers.weight" in new:
        _mute_speakers(generator)
    new_discriminators, dropped_discriminators = load_matching(gan.discriminators, base.discriminators, base.name)

    own = list(generator.state_dict())
    discriminators = [name for name in gan.discriminators.state_dict() if name not in new_discriminators]
    rows = {
        "loaded": [f"{len(own) - len(new):,} of the generator's {len(own):,} tensors", *_families(discriminators)],
        "new": [parts(new, own), *_families(new_discriminators)],
        "dropped": [parts(dropped, state), *_families(dropped_discriminators), "any optimiser state"],
    }
    for heading, items in rows.items():
        row(heading, ", ".join(filter(None, items)) or "nothing")

    progress.new_weights, progress.warm_up = new, bool(new_discriminators)


def needs_distillation(base: Pretrained | None) -> bool:
    return bool(base and base.vocabulary and "posterior.input.bias" not in base.generator)


def complete(gan: StepRunner, config: Config, training_data: TrainingData, new: list[str]) -> None:
    """Rebuild what an ONNX file lacks, and start the moving average from the result."""
    generator, vocabulary = gan.task.generator, training_data.vocabulary
    if isinstance(generator, VITS) and vocabulary and "posterior.input.bias" in new:
        missing = [name for name in new if name.startswith(VITS.TRAINING_ONLY)]
        distill(generator, missing, config, training_data.split.training, vocabulary)
        gan.ranks.broadcast(generator.state_dict().values())  # GPUs do not round alike
    if gan.ema_generator:
        gan.ema_generator.load_state_dict(generator.state_dict())


def _families(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.split(".")[0].rstrip("0123456789") for name in names))


def _tables(model: VITS, state: State, before: Vocabulary, after: Vocabulary) -> State:
    """The embeddings, in the rows of the new vocabulary."""
    trained, table = state["text_encoder.embedding.weight"], model.text_encoder.embedding.weight.detach().cpu()
    tables = {"text_encoder.embedding.weight": torch.cat([trained, table[len(trained) :, : trained.shape[1]]])}
    if added := after.symbols.keys() - before.symbols.keys():
        row("symbols", f"{len(added)} new: {list_symbols(added)}")
    for kind, old, new in (
        ("speaker", before.speakers, after.speakers),
        ("language", before.languages, after.languages),
    ):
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
        told = (f"{plural(len(names), kind)} {what}: {shorten(names, 8)}" for what, names in groups.items() if names)
        row(kind + "s", "; ".join(told))
    return tables


def _mute_speakers(model: VITS) -> None:
    """New speakers add nothing at first. Their embeddings stay random, or no gradient could tell them apart."""
    for name, tensor in model.state_dict().items():
        if "speaker." in name and not name.endswith(WEIGHT_V):
            tensor.zero_()
