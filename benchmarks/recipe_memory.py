"""Peak bytes of live tensors in fp32 steps of every vocoder recipe, at its own batch and segment, beside a plain step.

The steps run on PyTorch's fake tensors, which have sizes and no data, so this needs no memory and no GPU.
"""

import argparse
import sys
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from measure import verdict
from plain import plain_step
from tenuto.configs import BUILT_IN
from tenuto.memory import LiveTensors
from tenuto.models.bigvgan import Snake
from tenuto.recipes import load_recipe
from tenuto.units import MIB


class SharedMode(FakeTensorMode):
    def __deepcopy__(self, _: object) -> "SharedMode":
        return self  # the moving average is a copy, and must stay in this mode


def peak_mib(recipe: str, overrides: list[str], plain: bool = False) -> float:
    config = load_recipe(recipe, ["train.precision=fp32", "train.reconstruction_steps=0", *overrides])
    # The original's activations keep everything for the backward pass.
    keeping = patch.object(Snake, "forward", Snake._activate) if plain else nullcontext()
    # Fake tensors can be neither moved nor drawn by rejection.
    unmoved, undrawn = patch.object(torch.nn.Module, "to", lambda self, _: self), patch("torch.nn.init.trunc_normal_")
    with SharedMode(), LiveTensors() as tensors, keeping, unmoved, undrawn:
        gan = config.build_step(torch.device("cpu"))
        for step, rows in enumerate((1, config.train.batch_size)):  # the first creates the optimisers' moments
            batch = torch.zeros(rows, config.data.segment)
            plain_step(gan, batch) if plain else gan(batch, step, 1e-4)
    return float(tensors.peak) / MIB


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=[name for name in BUILT_IN if not load_recipe(name).is_voice])
    peaks = []
    print("| Recipe | Batch | Segment | Plain step, MiB | Ours, MiB |\n|---|---|---|---|---|")
    for recipe in parser.parse_args().recipes:
        config, plain = load_recipe(recipe), peak_mib(recipe, ["train.checkpointing=false"], plain=True)
        peaks.append(peak_mib(recipe, []))
        print(f"| `{recipe}` | {config.train.batch_size} | {config.data.segment:,} | {plain:,.0f} | {peaks[-1]:,.0f} |")
    return verdict("highest, MiB", max(peaks), 14 * 1024)


if __name__ == "__main__":
    sys.exit(not main())
