"""Opening a stranger's tensor file. It runs no code, and takes little more memory than its size on disk."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tenuto.runtime.messages import TenutoError

MAX_INFLATION = 4  # of a zipped checkpoint. PyTorch does not compress, and weights hardly can be
MAX_PICKLE = 2**26


class UnreadableError(TenutoError):
    """The file is damaged, or is not of the kind wanted."""


class _Inert(dict[Any, Any]):
    """Stands in for a pickled path, optimiser or function, so that nothing of it is imported or run."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_tensors(path: Path, lazy: bool = True) -> dict[str, Any]:
    """With `lazy`, tensors are read from disk only as they are used, and checksums are not verified."""
    with path.open("rb") as file:  # a file that we may not read is not a damaged one
        archive = zipfile.is_zipfile(file)  # PyTorch wrote another format until 1.6
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if b"bytearray" in _pickle_of(path, archive, lazy):  # the one thing that the safe unpickler fills to any size
            raise ValueError
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if archive else []
        # The safe unpickler fills only true dictionaries. It needs a separate object for each name.
        stand_ins: list[Any] = [
            ((lambda *_: {}) if name.endswith("dict") else type("Inert", (_Inert,), {}), name) for name in names
        ]
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins):
            content = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=archive and lazy))
        _check_sizes(content, path.stat().st_size)
    except MemoryError:
        raise
    except Exception:  # a broken file can fail in any way
        raise UnreadableError(
            f"{path} is damaged, is no checkpoint, or could be opened only by running code in it, which tenuto never "
            "does. Copy it again, or have its maker save the state dict alone."
        ) from None
    return content


def _pickle_of(path: Path, archive: bool, lazy: bool) -> bytes:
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
    """A few bytes can describe a tensor of any size, by strides of zero."""
    waiting, seen, numbers = [content], set(), 0
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            numbers += value.numel() if isinstance(value, torch.Tensor) else 0
            waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if numbers > MAX_INFLATION * size:
        raise ValueError
