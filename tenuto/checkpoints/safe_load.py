"""Reading an untrusted tensor file. No code in it runs, and it takes little more memory than its size on disk."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tenuto.runtime.messages import TenutoError

MAX_INFLATION = 4  # unzipped size / file size. PyTorch does not compress, and weights compress poorly
MAX_PICKLE = 2**26


class UnreadableError(TenutoError):
    """The file is damaged, or is not a checkpoint."""


class _Placeholder(dict[Any, Any]):
    """Replaces a pickled path, optimiser or function, so that its real class is never imported or run."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_tensors(path: Path, lazy: bool = True) -> dict[str, Any]:
    """Read a PyTorch or safetensors file. With `lazy`, it is memory-mapped and its checksums are not verified."""
    with path.open("rb") as file:  # outside the `try`: a permission error does not mean damage
        archive = zipfile.is_zipfile(file)  # PyTorch has written zip archives since 1.6
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if b"bytearray" in _read_pickle(path, archive, lazy):  # the safe unpickler would allocate any size
            raise ValueError
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if archive else []
        # The safe unpickler sets items only on real dicts, and it needs a distinct object for each name.
        placeholders: list[Any] = [
            ((lambda *_: {}) if name.endswith("dict") else type("Placeholder", (_Placeholder,), {}), name)
            for name in names
        ]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(placeholders):
            content = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=archive and lazy))
        _check_sizes(content, path.stat().st_size)
    except MemoryError:
        raise
    except Exception:  # a broken file can fail in any way
        raise UnreadableError(
            f"{path} is damaged, is not a checkpoint, or can be opened only by running code in it, which tenuto never "
            "does. Copy it again, or ask its author to save only the state dict."
        ) from None
    return content


def _read_pickle(path: Path, archive: bool, lazy: bool) -> bytes:
    if not archive:
        with path.open("rb") as file:
            return file.read(MAX_PICKLE)
    with zipfile.ZipFile(path) as zipped:
        (pickle,) = (each for each in zipped.infolist() if each.filename.lower().endswith("/data.pkl"))
        inflated = sum(each.file_size for each in zipped.infolist())
        if inflated > MAX_INFLATION * path.stat().st_size or pickle.file_size > MAX_PICKLE:
            raise ValueError
        if not lazy and zipped.testzip():
            raise ValueError
        return zipped.read(pickle)


def _check_sizes(content: Any, size: int) -> None:
    """Refuse tensors that are far larger than the file. With a stride of zero, a few bytes can describe any size."""
    waiting, seen, elements = [content], set(), 0
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            elements += value.numel() if isinstance(value, torch.Tensor) else 0
            waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if elements > MAX_INFLATION * size:
        raise ValueError
