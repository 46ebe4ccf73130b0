"""Train GAN vocoders and VITS voices in memory that is set by the configuration. The public API is `__all__`."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenuto.inference.load import load
    from tenuto.inference.vocoder import Vocoder
    from tenuto.inference.voice import Voice
    from tenuto.runtime.messages import TenutoError
    from tenuto.training.launch import train

__version__ = "0.1.0"
__all__ = ["TenutoError", "Vocoder", "Voice", "load", "train"]

# Both libraries report their use by default, and read these when they are imported. espeak imports onnxruntime.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# In a clone without symlinks, tenuto/models is a text file and the real folders are one level up.
if not (Path(__file__).parent / "models").is_dir():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and the loader's workers never wait for torch."""
    modules = {
        "TenutoError": "runtime.messages",
        "Vocoder": "inference.vocoder",
        "Voice": "inference.voice",
        "load": "inference.load",
        "train": "training.launch",
    }
    if name not in modules:
        raise AttributeError(f"module 'tenuto' has no attribute {name!r}")
    return getattr(import_module(f"tenuto.{modules[name]}"), name)
