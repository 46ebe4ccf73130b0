"""`tenuto say`: from text to a file, a piece at a time."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tenuto import limits
from tenuto.files import decode, read_within
from tenuto.loading import load
from tenuto.messages import TenutoError
from tenuto.vocode import write_sound
from tenuto.voice import Voice


def say(
    model: str,
    text: str | Path,
    output: Path,
    options: dict[str, Any],
    device: str | None,
    config: Path | None,
) -> None:
    """`text` is the words themselves, or a file that holds them; the file - is the standard input."""
    if isinstance(text, Path):
        if output.exists() and text.exists() and output.samefile(text):
            raise TenutoError(f"{output} is the input and would be overwritten. Give -o another name.")
        with nullcontext(sys.stdin.buffer) if str(text) == "-" else text.open("rb") as file:
            source, text = text, decode(read_within(file, str(text), limits.TEXT))
        if "\0" in text:
            raise TenutoError(f"{source} is not plain text. Save it as UTF-8.")
    voice = load(model, device, config=config)
    if not isinstance(voice, Voice):
        raise TenutoError(f"{model} is a vocoder and reads no text. Use `tenuto vocode`, or train a vits recipe.")
    write_sound(output, voice.stream(text, **options), voice.sample_rate)
