"""Images' features in the cache: one entry for each network and view, with a row for each image."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from fastssl.errors import UserError
from fastssl.pipelines.store import cache
from fastssl.runtime.files import writing

KEYS_A_QUERY = 2**14
WAIT_SECONDS = 600  # for another process's write
AMONG = "key IN (SELECT value FROM json_each(?))"


class EmbeddingCache:
    """Keys are int64. Each `add` is whole or absent, whenever the process is killed."""

    def __init__(self, name: str, digest: str) -> None:
        entry = cache.entry_for(name, digest)
        self.path = entry / cache.EMBEDDINGS
        with cache.locked(entry):
            with writing(entry):
                entry.mkdir(exist_ok=True)
            cache.lease(entry, self)
            with self._opened() as database:
                database.execute("CREATE TABLE IF NOT EXISTS images (key INTEGER PRIMARY KEY, features BLOB)")
        cache.make_room()

    def missing(self, keys: np.ndarray) -> np.ndarray:
        """The rows of `keys` that have no features yet, one for each such key."""
        held = np.fromiter((key for (key,) in self._select("key", keys)), np.int64)
        rows = np.flatnonzero(~np.isin(keys, held))
        return np.sort(rows[np.unique(keys[rows], return_index=True)[1]])

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        rows = zip(keys.tolist(), map(np.ndarray.tobytes, features.astype("<f4")))
        with self._opened() as database:
            database.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", rows)

    def read(self, keys: np.ndarray) -> np.ndarray:
        found = dict(self._select("key, features", keys))
        return np.stack([np.frombuffer(found[key], "<f4") for key in keys.tolist()])

    def _select(self, columns: str, keys: np.ndarray) -> Iterator[tuple]:
        with self._opened() as database:
            for start in range(0, len(keys), KEYS_A_QUERY):
                wanted = json.dumps(keys[start : start + KEYS_A_QUERY].tolist())
                yield from database.execute(f"SELECT {columns} FROM images WHERE {AMONG}", [wanted])

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """A connection for each use, so that any thread may make it."""
        try:
            with closing(sqlite3.connect(self.path, timeout=WAIT_SECONDS)) as database, database:
                yield database
        except sqlite3.DatabaseError as error:
            raise UserError(f"Cannot use {self.path}: {error}. Delete its folder, which is only a cache.") from error
