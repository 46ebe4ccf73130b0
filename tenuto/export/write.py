"""`tenuto export`. Nothing is written until the exported model's output has matched PyTorch's."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from tenuto.checkpoints.format import FORMAT
from tenuto.checkpoints.pretrained import Pretrained
from tenuto.checkpoints.reader import export_metadata, read_model
from tenuto.checkpoints.upstream.source import NUMBERED, USUAL_NAMES
from tenuto.export.hifigan import hifigan_files
from tenuto.export.onnx_graphs import VocoderGraph, verified_onnx
from tenuto.export.parity import compare_reloaded
from tenuto.export.piper import piper_files
from tenuto.export.transformers import transformers_files
from tenuto.models.base import Generator
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import RunError, TenutoError, extra, note, warn

FOLDER_FORMATS = {"transformers": transformers_files, "hifigan": hifigan_files}


def export(
    model: str, output: Path, config: Path | None = None, format: str | None = None, blend: float | None = None
) -> None:
    """With no `format`, the suffix of `output` gives it."""
    if format in FOLDER_FORMATS:
        _check_folder(output)
    elif output.suffix not in ([f".{format}"] if format else [".onnx", ".safetensors"]):
        ending = f".{format}" if format else ".onnx or .safetensors, or be the folder for a --format"
        raise TenutoError(f"-o {output} must end in {ending}.")
    elif output.suffix == ".onnx":
        extra("onnx", "onnx"), extra("onnxruntime", "onnx")
    pretrained = read_model(model, config, blend=blend)
    if format in FOLDER_FORMATS:
        files = {output / name: content for name, content in FOLDER_FORMATS[format](pretrained).items()}
        _check_other_weights(output, files)
    elif output.suffix == ".safetensors":
        files = {output: _safetensors(pretrained)}
    elif isinstance(network := pretrained.network()[0], Generator):
        files = {output: verified_onnx(pretrained, VocoderGraph(network), 0, {})}
    else:
        files = dict(piper_files(pretrained, network, output))
    for path in files:
        if path.exists() and any(map(path.samefile, pretrained.files)):
            raise TenutoError(f"{path} is part of {model} and would be overwritten. Give -o another name.")
    _write(files)
    if output.suffix == ".onnx":
        for path in (output, output.with_suffix(".onnx.json"), output.with_suffix(".tokens.txt")):
            if path.exists() and path not in files:
                warn(f"{path} is not part of this export. It belongs to an earlier model, so move or delete it.")


def _write(files: dict[Path, bytes]) -> None:
    """No file is replaced until all are on the disk."""
    existing = [path for path in files if path.exists()]
    try:
        with ExitStack() as stack:
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(atomic(path)).write_bytes(content)
    except OSError as error:
        if error.filename:
            raise
        raise RunError(f"Could not write {path}: {error.strerror}. Make room, or give -o another place.") from None
    for path, content in files.items():
        size = f", {len(content) / 1e6:.1f} MB" if len(content) > 1e5 else ""
        note(f"{'Replaced' if path in existing else 'Wrote'} {path}{size}.")


def _check_folder(folder: Path) -> None:
    if folder.is_file() or folder.suffix in (".onnx", ".safetensors"):
        raise TenutoError(f"This format has several files, so -o must name a folder, not {folder}.")
    if (config := folder / "config.json").is_file() and f'"{FORMAT}"'.encode() not in config.read_bytes():
        raise TenutoError(f"{config} belongs to another model and would be overwritten. Give -o another folder.")


def _check_other_weights(folder: Path, files: dict[Path, bytes]) -> None:
    """Refuse to overwrite weights that are no earlier export to this folder, or to leave any under the wrong config."""
    config = folder / "config.json"
    same_config = config.is_file() and config.read_bytes() == files[config]
    for path in sorted(folder.glob("*")):
        if path.name not in USUAL_NAMES and not re.fullmatch(NUMBERED, path.name):
            continue
        if path in files and not config.is_file():
            raise TenutoError(f"{path} belongs to another model and would be overwritten. Give -o another folder.")
        is_earlier_step = same_config and path.name.startswith("g_") and path < max(files)
        if path not in files and not is_earlier_step:
            raise TenutoError(f"{path} would be taken for a part of this export. Move it, or give -o another folder.")


def _safetensors(pretrained: Pretrained) -> bytes:
    network, missing = pretrained.network()
    state = {name: tensor.contiguous() for name, tensor in network.state_dict().items() if name not in missing}
    content = safetensors.torch.save(state, {FORMAT: export_metadata(pretrained)})
    compare_reloaded("The weights", replace(pretrained, generator=safetensors.torch.load(content)), pretrained)
    return content
