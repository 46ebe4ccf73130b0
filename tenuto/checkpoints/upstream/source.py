"""Finding a model's weights and config, on disk or on the Hugging Face Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import json5
import yaml

from tenuto.checkpoints.pretrained import State
from tenuto.checkpoints.safe_load import read_tensors
from tenuto.checkpoints.upstream.hub import HubPath
from tenuto.runtime import limits
from tenuto.runtime.files import read_text
from tenuto.runtime.messages import TenutoError, note, shorten

Settings = dict[str, Any]  # a config, or a section of one
HUB = "hf://"
BUILTIN, BUILTIN_FILE = "builtin:vocoder", Path(__file__).parents[2] / "builtin_vocoder.safetensors"
USUAL_NAMES = ("bigvgan_generator.pt", "pytorch_model.bin", "model.safetensors", "best_model.pth", "model.pth")
SUFFIXES = (".onnx", ".ckpt", ".pth", ".pt", ".safetensors")
NUMBERED = r"g_\d+|generator_v\d|G_\d+\.pth|checkpoint_\d+\.pth|epoch=.*\.ckpt"
CONFIG_FOLDERS = ("", "../", "../../", "../../../")  # Lightning and Amphion keep the config above the weights


@dataclass
class ModelSource:
    name: str  # as the user gave it
    path: Path
    config: Path | None  # given by the user, or else the one that `settings` found
    with_discriminators: bool
    hub_file: HubPath | None = None

    @staticmethod
    def of(model: str, config: str | Path | None, with_discriminators: bool) -> "ModelSource":
        given = Path(config) if config else None
        if model.startswith(HUB):
            address = HubPath.parse(model)
            is_file = address.path.endswith((*SUFFIXES, ".bin")) or re.fullmatch(NUMBERED, address.path.split("/")[-1])
            if found := address.first(["."] if is_file else [*USUAL_NAMES, "."]):
                return ModelSource(model, found[1], given, with_discriminators, found[0])
            missing = f"file {address.path}" if address.path else f"file named {' or '.join(USUAL_NAMES)}"
            raise TenutoError(f"{address.repo} has no {missing}. Give the path of the model's file in the repository.")
        path = BUILTIN_FILE if model == BUILTIN else Path(model)
        if path.is_symlink() and not path.exists():
            raise TenutoError(f"{path} is a link that loops or leads nowhere. Give the model that it should lead to.")
        if not path.exists():
            raise TenutoError(
                f"{path} does not exist. Give a run folder, a model's file, {BUILTIN} or {HUB}owner/repo/path."
            )
        return ModelSource(model, _choose(path) if path.is_dir() else path, given, with_discriminators)

    def beside(self, *names: str) -> Path | None:
        """The first of these files that exists. The names are relative to the model's folder."""
        if self.hub_file:
            found = self.hub_file.first(f"../{name}" for name in names if not name.startswith("../"))
            return found[1] if found else None
        return next((self.path.parent / name for name in names if (self.path.parent / name).is_file()), None)

    def settings(self, *names: str, stored: Any = None) -> Settings:
        """The model's config: the user's, the nearest file of those names, or the one `stored` in the checkpoint."""
        if not self.config:
            self.config = self.beside(*names)
            if not self.config and isinstance(stored, dict):
                return stored
            self.config = self.config or self.beside(*(level + name for level in CONFIG_FOLDERS for name in names))
            if not self.config:
                raise TenutoError(f"{self.name} needs its config. Put {names[0]} beside it, or name it with --config.")
            if self.config.parent != self.path.parent:
                note(f"Reading {self.name} with {self.config}.")
        return read_settings(self.config)

    def require(self, settings: Settings, values: Settings) -> None:
        """Refuse a model whose settings differ from the only `values` that tenuto implements."""
        for key, value in values.items():
            if (settings.get(key) or value) != value:
                raise TenutoError(f"{self.name} has {key} set to {settings[key]}, and tenuto supports only {value}.")

    def discriminators(self, *names: str) -> dict[str, Any]:
        """The content of the first of these files that exists, or nothing if discriminators are not wanted."""
        path = self.beside(*(name for name in names if name != self.path.name)) if self.with_discriminators else None
        return read_tensors(path) if path else {}


def model_files(folder: Path) -> list[Path]:
    """The model file in a folder: one with a usual name, or the latest numbered checkpoint, or else all candidates."""
    files = sorted(folder.iterdir(), key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])
    usual = [folder / name for name in USUAL_NAMES if (folder / name).is_file()]
    numbered = [path for path in files if re.fullmatch(NUMBERED, path.name)]
    return usual[:1] or numbered[-1:] or [path for path in files if path.suffix in SUFFIXES]


def _choose(folder: Path) -> Path:
    if not (chosen := model_files(folder)):
        raise TenutoError(f"{folder} holds no checkpoints. Give the folder that was train's --out, or a model's file.")
    if len(chosen) > 1:
        raise TenutoError(f"{folder} holds several models. Name one: {shorten([path.name for path in chosen])}.")
    note(f"Taking {chosen[0]}.")
    return chosen[0]


def read_settings(path: Path) -> Settings:
    as_yaml = path.suffix in (".yaml", ".yml")
    text = read_text(path, limits.RECIPE if as_yaml else limits.SETTINGS)
    try:
        if as_yaml:
            limits.check_yaml(text)
        try:
            values = yaml.safe_load(text) if as_yaml else json.loads(text)
        except ValueError:
            if len(text) > limits.RECIPE:
                raise
            values = json5.loads(text)  # Amphion writes JSON5. Its parser is slow, so try plain JSON first
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise TenutoError(f"{path} is not valid JSON or YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(values, dict):
        raise TenutoError(f"{path} holds no settings. Name the model's config with --config.")
    return values


def under(prefix: str, state: State) -> State:
    """The tensors whose names start with `prefix`, less that prefix and those that DDP and torch.compile add."""
    plain = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in state.items()}
    return {name.removeprefix(prefix): tensor for name, tensor in plain.items() if name.startswith(prefix)}
