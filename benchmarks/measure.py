"""What the benchmarks share. It keeps torch out of the measuring process."""

import argparse
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

Result = TypeVar("Result")

# Leaves without unloading libraries. In CUDA builds of torch that touches some 120 MiB of their pages, which would
# be the peak of every run and so hide the differences between them.
TENUTO = "import os, tenuto.cli; os._exit(tenuto.cli.main())"


def data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder of speech")
    return parser


def start(*arguments: object, log: IO[str] | None = None, device: str = "cpu") -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", TENUTO, *map(str, arguments), "--device", device]
    return subprocess.Popen(command, stdout=log or subprocess.DEVNULL)


def peak_mib(*arguments: object, log: IO[str] | None = None, device: str = "cpu") -> float:
    """Run a tenuto command to its end. Returns the kernel's record of its peak resident memory (Linux)."""
    process = start(*arguments, log=log, device=device)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tenuto {arguments[0]} failed")
    return usage.ru_maxrss / 1024


class Watermark:
    """The kernel's high-water mark of a process's resident memory, which no brief spike can slip past (Linux).

    Some kernels take back idle pages of libraries within minutes. That would hide growth, so they are counted still.
    """

    def __init__(self, pid: int) -> None:
        self.folder, self.files = Path(f"/proc/{pid}"), 0

    def take(self) -> float:
        """In MiB, since the last call."""
        sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", (self.folder / "status").read_text(encoding="utf-8")))
        (self.folder / "clear_refs").write_text("5", encoding="utf-8")
        peak, files = int(sizes.get("VmHWM", 0)), int(sizes.get("RssFile", 0))
        self.files = max(self.files, files)
        return (peak + self.files - files) / 1024


def judged(judge: Path, folder: Path, real: Path) -> dict[str, float]:
    """The shares of DIGIT_SPEAKER*.wav files that `judge` hears as the right digit and as the right speaker."""
    result = subprocess.run([sys.executable, judge, folder, real], capture_output=True, check=True)
    scores: dict[str, float] = json.loads(result.stdout)
    return scores


def metrics(run: Path, key: str) -> list[dict[str, Any]]:
    """The finished lines of a run's metrics that have `key`."""
    path = run / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, lines) if key in line]


def tree(root: psutil.Process, read: Callable[[psutil.Process], Result]) -> list[Result]:
    """A reading of the process and of each below it, less any that end meanwhile."""
    readings, members = [], []
    with suppress(psutil.Error):
        members = [root, *root.children(recursive=True)]
    for process in members:
        with suppress(psutil.Error):
            readings.append(read(process))
    return readings


def apart(function: Callable[..., Result], *arguments: object) -> Result:
    """Call it in a new process, whose memory and allocator owe nothing to this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def verdict(name: str, value: float, at_most: float = math.inf, at_least: float = -math.inf) -> bool:
    target, met = (
        f"at most {at_most:,g}" if at_most < math.inf else f"at least {at_least:,g}",
        at_least <= value <= at_most,
    )
    print(f"{name}: {value:,.3f} (target: {target}) {'met' if met else 'MISSED'}", flush=True)
    return met
