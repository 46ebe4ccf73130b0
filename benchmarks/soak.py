"""A long run with workers, validations, samples and saves. The whole process tree must stay level (Linux)."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from measure import data_parser, metrics, start, tree, verdict
from tenuto.runtime.units import MIB

OPTIONS = ("--batch-size=4", "data.workers=2", "train.reconstruction_steps=0", "--steps=10000000")
NAMES = ("memory without libraries' pages, MiB", "open files", "threads")


def reading(process: psutil.Process) -> tuple[float, int, int]:
    """Pages of files are left out: the kernel takes idle ones back, which would hide growth."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / MIB, process.num_fds(), process.num_threads()


def main() -> bool:
    parser = data_parser(__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--minutes", type=float, default=60)
    args, readings = parser.parse_args(), []
    with TemporaryDirectory() as run:
        often = [f"train.{key}_every=40" for key in ("log", "validate", "save")]
        process = start(
            "train", args.recipe, "--data", args.data, "--out", run, f"--time={args.minutes}m", *OPTIONS, *often
        )
        while process.poll() is None:
            if found := tree(psutil.Process(process.pid), reading):
                readings.append(np.sum(found, 0))
            time.sleep(1)
        lines = metrics(Path(run), "val/mel")
    print(f"{args.recipe}: {lines[-1]['step']:,} steps, {lines[-1]['epoch']:,} epochs, {len(lines)} validations")
    sixths, met = np.array_split(np.array(readings), 6), [process.returncode == 0]
    for column, name in enumerate(NAMES):
        levels = [np.quantile(part[:, column], 0.9) for part in sixths]
        print(f"{name}, ninth decile of each sixth:", *(f"{level:.0f}" for level in levels))
        met.append(verdict("  rise from the second to the last, %", 100 * (levels[-1] / levels[1] - 1), 3))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
