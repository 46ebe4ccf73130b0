"""Finding how much memory is free, and keeping a run within its budget."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tenuto.memory.usage import resident
from tenuto.runtime.distributed import local_ranks
from tenuto.runtime.messages import warn
from tenuto.runtime.units import MIB, gib

CUDA_LIBRARIES = 400 * MIB  # an allowance for what cuDNN, cuBLAS and NCCL allocate outside PyTorch
CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # options of glibc's mallopt
POLL_SECONDS = 0.005
LEEWAY = 1.06  # how far the heap may exceed the estimate before it is trimmed, if the budget allows


def free(device: torch.device) -> float:
    """The most memory that this process could use, including what it has now."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - CUDA_LIBRARIES
    available = psutil.virtual_memory().available
    for limit, usage, key in CGROUP_FILES:  # a container's limit, which psutil does not see
        with suppress(OSError, ValueError):
            cap, words = (Path("/sys/fs/cgroup", name).read_text(encoding="utf-8").split() for name in (limit, usage))
            available = min(available, int(cap[0]) - int(words[words.index(key) + 1]))
    if device.type == "mps":
        return min(available, torch.mps.recommended_max_memory())
    return 0.9 * available / local_ranks().world_size + resident()


@contextmanager
def enforced(device: torch.device, expected: float, budget: float) -> Iterator[None]:
    """Keep the process within `budget`. Unmap any checkpoint first, or its pages would count as those of a library."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(budget / total, 1.0), device)
        try:
            with _expandable_segments(device):
                yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
    elif device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        with _heap_below(expected, budget):
            yield
    else:
        yield


@contextmanager
def _expandable_segments(device: torch.device) -> Iterator[None]:
    """Let CUDA's allocator grow its blocks, so that it reserves little more than the tensors take."""
    if platform.system() != "Linux" or any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        yield  # they exist only on Linux, and the user's own settings come first
        return
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
    configure("expandable_segments:True")
    try:
        torch.empty(32 * MIB, dtype=torch.uint8, device=device)
    except RuntimeError:  # some drivers and virtual GPUs refuse them
        configure("expandable_segments:False")
    try:
        yield
    finally:
        configure("expandable_segments:False")


@contextmanager
def _heap_below(expected: float, budget: float) -> Iterator[None]:
    """Make glibc reuse freed memory, and return it to the system only when the process nears its expected peak.

    By default it maps each large tensor anew, which costs page faults, and never returns the gaps between small ones.
    """
    libc, done = ctypes.CDLL(None), threading.Event()
    process, libraries = psutil.Process(), 0

    def used() -> int:
        """Resident memory. Shared libraries count at their largest, since evicted pages of theirs will come back."""
        nonlocal libraries
        memory = process.memory_info()
        libraries = max(libraries, memory.shared)
        return int(memory.rss - memory.shared + libraries)

    def watch() -> None:
        threshold, warned = min(LEEWAY * expected, 0.98 * budget), False
        while not done.wait(POLL_SECONDS):
            if used() > threshold:
                libc.malloc_trim(0)
                threshold = max(threshold, min(1.02 * (needed := used()), 0.98 * budget), 1.005 * needed)
                if needed > budget and not warned:
                    warned = True
                    warn(f"this process needs {gib(needed)}, over its budget. Lower train.micro_batch.")

    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_TRIM_THRESHOLD, 64 * MIB)
        libc.malloc_trim(0)
