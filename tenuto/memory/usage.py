"""Measuring memory: that of the process, of the device, and of live tensors."""

import weakref
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tenuto.runtime.units import MIB


def resident() -> int:
    return psutil.Process().memory_info().rss


def held(device: torch.device) -> int:
    """The bytes that --memory limits: reserved memory on a GPU, and resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else resident()


def memory_metrics(device: torch.device) -> dict[str, float]:
    """Memory in MiB, for the log. On CUDA, the peak is the highest value since the last call."""
    metrics = {"resident": resident()}
    if device.type != "cpu":
        metrics["device_reserved"] = held(device)
    if device.type == "cuda":
        metrics["device_peak"] = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    return {f"memory/{name}_mib": size / MIB for name, size in metrics.items()}


def tensors_in(values: list[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, some of which may be lists."""
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for several in lists for each in several if isinstance(each, torch.Tensor)]


class LiveTensors(TorchDispatchMode):
    """While active, counts the bytes of every storage that an operator touches, until that storage is freed.

    The count is the same on any device. It leaves out what kernels and allocators keep for themselves.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(func, args, kwargs or {})
        tensors = tensors_in([*args, result])
        for storage in map(torch.Tensor.untyped_storage, tensors):
            if id(storage) not in self._sizes:
                weakref.finalize(storage, self._release, id(storage))
                self._sizes[id(storage)] = 0
            if storage.nbytes() != self._sizes[id(storage)]:
                self.changed(self._sizes[id(storage)], storage.nbytes())
                self._sizes[id(storage)] = storage.nbytes()
        self.ran(func, tensors)
        return result

    def run(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def _release(self, key: int) -> None:
        self.changed(self._sizes.pop(key), 0)

    def changed(self, before: int, after: int) -> None:
        self.live += after - before

    def ran(self, operator: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        self.peak = max(self.peak, self.live)
