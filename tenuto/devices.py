"""Choosing the device and the precision."""

from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map

from tenuto.messages import TenutoError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or the best one present: CUDA, then Apple's, then the CPU."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name is None or name == "auto":
        return torch.device(present[0])
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in present:
        raise TenutoError(f"There is no device '{name}' here. Choose from: auto, {', '.join(present)}.")
    return torch.device(chosen)


def pick_precision(precision: Precision, device: torch.device) -> Precision:
    """Resolve `auto`: half precision on CUDA, where it is reliably faster, and fp32 elsewhere."""
    if device.type != "cuda":
        return "fp32" if precision == "auto" else precision
    has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
    if precision == "bf16" and not has_bf16:
        raise TenutoError(f"{describe_device(device)} has no bf16 arithmetic. Use train.precision=fp16.")
    if precision == "auto":
        return "bf16" if has_bf16 else "fp16"
    return precision


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def send(arrays: Any, device: torch.device) -> Any:
    """Copy an array, or lists and tuples of them, to the device. From pinned memory, CUDA does so without waiting."""

    def copy(array: Any) -> torch.Tensor:
        tensor = torch.as_tensor(array)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    return tree_map(copy, arrays)
