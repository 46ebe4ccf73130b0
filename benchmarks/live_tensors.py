"""Peak bytes of live tensors in fp32 steps, optimiser state included, beside the plain step's.

The steps run on tensors that have sizes and no data, which tests/test_planner.py holds against real steps.
"""

import sys
from contextlib import nullcontext

import torch

from measure import verdict
from plain import plain_layers, plain_step
from speed import VOCABULARY, batch_of
from tenuto.config.recipes import load_recipe
from tenuto.data.buckets import Shape
from tenuto.memory.fake_tensors import FakeTensors
from tenuto.runtime.units import MIB

LEAN_VOICE = ["train.micro_batch=16", "train.micro_batch_frames=8192"]
CASES = (  # recipe, batch, options and target
    ("hifigan_v1", Shape(16, 0, 0), ["train.checkpointing=true"], 2500),
    ("hifigan_v1", Shape(32, 0, 0), ["train.micro_batch=4"], 1800),
    ("hifigan_v1", Shape(128, 0, 0), ["train.micro_batch=4"], 1800),
    ("bigvgan_v2", Shape(32, 0, 0), ["train.micro_batch=4"], 14 * 1024),
    *(("vits", Shape(48, frames, frames // 2), LEAN_VOICE, 6144) for frames in (125, 468, 1562)),
)


def peak_mib(recipe: str, shape: Shape, options: list[str], plain: bool) -> float:
    config = load_recipe(recipe, options)
    with FakeTensors() as tensors, plain_layers() if plain else nullcontext():
        gan = config.build_step(torch.device("cpu"), VOCABULARY)
        for rows in (1, shape.rows):  # the first creates the optimisers' moments
            batch = batch_of(shape._replace(rows=rows), config.data.segment)
            plain_step(gan, batch) if plain else gan(batch, 0, 0)
    return float(tensors.peak) / MIB


def main() -> bool:
    met = []
    for recipe, shape, options, target in CASES:
        print(f"{recipe}, {shape}: the plain step takes {peak_mib(recipe, shape, [], plain=True):,.0f} MiB")
        met.append(verdict(f"  ours with {' '.join(options)}", peak_mib(recipe, shape, options, plain=False), target))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
