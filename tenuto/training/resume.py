"""The configuration of a resumed run: the one that it saved, with only what the user has changed since."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tenuto.checkpoints.format import Checkpoint
from tenuto.config.recipes import Layer, merge, read_layers, to_config
from tenuto.config.schema import Config, flatten
from tenuto.config.stages import Stage
from tenuto.runtime.messages import TenutoError, note
from tenuto.training.run_folder import RunFolder

# These keys cannot change on resume, since the weights depend on them.
FIXED_SECTIONS = (
    "audio.",
    "model.",
    "discriminators.",
    "optimizer.muon",
    "text.symbols",
    "text.lowercase",
    "text.composed",
)
CHANGE_THE_ORDER = ("train.batch_size", "train.seed", "data.balance")  # of the clips
CHANGE_THE_SCORES = ("data.mels", "text.test_sentences", "train.whisper", "delivery.")  # of validation


def recipe_keys(layers: list[Layer]) -> dict[str, Any]:
    """What the user's own recipe files say, with the built-in recipe that they extend under `base`."""
    built_in = [layer.built_in for layer in layers if layer.built_in]
    own: dict[str, Any] = reduce(merge, [layer.values for layer in layers if not layer.built_in], {})
    return own | {"base": built_in[-1]} if built_in else own


def resumed_config(run: RunFolder, saved: Checkpoint, recipe: str | Path, overrides: Sequence[str]) -> Config:
    """Apply the user's edits of the run's config.yaml and of their recipe, and then the overrides.

    A built-in recipe is not read again, so a run keeps its settings when a later release changes that recipe.
    """
    progress = saved.progress
    layers = [Layer(saved.config.to_dict(), {})]
    written = read_layers(recipe, (), progress.on_gpu)
    if run.config_file:
        layers += read_layers(run.config_file, (), progress.on_gpu)
    typed = read_layers(recipe, overrides, progress.on_gpu)[len(written) :]
    if not (run.config_file and Path(recipe).is_file() and run.config_file.samefile(recipe)):
        layers.append(_edits(written, saved, run.folder))
        progress.recipe = recipe_keys(written)
    config = to_config([*layers, *typed], str(recipe))

    # A run that stopped at --steps goes on to its recipe's end when that option is left out.
    in_recipe = dict(flatten(reduce(merge, (layer.values for layer in written))))
    is_typed = any("train.steps" in layer.origins for layer in typed)
    if progress.step >= config.train.steps and not is_typed:
        steps = in_recipe.get("train.steps", config.train.steps)
        last = config.schedule[-1]
        steps = last.steps.stop if last.config.steps else steps
        steps = min(steps, config.optimizer.cosine_steps or steps)
        config = replace(config, train=replace(config.train, steps=max(steps, config.train.steps)))
    _report_changes(saved, config, run.folder)
    return config


def _edits(written: list[Layer], saved: Checkpoint, folder: Path) -> Layer:
    """The keys of the user's recipe files that have changed since the run last read them."""
    before, now = saved.progress.recipe, recipe_keys(written)
    base_then, base_now = (before or {}).get("base"), now.pop("base", None)
    if base_then and base_now and base_then != base_now:
        raise TenutoError(
            f"{folder} holds a run of {base_then}, and this recipe is {base_now}. Give {folder / 'config.yaml'} as "
            "the recipe to resume it, or name a new --out."
        )
    if before is None:  # the run cannot tell an edit from a key that an override had replaced
        note("The run keeps its own settings, whatever the recipe says. To change one, give it as key=value.")
        return Layer({}, {})
    changed = _changed(before, now)
    if removed := [key for key, _ in flatten(before) if key != "base" and key not in dict(flatten(now))]:
        note(f"The run keeps its {', '.join(removed)}, which the recipe no longer sets. To change one, give its value.")
    origins = {key: line for layer in written if not layer.built_in for key, line in layer.origins.items()}
    if "train.steps" not in dict(flatten(changed)):
        origins.pop("train.steps", None)
    return Layer(changed, origins)


def _changed(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    changed = {}
    for key, value in now.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            if inner := _changed(before[key], value):
                changed[key] = inner
        elif key not in before or before[key] != value:
            changed[key] = value
    return changed


def _report_changes(saved: Checkpoint, config: Config, folder: Path) -> None:
    """Say how `config` differs from the checkpoint's. Refuse changes that the weights do not fit."""
    changes = saved.config.differences(config)
    if fixed := [f"{key}: {change}" for key, change in changes.items() if key.startswith(FIXED_SECTIONS)]:
        raise TenutoError(
            f"{folder} cannot resume with other networks, audio or text settings ({'; '.join(fixed)}). "
            "Undo that change, or name a new --out."
        )
    _check_stages(saved, config, folder)
    note(f"Resuming at step {saved.progress.step:,} in {folder}.")
    for key, change in changes.items():
        note(f"Changed {key}: {change}")
    if any(key.startswith(CHANGE_THE_ORDER) for key in changes):
        saved.progress.end_epoch()
    if any(key.startswith(CHANGE_THE_SCORES) for key in changes):
        saved.progress.forget_scores()


def _check_stages(saved: Checkpoint, config: Config, folder: Path) -> None:
    """A stage that has ended cannot change, since that would have no effect. The latest one may still get longer."""
    step, has_base = saved.progress.step, "base" in saved.state

    def begun(config: Config) -> list[Stage]:
        stages = saved.progress.schedule(config) if config.written_stages or step < 0 else []
        return [stage for stage in stages if stage.steps.start < step or stage is stages[0]]

    after_control = False
    for old, new in zip_longest(begun(saved.config), begun(config)):
        if not (old and new and _may_become(old, new, step, after_control)):
            raise TenutoError(
                f"{folder} is at step {step:,}, and the stages up to there cannot change: {(old or new).name} would. "
                "Undo that change, or name a new --out."
            )
        after_control = old.config.control
    if not has_base and any(stage.config.needs_base for stage in config.schedule):
        raise TenutoError(f"These stages need a base, and {folder} holds none. Give it to --from, with a new --out.")


def _may_become(old: Stage, new: Stage, step: int, after_control: bool) -> bool:
    if (old.name, old.steps.start, old.config.control) != (new.name, new.steps.start, new.config.control):
        return False
    subtracts, goes_on = after_control or old.config.control, new.steps.stop > step
    if old.steps.stop > step:  # a stage must reach its end if that changes the weights
        return goes_on or not (subtracts or new.config.blend)
    is_longer = replace(new.config, steps=old.config.steps) == old.config and goes_on and not subtracts
    return new.config == old.config or is_longer
