"""Lists of up to 1.3 million clips: the time to start, the size of the index, and the workers through an epoch.

The clips are hard links to a few files of a fortieth of a second, so the time is that of everything but long decoding.
"""

import argparse
import os
import pickle
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from measure import apart, tree, verdict
from tenuto.data.audio import write_pieces
from tenuto.data.crops import CropLoader
from tenuto.runtime.units import MIB

TEXT, PER_FOLDER = "Go.", 10_000


def write_list(folder: Path, count: int) -> Path:
    names = [f"speaker_{number // PER_FOLDER:03d}/clip_{number:07d}.wav" for number in range(count)]
    for number, name in enumerate(names):
        if number % PER_FOLDER == 0:
            write_pieces(first := folder / name, [np.full(200, 0.1, np.float32)], 8000)
        else:
            os.link(first, folder / name)
    (folder / "list.txt").write_text("".join(f"{name}|{TEXT}\n" for name in names), encoding="utf-8")
    return folder / "list.txt"


def measure(listing: Path) -> tuple[float, float, list[float]]:
    """Seconds until a voice's batches are planned, bytes a clip, and the workers' MiB at each tenth of an epoch."""
    from tenuto.config.recipes import load_recipe
    from tenuto.training.dataset import load_data

    config, start = load_recipe("vits_small", ["audio.sample_rate=48000"]), time.process_time()
    corpus = load_data(config, [listing], None, None).split.training
    seconds, size = time.process_time() - start, len(pickle.dumps(corpus)) / len(corpus) - 2 * len(TEXT)
    loader, levels = CropLoader(corpus, 256, 0, 8000, 128), []
    with closing(loader.batches(0, 0, workers=1)) as batches:
        for _ in range(10):
            for _ in islice(batches, -(-loader.steps_per_epoch // 10)):
                pass
            sizes = tree(psutil.Process(), lambda each: each.memory_info().rss - each.memory_info().shared)
            levels.append(sum(sizes[1:]) / MIB)
    return seconds, size, levels


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[13_000, 130_000, 1_300_000])
    paces, met = [], []
    for count in parser.parse_args().counts:
        with TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            seconds, size, levels = apart(measure, write_list(Path(scratch), count))
        paces.append(seconds / count)
        print(f"{count:,} clips: {seconds:.1f} CPU seconds; workers' MiB:", *(f"{level:.1f}" for level in levels))
        met += [
            verdict("  bytes a clip", size, 300),
            verdict("  workers' rise, MiB", levels[-1] - levels[1], 2),  # Python takes memory a MiB at a time
        ]
    return verdict("time a clip, the longest list's over the shortest's", paces[-1] / paces[0], 1.2) and all(met)


if __name__ == "__main__":
    sys.exit(not main())
