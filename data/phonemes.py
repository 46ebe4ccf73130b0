"""espeak-ng's phonemes through piper-tts, the one route that gives exactly Piper's."""

import hashlib
import os
import re
import sqlite3
import threading
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from tenuto.messages import TenutoError, warn

PIPER_ROWS = 256
SAVE_EVERY = 1000  # transcripts
_LOCK = threading.Lock()  # espeak's state is global


@cache
def _espeak() -> Any:
    try:
        from piper import voice
        from piper.phonemize_espeak import EspeakPhonemizer
    except ImportError:
        raise TenutoError(
            "espeak phonemes need the phonemes extra: run `pip install piper-tts`, or `pip install '.[phonemes]'` in "
            "tenuto's folder."
        ) from None
    # Starting espeak a second time frees tables that are in use, so a program that also runs Piper shares its instance.
    shared, name = vars(voice), "_ESPEAK_PHONEMIZER"
    shared[name] = shared.get(name) or EspeakPhonemizer()
    return shared[name]


def piper_table() -> dict[str, int]:
    """Piper's id for each phoneme. Its three framing marks are not phonemes."""
    _espeak()
    from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

    return {symbol: ids[0] for symbol, ids in DEFAULT_PHONEME_ID_MAP.items() if symbol not in ("_", "^", "$")}


def phonemise(text: str, language: str) -> str:
    """The sentences that espeak finds, a line each. What stands in [[double brackets]] is taken as phonemes."""
    if not language:
        raise TenutoError("espeak needs a language. Set text.language=en-us, or write --data PATH,language=en-us.")
    parts = re.split(r"( ?\[\[.*?\]\] ?)", text)
    parts[1::2] = [re.sub(r"\[\[\s*|\s*\]\]", "", raw) for raw in parts[1::2]]
    espeak = _espeak()
    try:
        with _LOCK:
            parts[::2] = ["\n".join(map("".join, espeak.phonemize(language, plain))) for plain in parts[::2]]
    except RuntimeError:
        raise TenutoError(f"espeak has no language {language!r}. Its codes look like en-us, en, de or fa.") from None
    return "\n".join(filter(None, "".join(parts).split("\n")))


class PhonemeCache:
    """`phonemise`, remembered in the user's cache folder by text, language and version. A failure costs only time."""

    def __init__(self) -> None:
        self.path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tenuto", "phonemes.sqlite")
        self._database: sqlite3.Connection | None = None
        self._new: dict[bytes, str] = {}

    def __enter__(self) -> Self:
        _espeak()
        self._version = version("piper-tts")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=30)
            self._database.execute("CREATE TABLE IF NOT EXISTS phonemes (key BLOB PRIMARY KEY, symbols TEXT)")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        if self._database:
            self._database.close()

    def __call__(self, text: str, language: str) -> str:
        key = hashlib.sha256(f"{self._version}\0{language}\0{text}".encode()).digest()
        try:
            query = "SELECT symbols FROM phonemes WHERE key = ?"
            if self._database and (rows := self._database.execute(query, [key]).fetchall()):
                return str(rows[0][0])
        except sqlite3.Error as error:
            self._give_up(error)
        if len(self._new) >= SAVE_EVERY:
            self._save()
        if key not in self._new:
            self._new[key] = phonemise(text, language)
        return self._new[key]

    def _save(self) -> None:
        try:
            if self._database:
                with self._database:  # one short transaction: a kill or a second process finds all of it or none
                    self._database.executemany("INSERT OR IGNORE INTO phonemes VALUES (?, ?)", self._new.items())
        except sqlite3.Error as error:
            self._give_up(error)
        self._new.clear()

    def _give_up(self, error: Exception) -> None:
        warn(f"going on without the phoneme cache, {self.path}: {error}. It is safe to delete.")
        if self._database:
            self._database.close()
        self._database = None
