"""Choosing the device and the precision, and PyTorch's settings for them."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map

from tenuto.runtime.distributed import local_ranks
from tenuto.runtime.messages import TenutoError, plural

Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# torch.compile limits the versions of one method. All sub-discriminators share a `forward`, and each needs three.
RECOMPILE_LIMIT = 256
ON_CPU = "To use the CPU instead, give --device cpu."
OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_ALLOC_FAILED",
    "unable to find an engine",  # cuDNN, when no algorithm has room for its workspace
    "Unable to find a valid cuDNN algorithm",
)


def pick_device(name: str | None = None) -> torch.device:
    """The named device, or the best one present: CUDA, then Apple's, then the CPU. Each rank takes its own GPU."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    is_automatic, local = name in (None, "auto"), local_ranks()
    chosen = present[0].split(":")[0] if is_automatic else str(name).strip().lower()
    if (is_automatic or chosen.startswith("cuda")) and "cuda:0" not in present:
        _refuse_unseen_gpu()
    if local.world_size > 1 and chosen.startswith("cuda:"):
        raise TenutoError(f"All ranks would share {chosen}. Give --device cuda, and choose by CUDA_VISIBLE_DEVICES.")
    chosen = f"cuda:{local.rank}" if chosen == "cuda" else chosen
    if chosen not in present:
        raise TenutoError(f"There is no device '{chosen}' here. Choose from: auto, {', '.join(present)}.")
    if chosen.startswith("cuda"):
        _refuse_gpu_without_kernels(torch.device(chosen))
    return torch.device(chosen)


def _refuse_unseen_gpu() -> None:
    """Raise if this machine has an NVIDIA GPU that PyTorch does not see, and that the user did not hide."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if "GPU 0" not in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace").stdout:
        return
    if torch.version.cuda is None:
        raise TenutoError(
            f"This PyTorch was built without CUDA. To use the GPU, install a CUDA build from pytorch.org. {ON_CPU}"
        )
    raise TenutoError(
        f"This PyTorch, built for CUDA {torch.version.cuda}, cannot use the GPU. If nvidia-smi shows a lower CUDA "
        f"version, update the driver or install a build for that version from pytorch.org. {ON_CPU}"
    )


def _refuse_gpu_without_kernels(device: torch.device) -> None:
    """Machine code (sm_80) runs on later GPUs of its major version. PTX code (compute_80) runs on all later ones."""
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    found = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # AMD's builds have neither
    built = [(kind, int(number)) for kind, number in found]
    earlier = [(kind, number) for kind, number in built if number <= capability]
    if built and not any(kind == "compute" or number // 10 == major for kind, number in earlier):
        build = "newest CUDA build" if earlier else "CUDA 12.6 build (cu126)"
        raise TenutoError(
            f"This PyTorch has no kernels for {describe_device(device)}, which needs sm_{capability}. Install the "
            f"{build} of torch and torchaudio from pytorch.org. {ON_CPU}"
        )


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


def check_compiler(device: torch.device) -> None:
    if device.type == "cuda" and not find_spec("triton"):
        raise TenutoError(
            "train.compile=true needs Triton, which is not installed. Install it (on Windows, `pip install "
            "triton-windows`), or leave train.compile out."
        )


@contextmanager
def training_settings(precision: Precision, device: torch.device, compiled: bool) -> Iterator[None]:
    """Apply PyTorch's global settings for a training step, and restore the caller's afterwards."""
    with ExitStack() as stack:
        if compiled:
            stack.enter_context(torch._dynamo.config.patch(cache_size_limit=RECOMPILE_LIMIT))
            # By default a compiled backward pass runs under the forward's autocast, even for its fp32 layers.
            if hasattr(config := import_module("torch._functorch.config"), "backward_pass_autocast"):
                stack.enter_context(config.patch(backward_pass_autocast="off"))
        if device.type == "cuda":
            stack.enter_context(_setting(torch.backends.cudnn, "benchmark", True))  # there are few shapes to tune for
            stack.enter_context(tf32(precision == "tf32"))
        yield


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Whether CUDA may round fp32 inputs to TF32's 10 bits. PyTorch allows that for convolutions by default.

    PyTorch 2.9 has new settings for this. Reading the old ones raises an error once a program has used the new.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    mode = "tf32" if allowed else "ieee"
    name, value = ("fp32_precision", mode) if hasattr(cudnn, "conv") else ("allow_tf32", allowed)
    with _setting(matmul, name, value), _setting(getattr(cudnn, "conv", cudnn), name, value):
        yield


@contextmanager
def _setting(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception type for this. Other errors are recognised by their text."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        text in str(error) for text in OUT_OF_MEMORY_TEXTS
    )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({plural(torch.get_num_threads(), 'thread')})" if device.type == "cpu" else str(device)


def send(batch: Any, device: torch.device) -> Any:
    """Copy a batch to the device. On CUDA, the copy does not block the host."""
    if device.type == "cuda":
        return tree_map(lambda array: torch.as_tensor(array).pin_memory().to(device, non_blocking=True), batch)
    return tree_map(lambda array: torch.as_tensor(array, device=device), batch)
