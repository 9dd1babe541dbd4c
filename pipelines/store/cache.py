"""The cache's entries: who is using each, and which to remove when it is full."""

import hashlib
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastssl.pipelines.store.format import MANIFEST, is_packed
from fastssl.runtime.files import cache_folder, number_in, read_json, writing

LIMIT_VARIABLE, DEFAULT_GIGABYTES = "FASTSSL_CACHE_GB", 20
TABLE = "pixels.npz"  # marks an entry that holds a folder's pixels
EMBEDDINGS = "embeddings.sqlite"  # and one that holds a network's features of images
BLOCK = "block"  # and bytes from a bucket
SURVEYS = "surveys"  # and what was found in each of a bucket's shards
MARKS = (TABLE, EMBEDDINGS, BLOCK, SURVEYS)


def entry_for(name: str, digest: str) -> Path:
    return cache_folder() / f"{name[:40]}-{digest[:16]}"


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def is_entry(folder: Path) -> bool:
    """Nothing else in the cache's folder is ours to remove."""
    is_named = folder.parent.resolve() == cache_folder().resolve() and re.search("-[0-9a-f]{16}$", folder.name)
    return bool(is_named) and (is_packed(folder) or any((folder / name).is_file() for name in MARKS))


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """One process writes an entry while any others wait."""
    with writing(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{entry}.lock"):
        yield


def lease(entry: Path, user: object) -> None:
    """Keep a locked entry for as long as `user` lives. The system frees the lease of a process that is killed."""
    path = entry / f".{uuid.uuid4().hex}.lease"
    with writing(entry):
        (lock := FileLock(path, thread_local=False)).acquire()
        os.utime(entry)
    weakref.finalize(user, _end_lease, lock, path, os.getpid())


def is_in_use(entry: Path) -> bool:
    for path in entry.glob(".*.lease"):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            return True
    return False


def make_room(wanted: int = 0) -> bool:
    """Remove the entries that were used longest ago, until the rest and `wanted` more bytes fit. Says if they do."""
    sizes, ages = {}, {}
    for entry in filter(is_entry, cache_folder().iterdir()):
        with suppress(FileNotFoundError):  # another process may be removing it
            if is_packed(entry) and read_json(entry / MANIFEST).get("version") == 1:
                continue  # a run may need it, and today's rules may read its source in another way
            ages[entry] = entry.stat().st_mtime
            sizes[entry] = sum(
                file.stat().st_size for file in entry.iterdir() if file.suffix not in (".lease", ".lock")
            )
    excess = sum(sizes.values()) + wanted - limit()
    for entry in sorted(sizes, key=ages.__getitem__):
        if excess <= 0:
            break
        with suppress(Timeout), FileLock(f"{entry}.lock", timeout=0):
            if not is_in_use(entry):
                shutil.rmtree(entry, ignore_errors=True)
                excess -= sizes[entry]
    return excess <= 0


def limit() -> float:
    return 1e9 * number_in(LIMIT_VARIABLE, DEFAULT_GIGABYTES, "gigabytes")


def _end_lease(lock: FileLock, path: Path, owner: int) -> None:  # type: ignore[valid-type]
    if os.getpid() == owner:  # and not a fork of it
        lock.release()
        path.unlink(missing_ok=True)
