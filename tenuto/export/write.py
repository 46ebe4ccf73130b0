"""`tenuto export`. Nothing is written until the exported model's output has matched PyTorch's."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from tenuto.checkpoints.format import FORMAT
from tenuto.checkpoints.pretrained import Pretrained
from tenuto.checkpoints.reader import export_metadata, read_model
from tenuto.export.hifigan import hifigan_files
from tenuto.export.onnx_graphs import VocoderGraph, verified_onnx
from tenuto.export.parity import compare_reloaded
from tenuto.export.piper import piper_files
from tenuto.export.transformers import transformers_files
from tenuto.models.base import Generator
from tenuto.runtime.files import atomic
from tenuto.runtime.messages import TenutoError, extra, note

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
    elif output.suffix == ".safetensors":
        files = {output: _safetensors(pretrained)}
    elif isinstance(network := pretrained.network()[0], Generator):
        files = {output: verified_onnx(pretrained, VocoderGraph(network), 0, {})}
    else:
        files = dict(piper_files(pretrained, network, output))
    for path in files:
        if path.exists() and any(map(path.samefile, pretrained.files)):
            raise TenutoError(f"{path} is part of {model} and would be overwritten. Give -o another name.")
    with ExitStack() as stack:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(atomic(path)).write_bytes(content)
    for path, content in files.items():
        note(f"Wrote {path}, {len(content) / 1e6:.1f} MB." if len(content) > 1e5 else f"Wrote {path}.")


def _check_folder(folder: Path) -> None:
    if folder.is_file() or folder.suffix in (".onnx", ".safetensors"):
        raise TenutoError(f"This format has several files, so -o must name a folder, not {folder}.")
    if (config := folder / "config.json").is_file() and f'"{FORMAT}"'.encode() not in config.read_bytes():
        raise TenutoError(f"{config} belongs to another model and would be overwritten. Give -o another folder.")


def _safetensors(pretrained: Pretrained) -> bytes:
    network, missing = pretrained.network()
    state = {name: tensor.contiguous() for name, tensor in network.state_dict().items() if name not in missing}
    content = safetensors.torch.save(state, {FORMAT: export_metadata(pretrained)})
    compare_reloaded("The weights", replace(pretrained, generator=safetensors.torch.load(content)), pretrained)
    return content
