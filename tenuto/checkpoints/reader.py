"""Reading the model that a MODEL argument names: a run folder, a checkpoint, an export or another trainer's file."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import safe_open

from tenuto.checkpoints import best, upstream
from tenuto.checkpoints import format as checkpoint
from tenuto.checkpoints.format import FORMAT
from tenuto.checkpoints.pretrained import Pretrained, State
from tenuto.checkpoints.safe_load import read_tensors
from tenuto.checkpoints.upstream.piper_onnx import constants
from tenuto.checkpoints.upstream.source import ModelSource, under
from tenuto.gan.state import Phase
from tenuto.models.voice import VoiceModel
from tenuto.runtime.messages import TenutoError, extra, warn


def read_model(
    model: str | Path, config: str | Path | None = None, with_discriminators: bool = False, blend: float | None = None
) -> Pretrained:
    name = str(model)
    if Path(name).is_dir() and (chosen := best.choose(Path(name))):
        warn(chosen[1], label="note")  # on stderr, since stdout may hold the command's result
        pretrained = _from_checkpoint(name, chosen[0])
    else:
        pretrained = _from_file(source := ModelSource.of(name, config, with_discriminators))
        pretrained.files = [source.path, *filter(None, [source.config])]
    if config and pretrained.format == FORMAT:
        raise TenutoError(f"{name} is a tenuto model and contains its configuration. Leave out --config.")
    return pretrained if blend is None else _blended(pretrained, blend)


def _blended(tuned: Pretrained, blend: float) -> Pretrained:
    """Interpolate the weights from the base, at 0, to the fine-tuned voice, at 1 (WiSE-FT; arXiv 2109.01903)."""
    if not 0 <= blend <= 1:
        raise TenutoError(f"The blend is {blend:g}. It goes from 0, which is the base, to 1, the fine-tuned voice.")
    if not tuned.base:
        raise TenutoError(
            f"{tuned.name} does not hold the weights of a base to blend with. Only the run folder or a checkpoint of a "
            "recipe with stages, such as vits_finetune, does."
        )
    weights = {  # the base's own values of the layers that only training uses may be random
        name: weight if name.startswith(VoiceModel.TRAINING_ONLY) else tuned.base[name].lerp(weight, blend)
        for name, weight in tuned.generator.items()
    }
    return replace(tuned, generator=weights)


def _from_file(source: ModelSource) -> Pretrained:
    if source.path.suffix == ".onnx":
        onnx, content = extra("onnx", "onnx"), source.path.read_bytes()
        try:
            model = onnx.load_model_from_string(content)
        except Exception:  # protobuf raises its own error types
            raise TenutoError(f"{source.path} is damaged or is not an ONNX file. Copy it again.") from None
        if metadata := {each.key: each.value for each in model.metadata_props}.get(FORMAT):
            return _from_export(source, metadata, under("network.", constants(model)))
        return upstream.recognise(source, model)
    tensors = read_tensors(source.path)
    if source.path.suffix == ".safetensors":
        with safe_open(source.path, "pt") as file:
            if metadata := (file.metadata() or {}).get(FORMAT):
                return _from_export(source, metadata, tensors)
    if tensors.get("format") == FORMAT:
        return _from_checkpoint(source.name, checkpoint.parse(source.path, tensors))
    return upstream.recognise(source, tensors)


def _from_checkpoint(name: str, saved: checkpoint.Checkpoint) -> Pretrained:
    weights, untrained = saved.eval_weights, _untrained_layers(saved)
    generator = {key: weight for key, weight in weights.items() if key not in untrained}
    # Discriminators that have not been trained yet count as missing, so that fine-tuning warms them up.
    progress = saved.progress
    is_trained = (progress.base and not progress.warm_up) or _has_trained(saved, "adversarial", "discriminator")
    discriminators = saved.state["discriminators"] if is_trained else {}
    pretrained = Pretrained(name, FORMAT, saved.config, generator, saved.vocabulary, discriminators)
    return replace(pretrained, progress=progress, base=saved.state.get("base", {}), trained_on=saved.trained_on)


def _has_trained(saved: checkpoint.Checkpoint, *losses: str) -> bool:
    """Whether a stage with one of these losses has begun. One that trains only new layers must also have ended."""
    for stage in saved.progress.schedule(saved.config):
        is_warm_up = stage.steps.start < 0 or (stage.config.phase == Phase(True, False) and stage.config.steps)
        if set(losses) & set(stage.config.losses):
            return saved.progress.step >= (stage.steps.stop if is_warm_up else stage.steps.start + 1)
    return False


def _untrained_layers(saved: checkpoint.Checkpoint) -> list[str]:
    """The layers that only training uses are still random if the base lacked them and no stage has trained them.

    They count as missing, so that a fine-tune from this checkpoint reports them as new and trains them first.
    """
    prefix = "durations." if saved.progress.step >= 0 else ""
    layers = tuple(each for each in VoiceModel.TRAINING_ONLY if each.startswith(prefix))
    new = [name for name in saved.progress.new_weights if name.startswith(layers)]
    return [] if _has_trained(saved, "duration") else new


def export_metadata(pretrained: Pretrained) -> str:
    """The JSON that an exported file carries, from which tenuto can load it again.

    An export is made to be shared, so it has none of the settings of training, which may hold paths and private text.
    """
    values = pretrained.config.to_dict()
    del values["text"]["test_sentences"]
    config = {section: values[section] for section in ("audio", "model", "text", "delivery")}
    config["data"] = {"segment": values["data"]["segment"]}  # the default may not fit audio.hop
    vocabulary = pretrained.vocabulary and asdict(pretrained.vocabulary)
    return json.dumps({"format_version": checkpoint.VERSION, "config": config, "vocabulary": vocabulary})


def _from_export(source: ModelSource, metadata: str, state: State) -> Pretrained:
    config, vocabulary = checkpoint.parse_export(source.path, metadata)
    return Pretrained(source.name, FORMAT, config, state, vocabulary)
