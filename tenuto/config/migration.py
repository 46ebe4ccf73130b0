"""Bringing a configuration that an earlier release stored up to date. It goes by the content, not by a version."""

from collections.abc import Mapping
from typing import Any

# Earlier releases stored these defaults of a voice's keys in a vocoder's configuration too, which now refuses them.
IGNORED_BY_VOCODERS = {"micro_batch_frames": 8192, "whisper": "openai/whisper-tiny"}


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` is the configuration of a checkpoint or an export, or a run's config.yaml."""
    values = dict(stored)
    model, train = values.get("model"), values.get("train")
    if not isinstance(model, Mapping) or not isinstance(train, Mapping):
        return values
    values["train"] = train = dict(train)
    if model.get("kind", "vits") != "vits":
        for key, default in IGNORED_BY_VOCODERS.items():
            if train.get(key) == default:
                del train[key]
    return values
