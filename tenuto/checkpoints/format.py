"""tenuto's checkpoint file. It holds only tensors and plain values, so it can be read without running code."""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from tenuto.checkpoints.progress import Progress
from tenuto.checkpoints.safe_load import UnreadableError, read_tensors
from tenuto.config import plugins
from tenuto.config.migration import migrate, renamed
from tenuto.config.schema import Config
from tenuto.data.text.vocabulary import Vocabulary
from tenuto.runtime.files import atomic, unless_in_use
from tenuto.runtime.messages import RunError, TenutoError, shorten, warn

FORMAT = "tenuto"
VERSION = 5  # earlier versions lack keys, whose defaults keep their behaviour. config/migration.py does the rest


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    progress: Progress
    state: dict[str, Any]
    vocabulary: Vocabulary | None = None
    trained_on: torch.Tensor | None = None  # the digests of all clips that this run or its base has trained on

    @property
    def eval_weights(self) -> dict[str, torch.Tensor]:
        """The generator's weights that are validated and exported: their moving average, if the run keeps one."""
        weights: dict[str, torch.Tensor] = self.state.get("average", self.state["generator"])
        return weights


PROGRESS, VOCABULARY = TypeAdapter(Progress), TypeAdapter(Vocabulary)


def write(checkpoint: Checkpoint, path: Path, aliases: Sequence[Path] = ()) -> list[Path]:
    """Write the checkpoint atomically. Each alias, such as best.pt, is a hard link to it or else a copy.

    Returns the aliases that were replaced. One that another program has open is not.
    """
    content = {
        "format": FORMAT,
        "format_version": VERSION,
        "config": checkpoint.config.to_dict(),
        "progress": asdict(checkpoint.progress),
        "state": checkpoint.state,
        "vocabulary": checkpoint.vocabulary and asdict(checkpoint.vocabulary),
        "trained_on": checkpoint.trained_on,
    }
    replaced = []
    try:
        with atomic(path, skip_if_in_use=True) as scratch:
            with scratch.open("wb") as file:
                torch.save(content, file)
            # Write the aliases first. A checkpoint must never record a best score whose best.pt is missing.
            for alias in aliases:
                with unless_in_use(alias):
                    with atomic(alias) as link:
                        _link_or_copy(scratch, link)
                    replaced.append(alias)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch wraps a failed write
        raise RunError(
            f"Could not save {path}: {cause}. Earlier checkpoints are intact: make room and repeat the command."
        ) from None
    return replaced


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def parse(path: Path, content: dict[str, Any]) -> Checkpoint:
    """Validate what `read_tensors` read from `path`."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        if content["format"] == FORMAT:
            config, vocabulary = _config_and_vocabulary(path, content)
            progress, state = PROGRESS.validate_python(renamed(content["progress"])), content["state"]
            trained_on = content.get("trained_on")
            has_weights = all(isinstance(each, torch.Tensor) for each in dict(state["generator"]).values())
            if has_weights and isinstance(trained_on, torch.Tensor | None):
                return Checkpoint(config, progress, state, vocabulary, trained_on)
    raise UnreadableError(f"{path} is damaged or is not a tenuto checkpoint.")


def parse_export(path: Path, metadata: str) -> tuple[Config, Vocabulary | None]:
    """Validate the JSON that an exported model carries."""
    try:
        return _config_and_vocabulary(path, json.loads(metadata))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise TenutoError(f"{path} is damaged. Export it again.") from None


def _config_and_vocabulary(path: Path, content: dict[str, Any]) -> tuple[Config, Vocabulary | None]:
    if (version := content["format_version"]) > VERSION:
        raise TenutoError(f"{path} has format version {version}, and this tenuto reads up to {VERSION}. Upgrade it.")
    plugins.require(content["config"], path)
    try:
        config = Config.from_dict(migrate(content["config"]))
    except ValidationError as error:
        if not plugins.named_in(content["config"]):
            raise
        keys = shorten([str(problem["loc"][-1]) for problem in error.errors() if problem["loc"]])
        raise TenutoError(
            f"{path} was trained with another version of its plug-in, which differs in the keys {keys}. Give that "
            "version, or train in a new folder."
        ) from None
    return config, VOCABULARY.validate_python(renamed(content["vocabulary"])) if config.is_voice else None


def numbered(run_folder: Path) -> dict[int, Path]:
    """A run's periodic checkpoints by step, oldest first."""
    paths = (run_folder / "checkpoints").glob("step_*.pt")
    return dict(sorted((int(path.stem[5:]), path) for path in paths if path.stem[5:].removeprefix("-").isdecimal()))


def newest(run_folder: Path, lazy: bool = False) -> tuple[Path, Checkpoint] | None:
    """The run's latest undamaged checkpoint, or None if it has never saved one."""
    named = [run_folder / "checkpoints" / name for name in ("final.pt", "best.pt")]
    paths = [*reversed(numbered(run_folder).values()), *(path for path in named if path.exists())]
    for tried, path in enumerate(paths):
        try:
            checkpoint = parse(path, read_tensors(path, lazy))
        except UnreadableError:
            continue
        except FileNotFoundError:
            if path.is_symlink():
                raise
            return newest(run_folder, lazy)  # the running trainer has saved a later checkpoint and deleted this one
        for damaged in paths[:tried]:
            warn(f"{damaged} is damaged; going back to {path.name}.")
        return path, checkpoint
    if paths:
        raise TenutoError(f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or train in a new folder.")
    return None
