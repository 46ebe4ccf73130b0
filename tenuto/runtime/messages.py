"""Messages for the user: notes on stdout, and warnings and errors on stderr."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from importlib import import_module
from typing import IO, Any, cast

from rich.console import Console

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
EXTRAS = {  # the packages of each extra in pyproject.toml
    "phonemes": "piper-tts py3langid pypinyin unicode-rbnf unidecode wetext",
    "japanese": "piper-tts[ja]",
    "thai": "piper-tts[th]",
    "onnx": "onnx onnxruntime onnxscript",
    "hub": "huggingface_hub",
    "metrics": "pesq pystoi",
    "mos": "distillmos",
    "prepare": "onnxruntime silero-vad",
    "transformers": "transformers",
    "whisper": "jiwer transformers",
}


class TenutoError(Exception):
    """An error that the user can correct. The message names the cause and the cure."""

    exit_status = 2


class RunError(TenutoError):
    """An error that stops a run after it has started."""

    exit_status = 1


class IncompleteStepError(RunError):
    """The run stopped in the middle of a step, so its weights must not be saved."""


class _Stream:
    """sys.stdout or sys.stderr. A closed pipe or terminal, or a full disk, loses messages but does not end a run."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(sys, self._name), attribute)

    def write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if self._name == "stdout" and not isinstance(error, BrokenPipeError):
                warn(f"nothing more is written to stdout: {error.strerror}.")


stdout, stderr = (
    Console(file=cast(IO[str], _Stream(name)), markup=False, emoji=False, highlight=False, soft_wrap=True)
    for name in ("stdout", "stderr")
)


def note(text: str) -> None:
    stdout.print(printable(text, stdout))


def row(heading: str, text: str) -> None:
    note(f"{heading:<15} {text}")


@contextmanager
def muted(wanted: bool) -> Iterator[None]:
    """If `wanted`, hide the warnings within the `with` block."""
    before = stderr.quiet
    stderr.quiet = wanted or before
    try:
        yield
    finally:
        stderr.quiet = before


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the notes and warnings of a first look at a file. The real reading gives them."""
    with muted(True), redirect_stdout(io.StringIO()):
        yield


def warn(text: str, label: str = "warning") -> None:
    # On a shared terminal, only the progress bar's own console can print above the bar.
    console = stdout if stdout.file.isatty() and stderr.file.isatty() and not stdout.quiet else stderr
    console.print(printable(f"{label}: {text}", console))


def printable(text: str, console: Console) -> str:
    """Escape control characters, and those that the terminal's encoding lacks."""
    text = CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def extra(module: str, name: str) -> Any:
    """Import a module that the optional extra `name` installs, or explain how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise TenutoError(f"This needs the {name} extra: run `pip install {EXTRAS[name]}`.") from None


def nearest(word: str, choices: Iterable[str]) -> str:
    return get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def shorten(names: Sequence[str], limit: int = 20) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
