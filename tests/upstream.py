"""The cases in tests/reference, rebuilt and renamed for our modules."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

NORMS = [
    (r"weight_orig$", "parametrizations.weight.original"),
    (r"weight_u$", "parametrizations.weight.0._u"),
    (r"weight_g$", "parametrizations.weight.original0"),
    (r"weight_v$", "parametrizations.weight.original1"),
]
HIFIGAN = [
    (r"^conv_pre", "input"),
    (r"^conv_post", "output"),
    (r"^ups\.(\d+)", r"stages.\1.upsample"),
    (r"^resblocks\.(\d+)", lambda match: "stages.{}.blocks.{}".format(*divmod(int(match[1]), 3))),
    (r"convs2", "plain"),
    (r"convs1?", "dilated"),
]
VOCOS = [
    (r"^backbone\.embed", "input"),
    (r"^backbone\.norm", "input_norm"),
    (r"^backbone\.convnext", "blocks"),
    (r"^backbone\.final_layer_norm", "output_norm"),
    (r"^head\.out", "head"),
    (r"dwconv", "depthwise"),
    (r"pwconv1", "expand"),
    (r"pwconv2", "project"),
    (r"gamma", "scale"),
]
CRITICS = [(r"^discriminators\.", ""), (r"convs", "layers"), (r"conv_post", "output")]


def case(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text(encoding="utf-8"))


def normal(name, shape, mean=0.0, deviation=1.0):
    stream = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(stream.standard_normal(shape) * deviation + mean, dtype=torch.float32)


def tone(samples):
    """Two rising tones of twelve harmonics, over faint noise."""
    seconds = torch.arange(samples, dtype=torch.float64) / 22050
    cycles = torch.tensor([[110.0], [155.0]]) * seconds + 40 * seconds**2
    harmonics = torch.arange(1, 13)[:, None, None]
    voiced = (torch.sin(2 * torch.pi * harmonics * cycles) / (4 * harmonics.double())).sum(0)
    return voiced.float() + normal("real", (2, samples), deviation=0.01)


def load_weights(module, name, renames):
    table, state = case(name)["weights"], {}
    for key, (shape, *values) in table.items():
        tensor = normal(key, shape, *values) if len(values) == 2 else torch.tensor(values[0]).view(shape)
        if key.endswith("weight_v") and key[:-1] + "orig" in table:
            key = key.replace("weight_v", "parametrizations.weight.0._v")
        for pattern, replacement in renames + NORMS:
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    module.load_state_dict(state)
    return module


def assert_agrees(result, expected):
    assert list(result.shape) == expected["shape"]
    probe = torch.tensor(expected["probe"])
    picks = np.linspace(0, result.numel() - 1, len(probe)).round().astype(int)
    torch.testing.assert_close(result.flatten()[picks], probe, rtol=0, atol=1e-4 * probe.abs().max().item())
    assert result.square().mean().sqrt().item() == pytest.approx(expected["rms"], rel=1e-4)
