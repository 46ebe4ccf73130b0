"""Peak bytes of live tensors in real fp32 steps of `hifigan_v1`, optimiser state included, under several plans."""

import argparse
import sys

import torch

from measure import verdict
from tenuto.devices import describe_device, pick_device
from tenuto.memory import LiveTensors
from tenuto.recipes import load_recipe
from tenuto.units import MIB

PLANS = ("train.checkpointing=false", "train.checkpointing=true", "train.micro_batch=2")


def peak_mib(plan: str, device: torch.device) -> float:
    config = load_recipe("hifigan_v1", ["train.precision=fp32", plan])
    with LiveTensors() as tensors:
        gan = config.build_step(device)
        batch = 0.1 * torch.randn(config.train.batch_size, config.data.segment, device=device)
        for step in range(2):  # the first creates the optimisers' moments
            gan(batch, step, config.optimizer.learning_rate)
    return float(tensors.peak) / MIB


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = pick_device(parser.parse_args().device)
    print(f"hifigan_v1, batch 16, on {describe_device(device)}")
    peaks = {}
    for plan in PLANS:
        peaks[plan] = peak_mib(plan, device)
        print(f"{plan}: {peaks[plan]:,.0f} MiB")
    return verdict("with checkpointing, MiB", peaks["train.checkpointing=true"], 2500)


if __name__ == "__main__":
    sys.exit(not main())
