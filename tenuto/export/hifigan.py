"""Exporting a vocoder as the g_N and config.json that HiFi-GAN's own code reads."""

import io
import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tenuto.checkpoints.format import FORMAT
from tenuto.checkpoints.pretrained import Pretrained
from tenuto.checkpoints.reader import read_model
from tenuto.checkpoints.upstream import names
from tenuto.checkpoints.upstream.vocoders import AUDIO, HIFIGAN_AUDIO, UPSAMPLER
from tenuto.dsp import AudioSpec
from tenuto.export.parity import compare_reloaded, refuse_if
from tenuto.models.hifigan import HiFiGANConfig
from tenuto.runtime.messages import TenutoError


def hifigan_files(pretrained: Pretrained) -> dict[str, bytes]:
    config, model, audio = pretrained.config, pretrained.config.model, asdict(pretrained.config.audio)
    if not isinstance(model, HiFiGANConfig):
        raise TenutoError(
            f"The hifigan format cannot hold {pretrained.name}, a {model.kind} model. Export it as .onnx."
        )
    convs, dilations = (["convs1", "convs2"], 3) if model.block_type == 1 else (["convs"], 2)
    fixed = {key: value for key, value in asdict(AudioSpec()).items() if key not in AUDIO or key == "bands"}
    limits = {f"audio.{key} must be {value}, not {audio[key]}": audio[key] != value for key, value in fixed.items()}
    limits[f"each block needs {dilations} dilations"] = set(map(len, model.block_dilations)) != {dilations}
    limits["it cannot normalise the mel"] = "mel_mean" in pretrained.generator
    refuse_if(limits, pretrained, "hifigan")

    stages, blocks = len(model.strides), len(model.block_kernels)
    layers = ["conv_pre", *(f"ups.{stage}" for stage in range(stages)), "conv_post"]
    layers += [f"resblocks.{i}.{conv}.{j}" for i in range(stages * blocks) for conv in convs for j in range(dilations)]
    keys = [f"{layer}.{tensor}" for layer in layers for tensor in ("bias", "weight_g", "weight_v")]
    their_names = names.rename({key: key for key in keys}, names.upsampler(blocks))
    state, weights = pretrained.network()[0].state_dict(), io.BytesIO()
    torch.save({"generator": {their_names[name]: tensor for name, tensor in state.items()}}, weights)

    settings = {
        "resblock": str(model.block_type),
        **{theirs: getattr(model, ours) for ours, theirs in UPSAMPLER.items()},
        **{theirs: audio[ours] for ours, theirs in zip(AUDIO, HIFIGAN_AUDIO, strict=True)},
        "seed": config.train.seed,
        "segment_size": config.data.segment,
        "fmax_for_loss": config.loss.mel_fmax,
        "exported_by": FORMAT,
    }
    name = f"g_{pretrained.progress.step if pretrained.progress else 0:08d}"
    files = {name: weights.getvalue(), "config.json": json.dumps(settings, indent=1).encode()}
    with TemporaryDirectory() as folder:
        for file, content in files.items():
            Path(folder, file).write_bytes(content)
        compare_reloaded("The weights", read_model(Path(folder, name)), pretrained)
    return files
