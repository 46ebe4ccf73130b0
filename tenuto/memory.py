"""Measuring memory: what the process and the device hold, and the bytes of live tensors."""

import weakref
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20


def memory_figures(device: torch.device) -> dict[str, float]:
    """In MiB. A CUDA card's peak is that since the last call."""
    figures = {"resident": psutil.Process().memory_info().rss}
    if device.type == "cuda":
        figures["device_reserved"] = torch.cuda.memory_reserved(device)
        figures["device_peak"] = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "mps":
        figures["device_reserved"] = torch.mps.driver_allocated_memory()
    return {f"memory/{name}_mib": size / MIB for name, size in figures.items()}


class LiveTensors(TorchDispatchMode):
    """While active, counts the bytes of every storage that an operator touches, until that storage is freed.

    The count is the same on any device. It leaves out what kernels and allocators keep for themselves.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs, result)):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in self._sizes:
                    weakref.finalize(storage, self._release, id(storage))
                self.live += storage.nbytes() - self._sizes.get(id(storage), 0)
                self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
