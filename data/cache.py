"""A cache of slow results, in an SQLite file in the user's cache folder. If it fails, they are recomputed."""

import os
import sqlite3
from pathlib import Path
from typing import Self

from tenuto.runtime.messages import warn


class Cache:
    """Maps text keys to text values. A key must include everything that its value depends on."""

    def __init__(self, name: str, save_every: int = 5000) -> None:
        self._save_every = save_every
        self.path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tenuto", f"{name}.sqlite")
        self._database: sqlite3.Connection | None = None
        self._new: dict[bytes, str] = {}

    def __enter__(self) -> Self:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=30)
            self._database.execute("CREATE TABLE IF NOT EXISTS texts (key BLOB PRIMARY KEY, text TEXT) WITHOUT ROWID")
        except (OSError, sqlite3.Error) as error:
            self._disable(error)
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        if self._database:
            self._database.close()

    def get(self, key: str) -> str | None:
        stored = _encoded(key)
        try:
            query = "SELECT text FROM texts WHERE key = ?"
            if self._database and (rows := self._database.execute(query, [stored]).fetchall()):
                return str(rows[0][0])
        except sqlite3.Error as error:
            self._disable(error)
        return self._new.get(stored)

    def put(self, key: str, text: str) -> None:
        self._new[_encoded(key)] = text
        if len(self._new) >= self._save_every:
            self._save()

    def _save(self) -> None:
        try:
            if self._database:
                with self._database:  # one transaction, so that a kill cannot leave a partial write
                    self._database.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", sorted(self._new.items()))
        except sqlite3.Error as error:
            self._disable(error)
        self._new.clear()

    def _disable(self, error: Exception) -> None:
        warn(f"going on without the cache {self.path}: {error}. It is safe to delete.")
        if self._database:
            self._database.close()
        self._database = None


def _encoded(key: str) -> bytes:
    """Keys are not hashed. The files of one folder then share database pages, which keeps a large cache fast."""
    return key.encode(errors="surrogatepass")
