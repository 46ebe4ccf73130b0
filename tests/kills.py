"""A run is killed again and again, and must end bit-identical to one that was left alone.

The tests kill it once in each stage, and the benchmarks many times.
"""

import json
import os
import signal
import time
from itertools import cycle

from faults import Job
from helpers import TINY, assert_identical, stored
from tenuto.config.recipes import load_recipe

SIGNALS = (signal.SIGKILL, signal.SIGHUP, signal.SIGKILL, signal.SIGTERM)
COMMON = ("train.log_every=1", "train.save_every=3", "train.validate_every=10")


def _kill_repeatedly(start, run, stages, per_stage, random):
    """`stages` gives each name its steps. Returns the stage that each signal arrived in, and the signal."""
    kills, step, signals = [], 0, cycle(SIGNALS)
    for steps in stages.values():
        for moment in sorted(random.sample(steps[: len(steps) // 2], per_stage)):
            job, number = start(run), next(signals)
            job.wait_for_step(max(moment, step + 1))
            time.sleep(random.uniform(0, 0.05))  # into a step, a save or a validation
            os.killpg(job.process.pid, number)
            job.expect_exit(-number if number == signal.SIGKILL else 128 + number)
            step = job.step()
            kills.append((next(name for name in stages if step in stages[name]), number))
    for folder in (run, unbroken := run.with_name(f"{run.name}_unbroken")):
        start(folder).expect_exit(0, "Finished")
    assert_identical(*(stored(folder / "checkpoints/final.pt")["state"] for folder in (run, unbroken)))
    return kills


def kill_a_vocoder(corpus, run, per_stage, random):
    """A tiny HiFi-GAN with Muon and averaged weights, before and after its discriminators join."""
    half = 12 + 8 * per_stage
    options = [*COMMON, f"train.reconstruction_steps={half}", "train.ema=0.9", "optimizer.muon=true"]
    stages = {"reconstruction": range(half), "adversarial": range(half, 2 * half)}
    return _kill_repeatedly(
        lambda folder: Job(corpus, folder, *options, recipe=TINY, steps=2 * half), run, stages, per_stage, random
    )


def kill_a_finetune(base, corpus, run, per_stage, random):
    """vits_finetune_long from a tiny voice."""
    length, recipe = 12 + 8 * per_stage, load_recipe("vits_finetune_long").to_dict()["stages"]
    options = [f"stages.{name}={json.dumps(stage | {'steps': length})}" for name, stage in recipe.items()]
    options += [*COMMON, f"--from={base}", "data.segment=512", "model.posterior_layers=1", "train.mos=false"]
    options += ["discriminators.log_stft={windows: [64], width: 0.25}"]
    stages = {name: range(index * length, (index + 1) * length) for index, name in enumerate(recipe)}
    return _kill_repeatedly(
        lambda folder: Job(corpus, folder, *options, recipe="vits_finetune", steps=None), run, stages, per_stage, random
    )
