"""Bytes from a bucket in the cache: files whose room is taken before they are filled, by any of a node's processes."""

import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastssl.errors import UserError
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.store import cache
from fastssl.pipelines.store.bucket import NEVER, Remote
from fastssl.runtime.files import cache_folder, sha256, writing

PIECE_BYTES, PIECES_AT_ONCE = 2**23, 4
TRIES = 8  # bytes that fail their check this often were not spoiled on the way


class Block:
    """It stays in the cache while this object lives. Whoever reads it checks the bytes, so a kill does no harm."""

    def __init__(self, entry: Path) -> None:
        self.entry, self.path = entry, entry / cache.BLOCK

    @classmethod
    def reserve(cls, name: str, digest: str, size: int) -> "Block | None":
        """None if the cache has no room for it."""
        block = cls(cache.entry_for(name, digest))
        with cache.locked(block.entry):
            if not (block.path.exists() and block.path.stat().st_size == size):
                with cache.locked(cache_folder() / "room"), writing(block.path):
                    shutil.rmtree(block.entry, ignore_errors=True)
                    if not cache.make_room(size):
                        return None
                    block.entry.mkdir()
                    with block.path.open("wb") as file:
                        file.truncate(size)
            cache.lease(block.entry, block)
        return block

    def write(self, pieces: dict[int, Any]) -> None:
        """Buffers, by their offsets."""
        with writing(self.path), self.path.open("r+b") as file:
            for offset, data in pieces.items():
                file.seek(offset)
                file.write(data)

    def fill(self, source: Remote, abandoned: threading.Event = NEVER, again: bool = False) -> None:
        """Fetch the pieces that no process has fetched yet."""
        size = self.path.stat().st_size

        def mark(span: range) -> Path:
            return self.entry / f"{span.start}.done"

        def fetch(span: range) -> None:
            with FileLock(self.entry / f"{span.start}.lock"):
                if not abandoned.is_set() and (again or not mark(span).exists()):
                    self.write({span.start: source.read(span, size, abandoned)})
                    mark(span).touch()

        wanted = [span for span in _pieces(size) if again or not mark(span).exists()]
        for _ in prefetched(fetch, wanted, PIECES_AT_ONCE, 2 * PIECES_AT_ONCE):
            pass


def fetched(source: Remote, checksum: str) -> Block:
    """A whole object that has this SHA-256."""
    size = source.describe().size
    if not (block := Block.reserve(source.name, cache.digest_of(checksum, size), size)):
        raise UserError(f"The cache has no room for {source}, of {size / 1e9:.2g} GB. Raise {cache.LIMIT_VARIABLE}.")
    for attempt in range(TRIES):
        block.fill(source, again=attempt > 0)
        if sha256(block.path) == checksum:
            return block
    raise source.changed()


def streamed(source: Remote, size: int) -> Iterator[Any]:
    """An object's bytes in order, past the cache."""
    return prefetched(lambda span: source.read(span, size), _pieces(size), PIECES_AT_ONCE, 2 * PIECES_AT_ONCE)


def download(source: Remote, size: int, target: Path) -> None:
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            file.writelines(streamed(source, size))


def _pieces(size: int) -> list[range]:
    return [range(start, min(size, start + PIECE_BYTES)) for start in range(0, size, PIECE_BYTES)]
