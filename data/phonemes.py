"""Phonemising with espeak-ng. It is called through piper-tts, because other builds of it give other phonemes."""

import re
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

from tenuto.data.cache import Cache
from tenuto.runtime.messages import TenutoError, extra

PIPER_ROWS = 256


@cache
def _espeak() -> tuple[Any, Any]:
    """The phonemiser, and the lock that guards its global state.

    Initialising espeak a second time frees tables that are still in use, so both are shared with Piper's own module.
    """
    shared, name = vars(extra("piper.voice", "phonemes", "piper-tts")), "_ESPEAK_PHONEMIZER"
    shared[name] = shared.get(name) or import_module("piper.phonemize_espeak").EspeakPhonemizer()
    return shared[name], shared.setdefault(f"{name}_LOCK", threading.Lock())


def piper_table() -> dict[str, int]:
    """Piper's id for each phoneme, without its BOS, blank and EOS."""
    _espeak()
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    return {symbol: ids[0] for symbol, ids in DEFAULT_PHONEME_ID_MAP.items() if symbol not in ("_", "^", "$")}


def phonemise(text: str, language: str) -> str:
    """The phonemes of the text, one sentence a line. Text in [[double brackets]] is passed through as phonemes."""
    if not language:
        raise TenutoError("espeak needs a language. Set text.language=en-us, or write --data PATH,language=en-us.")
    parts = re.split(r"( ?\[\[.*?\]\] ?)", text)
    parts[1::2] = [re.sub(r"\[\[\s*|\s*\]\]", "", raw) for raw in parts[1::2]]
    espeak, lock = _espeak()
    try:
        with lock:
            parts[::2] = ["\n".join(map("".join, espeak.phonemize(language, plain))) for plain in parts[::2]]
    except RuntimeError:
        raise TenutoError(f"espeak has no language {language!r}. Its codes look like en-us, en, de or fa.") from None
    return "\n".join(filter(None, "".join(parts).split("\n")))


def remembering(cache: Cache) -> Callable[[str, str], str]:
    """`phonemise`, with its results kept in `cache`."""
    _espeak()
    release = version("piper-tts")

    def remembered(text: str, language: str) -> str:
        if (symbols := cache.get(key := f"{release}\0{language}\0{text}")) is None:
            cache.put(key, symbols := phonemise(text, language))
        return symbols

    return remembered
