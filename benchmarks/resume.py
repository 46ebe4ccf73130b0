"""Kill a `vits_small` run at random moments, resume it, and compare every stored tensor with an unbroken run's."""

import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.utils._pytree import tree_leaves

from measure import data_parser, metrics, start

KILLS_AFTER = (25, 60, 95)  # steps; the critics join after 50
OPTIONS = ("--steps", 130, "train.reconstruction_steps=50", "train.save_every=10", "train.log_every=1")


def train(data: Path, run: Path, kill_after: int | None = None) -> None:
    process = start("train", "vits_small", "--data", data, "--out", run, *OPTIONS, "model.durations=stochastic")
    while kill_after and process.poll() is None and len(metrics(run, "loss/mel")) < kill_after:
        time.sleep(0.05)
    if kill_after:
        time.sleep(random.uniform(0, 0.5))
        process.kill()
        print(f"killed after step {len(metrics(run, 'loss/mel'))}")
    if bool(process.wait()) != bool(kill_after):
        sys.exit(f"training ended with status {process.returncode}")


def main() -> bool:
    data = data_parser(__doc__).parse_args().data
    with TemporaryDirectory() as unbroken, TemporaryDirectory() as broken:
        train(data, Path(unbroken))
        for step in (*KILLS_AFTER, None):
            train(data, Path(broken), step)
        states = (torch.load(Path(run, "checkpoints/final.pt"))["state"] for run in (unbroken, broken))
        equal = [torch.equal(*pair) for pair in zip(*map(tree_leaves, states), strict=True)]
    print(f"{sum(equal):,} of {len(equal):,} tensors are bit-identical")
    return all(equal)


if __name__ == "__main__":
    sys.exit(not main())
