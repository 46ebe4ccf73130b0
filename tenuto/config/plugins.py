"""Plug-ins: Python files that define generators, discriminators, losses and objectives for recipes to name.

Only the user can load one, with --plugin. A recipe or a checkpoint never causes an import.
"""

import hashlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from tenuto.losses import LossConfig, Objective, WaveformLossConfig
from tenuto.models.discriminators.base import DiscriminatorConfig
from tenuto.models.discriminators.config import DiscriminatorsConfig
from tenuto.models.voice import ModelConfig
from tenuto.runtime.messages import TenutoError

PluginFiles = str | Path | Sequence[str | Path] | None
Part = tuple[str, str]  # the section of a recipe, and the name in it

BUILT_IN_PARTS = {
    *(("model", config.kind) for config in get_args(ModelConfig)),
    *(("discriminators", option.name) for option in fields(DiscriminatorsConfig)),
    *(("loss", option.name) for option in fields(LossConfig)),
    *(("objective", name) for name in LossConfig.OBJECTIVES),
}
NOUNS = {"model": "generator", "discriminators": "discriminator", "loss": "loss", "objective": "objective"}
_loaded: ContextVar[Mapping[Part, type]] = ContextVar("plugins")
_digests: ContextVar[Mapping[str, str]] = ContextVar("digests")


@contextmanager
def loaded(files: PluginFiles) -> Iterator[None]:
    """Run the files. Within the block, recipes and checkpoints may name what they define."""
    parts, found = dict(available()), dict(digests())
    with ExitStack() as undo:
        for file in [files] if isinstance(files, str | Path) else files or ():
            folder = str(Path(file).resolve().parent)
            sys.path.append(folder)  # so that it can import the files beside it
            undo.callback(sys.path.remove, folder)
            for part, config in _definitions(Path(file)):
                if part in BUILT_IN_PARTS or part in parts:
                    raise TenutoError(f"{file}: the {NOUNS[part[0]]} {part[1]} exists already. Rename its kind.")
                parts[part] = config
            found[Path(file).name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12]
        undo.callback(_digests.reset, _digests.set(found))
        undo.callback(_loaded.reset, _loaded.set(parts))
        yield


def available() -> Mapping[Part, type]:
    """The config class of each part that the loaded plug-ins define."""
    return _loaded.get({})


def digests() -> Mapping[str, str]:
    """The start of each loaded plug-in's SHA-256, by the name of its file."""
    return _digests.get({})


def named_in(values: Mapping[str, Any]) -> list[Part]:
    """The parts of a configuration that are not built in."""
    model = values.get("model") or {}
    parts = [("model", str(each["kind"])) for each in (model, model.get("decoder") or {}) if "kind" in each]
    for section in ("discriminators", "loss"):
        parts += [(section, name) for name in values.get(section) or {}]
    if objective := (values.get("loss") or {}).get("objective"):
        parts.append(("objective", str(objective)))
    return [part for part in parts if part not in BUILT_IN_PARTS]


def require(values: Mapping[str, Any], source: object) -> None:
    """Refuse a stored configuration whose plug-in is not loaded."""
    if missing := [f"the {NOUNS[part[0]]} {part[1]!r}" for part in named_in(values) if part not in available()]:
        raise TenutoError(
            f"{source} was trained with {' and '.join(missing)} from a plug-in. Give that file with --plugin FILE.py, "
            "or with plugin= in Python."
        )


def _definitions(path: Path) -> Iterator[tuple[Part, type]]:
    """A plug-in defines a part by a dataclass that has a `kind`."""
    configs = [each for each in _run(path).values() if isinstance(each, type) and hasattr(each, "kind")]
    configs = [each for each in dict.fromkeys(configs) if not each.__module__.startswith("tenuto.")]
    if not configs:
        raise TenutoError(f"{path} defines no config class with a `kind`. See docs/plugins.md for what it needs.")
    for config in configs:
        kind = vars(config).get("kind")
        frozen = is_dataclass(config) and config.__hash__ is not None
        is_complete = hasattr(config, "build") or issubclass(config, Objective)
        if not frozen or "kind" not in vars(config).get("__annotations__", {}) or not is_complete:
            raise TenutoError(
                f"{path}: {config.__name__} needs @dataclass(frozen=True), a field such as "
                '`kind: Literal["mine"] = "mine"`, and a method `build`.'
            )
        section = "loss" if issubclass(config, WaveformLossConfig) else "model"
        section = "objective" if issubclass(config, Objective) else section
        pattern = r"[a-zA-Z]\w*"
        if issubclass(config, DiscriminatorConfig):
            section = "discriminators"
            pattern = r"[a-zA-Z](\w*[a-zA-Z])?"  # its sub-discriminators get numbers
        if section != "model" and not re.fullmatch(pattern, str(kind)):
            raise TenutoError(f"{path}: {kind!r} cannot name a {NOUNS[section]}. Use letters and underscores.")
        if section == "model" and get_type_hints(config)["kind"] != Literal[kind]:
            raise TenutoError(f'{path}: write the kind of {config.__name__} as `kind: Literal["{kind}"] = "{kind}"`.')
        yield (section, str(kind)), config


def _run(path: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"tenuto_plugin_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise TenutoError(f"--plugin {path} is not a Python file. Give the path of a .py file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise TenutoError(f"{path}:{line}: {type(error).__name__}: {error}. Correct the plug-in.") from error
    return vars(module)
