"""Reading batches in this process, or ahead of time in spawned workers.

The workers are a plain process pool. PyTorch's DataLoader would import torch into each one, and reports a worker's
death by raising an exception from a signal handler, which could happen in the middle of a step.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tenuto.runtime.messages import RunError, warn

BatchSpec = TypeVar("BatchSpec")
EVERY_ROW = slice(0, None, 1)


@dataclass(frozen=True)
class DataConfig:
    segment: PositiveInt = 8192
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.05
    workers: NonNegativeInt | None = None
    max_seconds: PositiveFloat = 90.0
    balance: Literal["speaker", "language", "both"] | None = None
    augment: bool = False
    mels: str | None = None


class Batch(NamedTuple):
    arrays: Any  # what the task takes, once on the device: an array, or lists and tuples of arrays
    paths: list[Path]
    problems: dict[Path, str]  # the clips that could not be read and were replaced, each with the reason


def load_batches(read: Callable[[BatchSpec], Batch], plans: Iterator[BatchSpec], workers: int) -> Generator[Batch]:
    """Call `read` on each description of a batch. Warn once about each clip that cannot be read."""
    named: set[Path] = set()
    with closing(_in_workers(read, plans, workers) if workers else (read(plan) for plan in plans)) as batches:
        for batch in batches:
            for path in sorted(batch.problems.keys() - named):
                warn(f"{batch.problems[path]}. Other clips take its place wherever it cannot be read.")
                named.add(path)
            yield batch


def _in_workers(read: Callable[[BatchSpec], Batch], plans: Iterator[BatchSpec], workers: int) -> Generator[Batch]:
    """Read ahead in worker processes. If one dies, start new ones, unless they die before their first batch."""
    waiting = deque(islice(plans, workers + 1))  # memory/planner.py counts these
    while waiting:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
        given = False
        try:
            ahead = deque(pool.submit(read, plan) for plan in waiting)
            while ahead:
                batch = ahead.popleft().result()
                given = True
                waiting.popleft()
                yield batch
                for plan in islice(plans, 1):
                    waiting.append(plan)
                    ahead.append(pool.submit(read, plan))
        except BrokenProcessPool:
            if not given:
                raise RunError(
                    "The loader's workers die as they start. Lower data.workers if memory ran out; in a script, call "
                    "tenuto.train under `if __name__ == '__main__':`."
                ) from None
            warn("a loader worker died. New ones are started, and no batch is lost.")
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """A worker ignores Ctrl-C, which the trainer handles, and exits when the trainer is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Turn string interning off. pathlib interns every file name, and Python 3.12.0 to 3.12.6 never free interned
    # strings, so a worker would grow with each new clip.
    sys.intern = str

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
