"""Reading batches of crops, in this process or ahead of time in spawned workers.

The workers are a plain process pool. PyTorch's DataLoader would import torch into each one, and reports a worker's
death by raising from a signal handler, which can strike between the two halves of a step.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from tenuto.data.audio import AudioError, Wave, read_crop
from tenuto.data.sampler import Crop
from tenuto.messages import RunError, warn


@dataclass(frozen=True)
class DataConfig:
    segment: PositiveInt = 8192
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.05
    workers: NonNegativeInt | None = None


class Batch(NamedTuple):
    audio: Wave  # (B, T)
    paths: list[Path]


Reading = list[tuple[Path, Wave | str]]
"""Each crop's samples, or why there are none."""


def load_batches(plans: Iterator[list[Crop]], sample_rate: int, segment: int, workers: int) -> Generator[Batch]:
    """One batch per plan. A crop that cannot be read is named once and replaced by another of its batch."""
    read = partial(_read, sample_rate=sample_rate, segment=segment)
    named: set[Path] = set()
    with closing(_in_workers(read, plans, workers) if workers else (read(plan) for plan in plans)) as readings:
        for reading in readings:
            good = [(path, wave) for path, wave in reading if not isinstance(wave, str)]
            for path, problem in reading:
                if isinstance(problem, str) and path not in named:
                    named.add(path)
                    warn(f"{problem}. Other crops take its place wherever it cannot be read.")
            # With nothing to read, NaN makes the step skip this batch, and stops the run if it goes on.
            good = good or [(path, np.full(segment, np.nan, np.float32)) for path, _ in reading]
            paths, waves = zip(*(good[row % len(good)] for row in range(len(reading))), strict=True)
            yield Batch(np.stack(waves), list(paths))


def _read(plan: list[Crop], sample_rate: int, segment: int) -> Reading:
    reading: Reading = []
    for path, position in plan:
        try:
            reading.append((path, read_crop(path, sample_rate, segment, position)))
        except AudioError as error:
            reading.append((path, str(error)))
    return reading


def _in_workers(read: Callable[[list[Crop]], Reading], plans: Iterator[list[Crop]], workers: int) -> Generator[Reading]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    try:
        ahead = deque(pool.submit(read, plan) for plan in islice(plans, 2 * workers))
        while ahead:
            ahead.extend(pool.submit(read, plan) for plan in islice(plans, 1))
            yield ahead.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            "A loader worker died. Lower data.workers if memory ran out; in a script, call tenuto.train under "
            "`if __name__ == '__main__':`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the trainer, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
