"""A cache of slow results, in an SQLite file in the user's cache folder. If it fails, they are recomputed."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from tenuto.runtime.messages import warn


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tenuto")


class Cache:
    """Maps text keys to text values. A key must include everything that its value depends on.

    Keys are not hashed. The files of one folder then share database pages, which keeps a large cache fast.
    """

    def __init__(self, name: str, save_every: int = 5000) -> None:
        self._save_every = save_every
        self.path = cache_folder() / f"{name}.sqlite"
        self._new: dict[bytes, str] = {}

    def __enter__(self) -> Self:
        with self._or_without_file():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._connect(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        self._database.close()

    def get(self, key: str) -> str | None:
        stored = key.encode(errors="surrogatepass")
        with self._or_without_file():
            if rows := self._database.execute("SELECT text FROM texts WHERE key = ?", [stored]).fetchall():
                return str(rows[0][0])
        return self._new.get(stored)

    def put(self, key: str, text: str) -> None:
        self._new[key.encode(errors="surrogatepass")] = text
        if len(self._new) >= self._save_every:
            self._save()

    def _connect(self, path: Path | str) -> None:
        self._database = sqlite3.connect(path, timeout=30)
        self._database.execute("CREATE TABLE IF NOT EXISTS texts (key BLOB PRIMARY KEY, text TEXT) WITHOUT ROWID")

    def _save(self) -> None:
        with self._or_without_file(), self._database:  # one transaction, so that a kill cannot leave a partial write
            self._database.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", sorted(self._new.items()))
        self._new.clear()

    @contextmanager
    def _or_without_file(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            warn(f"going on without the cache {self.path}: {error}. It is safe to delete.")
            self._connect("")  # a temporary database
