"""`tenuto say`: from text to a file, a piece at a time."""

import sys
from pathlib import Path
from typing import Any

from tenuto.files import decode, read_text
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
        source, text = text, decode(sys.stdin.buffer.read()) if str(text) == "-" else read_text(text)
        if "\0" in text:
            raise TenutoError(f"{source} is not plain text. Save it as UTF-8.")
    voice = load(model, device, config=config)
    if not isinstance(voice, Voice):
        raise TenutoError(f"{model} is a vocoder and reads no text. Use `tenuto vocode`, or train a vits recipe.")
    write_sound(output, voice.stream(text, **options), voice.sample_rate)
