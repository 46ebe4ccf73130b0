"""Choosing the device and the precision, and PyTorch's settings for them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from tenuto.runtime.distributed import local_ranks
from tenuto.runtime.messages import TenutoError

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MAX_GRAPHS = 256  # torch.compile's limit per method; all sub-discriminators share one, and each needs three graphs


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or the best one present: CUDA, then Apple's, then the CPU. Each rank takes its own card."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    local, chosen = local_ranks(), present[0].split(":")[0] if name in (None, "auto") else str(name).strip().lower()
    if local.world_size > 1 and chosen.startswith("cuda:"):
        raise TenutoError(f"All ranks would share {chosen}. Give --device cuda, and choose by CUDA_VISIBLE_DEVICES.")
    chosen = f"cuda:{local.rank}" if chosen == "cuda" else chosen
    if chosen not in present:
        raise TenutoError(f"There is no device '{chosen}' here. Choose from: auto, {', '.join(present)}.")
    return torch.device(chosen)


def pick_precision(precision: Precision, device: torch.device) -> Precision:
    """Resolve `auto`: half precision on CUDA, where it is reliably faster, and fp32 elsewhere."""
    if device.type != "cuda":
        if precision == "tf32":
            raise TenutoError("train.precision=tf32 is for NVIDIA cards. Use fp32 here.")
        return "fp32" if precision == "auto" else precision
    has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
    if precision in ("bf16", "tf32") and not has_bf16:
        raise TenutoError(f"{describe_device(device)} has no {precision} arithmetic. Use train.precision=fp16.")
    if precision == "auto":
        return "bf16" if has_bf16 else "fp16"
    return precision


@contextmanager
def tuned(precision: Precision, device: torch.device, compiled: bool) -> Iterator[None]:
    """Apply the settings for training, and restore the caller's afterwards. cuDNN autotunes, since shapes are few."""
    with ExitStack() as stack:
        if compiled:
            stack.enter_context(torch._dynamo.config.patch(cache_size_limit=MAX_GRAPHS))
        if device.type == "cuda":
            # Under autocast, the matrix products that stay in fp32 are those that need its full precision.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
            stack.enter_context(torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=precision != "fp32"))
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception type for this. Other errors are recognised by their text."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def send(arrays: Any, device: torch.device) -> Any:
    """Copy an array, or lists and tuples of them, to the device. On CUDA, the copy does not block the host."""
    if isinstance(arrays, list | tuple):
        return getattr(arrays, "_make", list)(send(each, device) for each in arrays)  # a named tuple stays one
    tensor = torch.as_tensor(arrays)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
