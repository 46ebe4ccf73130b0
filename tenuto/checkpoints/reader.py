"""From a MODEL argument to its weights, and on to something that vocodes or speaks."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors import safe_open

from tenuto.checkpoints import format as checkpoint
from tenuto.checkpoints import upstream
from tenuto.checkpoints.pretrained import Pretrained, State
from tenuto.checkpoints.safe_load import read_tensors
from tenuto.checkpoints.upstream.piper_onnx import constants
from tenuto.checkpoints.upstream.source import ModelSource, under
from tenuto.config import plugins
from tenuto.config.schema import Config
from tenuto.runtime.messages import TenutoError, extra


def read_model(model: str | Path, config: str | Path | None = None, with_discriminators: bool = False) -> Pretrained:
    name = str(model)
    if Path(name).is_dir() and (newest := checkpoint.newest(Path(name), lazy=True)):
        trained = _of_checkpoint(name, newest[1])
    else:
        trained = _of_file(place := ModelSource.of(name, config, with_discriminators))
        trained.files = [place.path, *filter(None, [place.config])]
    if config and trained.format == checkpoint.FORMAT:
        raise TenutoError(f"{name} is tenuto's own and holds its configuration. Leave out --config.")
    return trained


def _of_file(place: ModelSource) -> Pretrained:
    if place.path.suffix == ".onnx":
        onnx, content = extra("onnx", "onnx"), place.path.read_bytes()
        try:
            model = onnx.load_model_from_string(content)
        except Exception:  # protobuf's own
            raise TenutoError(f"{place.path} is damaged or is no ONNX file. Copy it again.") from None
        if label := {each.key: each.value for each in model.metadata_props}.get(checkpoint.FORMAT):
            return _of_export(place, label, under("network.", constants(model)))
        return upstream.recognise(place, model)
    tensors = read_tensors(place.path)
    if place.path.suffix == ".safetensors":
        with safe_open(place.path, "pt") as file:
            if label := (file.metadata() or {}).get(checkpoint.FORMAT):
                return _of_export(place, label, tensors)
    if tensors.get("format") == checkpoint.FORMAT:
        return _of_checkpoint(place.name, checkpoint.parse(place.path, tensors))
    return upstream.recognise(place, tensors)


def _of_checkpoint(name: str, saved: checkpoint.Checkpoint) -> Pretrained:
    generator = saved.state.get("average", saved.state["generator"])
    progress, train = saved.progress, saved.config.train
    inherited = progress.base and not progress.warm_up
    proven = progress.step >= train.reconstruction_steps + (train.discriminator_warmup_steps if progress.warm_up else 1)
    discriminators = (
        saved.state["discriminators"] if inherited or proven else {}
    )  # or else they are no better than new ones
    return Pretrained(name, checkpoint.FORMAT, saved.config, generator, saved.vocabulary, discriminators)


def export_metadata(trained: Pretrained) -> str:
    """What an exported file says of itself."""
    vocabulary = trained.vocabulary and asdict(trained.vocabulary)
    return json.dumps(
        {"format_version": checkpoint.VERSION, "config": trained.config.to_dict(), "vocabulary": vocabulary}
    )


def _of_export(place: ModelSource, label: str, state: State) -> Pretrained:
    try:
        content = json.loads(label)
        checkpoint.refuse_later(place.path, content["format_version"])
        plugins.require(content["config"], place.path)
        config = Config.from_dict(content["config"])
        vocabulary = checkpoint.VOCABULARY.validate_python(content["vocabulary"]) if config.is_voice else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise TenutoError(f"{place.path} is damaged. Export it again.") from None
    return Pretrained(place.name, checkpoint.FORMAT, config, state, vocabulary)
