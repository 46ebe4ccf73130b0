"""Rebuilds the weights and inputs of the cases in tests/reference, and compares results with them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tenuto.checkpoints.upstream.names import rename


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


def utterances():
    """Two clips of 50 and 41 frames, zero-padded to one length. Each ends in two frames of silence."""
    frames = torch.tensor([50, 41])
    return tone(12800) * (torch.arange(12800) < 256 * (frames[:, None] - 2)), frames


def fixed_noise(shape):
    """In place of a normal draw. It is the same for each clip, so it does not depend on the micro-batches."""
    return normal("noise", tuple(shape[1:])).expand(shape)


def fixed_dropout(x, p=0.5, training=True, inplace=False):
    """In place of torch's dropout, with a mask that depends only on the shape of a clip."""
    return x * (torch.special.ndtr(normal("dropout", tuple(x.shape[1:]))) >= p) / (1 - p) if training and p else x


def weights(name):
    """A case's weights, under the original implementation's names."""
    return {
        key: normal(key, shape, *values) if len(values) == 2 else torch.tensor(values[0]).view(shape)
        for key, (shape, *values) in case(name)["weights"].items()
    }


def load_weights(module, name, table):
    module.load_state_dict(rename(weights(name), table))
    return module


def assert_agrees(result, expected):
    assert list(result.shape) == expected["shape"]
    probe = torch.tensor(expected["probe"])
    picks = np.linspace(0, result.numel() - 1, len(probe)).round().astype(int)
    torch.testing.assert_close(result.flatten()[picks], probe, rtol=0, atol=1e-4 * probe.abs().max().item())
    assert result.square().mean().sqrt().item() == pytest.approx(expected["rms"], rel=1e-4)
