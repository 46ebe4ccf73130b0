import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import tenuto
from tenuto.data.synthetic import babble
from tenuto.recipes import load_recipe

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.yaml"
CPU = torch.device("cpu")
VOCOS = ["model.kind=vocos", "model.channels=16", "model.hidden_channels=32", "model.blocks=2"]
GENERATORS = {
    "hifigan": [],
    "hifigan type 2": ["model.block_type=2", "model.upsample_kernels=[8,10]"],
    "hifigan centered": ["audio.framing=centered"],
    "vocos": VOCOS,
    "vocos centered": [*VOCOS, "audio.framing=centered", "audio.mel_scale=htk"],
    "vocos with prior": [*VOCOS, "model.amplitude_prior=true", "audio.window=96", "loss.multiscale_mel=15"],
}


def tiny(*overrides):
    return load_recipe(TINY, overrides)


def crops(rows=4, samples=512):
    return torch.from_numpy(np.stack([babble(row, 1, 8000)[1000 : 1000 + samples] for row in range(rows)]))


def train(data, out, *overrides, **options):
    return tenuto.train(TINY, data, out, overrides=overrides, **{"device": "cpu", **options})


def stored(path):
    return torch.load(path, weights_only=True)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def python(*arguments, **options):
    """Run a fresh interpreter to its end and return what it printed."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
