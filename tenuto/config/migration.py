"""Bringing what an earlier release stored up to date. It goes by the content, and not by a version number."""

from collections.abc import Collection, Mapping
from typing import Any

HEADER = "# The full configuration of this tenuto run. It is itself a recipe.\n"  # the first line of a config.yaml
# Earlier releases stored these defaults of a voice's keys in a vocoder's configuration too, which now refuses them.
IGNORED_BY_VOCODERS = {"micro_batch_frames": 8192, "whisper": "openai/whisper-tiny"}
EARLIER_NAMES = {  # in the configuration's `train` section, the progress and the vocabulary
    "critic_warmup_steps": "discriminator_warmup_steps",
    "best_mos": "best_score",
    "frame": "special_tokens",
}


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` is the configuration of a checkpoint or an export, or a run's config.yaml."""
    values = dict(stored)
    model, train = values.get("model"), values.get("train")
    if not isinstance(model, Mapping) or not isinstance(train, Mapping):
        return values
    values["train"] = train = renamed(train)
    if model.get("kind", "vits") != "vits":
        for key, default in IGNORED_BY_VOCODERS.items():
            if train.get(key) == default:
                del train[key]
    elif isinstance(decoder := model.get("decoder"), Mapping) and decoder.get("refinements"):  # it never acted
        values["model"] = {**model, "decoder": {**decoder, "refinements": 0}}
    return values


def renamed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {EARLIER_NAMES.get(name, name): value for name, value in fields.items()}


def moments_by_name(moments: dict[Any, Any], weights: Mapping[str, Any], parameters: Collection[str]) -> dict[str, Any]:
    """Adam's moments were once stored by position. The stored `weights` still have the order of that time."""
    names = [name for name in weights if name in parameters]
    return {names[key] if isinstance(key, int) else key: values for key, values in moments.items()}
