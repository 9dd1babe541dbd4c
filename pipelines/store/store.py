"""Images by id, from shards on a disk or in a bucket. Every image is checked as it is read."""

import hashlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from imagecodecs import deflate_crc32  # the same sums as zlib's, several times as fast

from fastssl.errors import UserError
from fastssl.pipelines.store import cache
from fastssl.pipelines.store.blocks import TRIES, Block, streamed
from fastssl.pipelines.store.bucket import Remote
from fastssl.runtime.files import sha256

Images = dict[int, bytes]
Warming = Future[Block | Path | None]  # None: the cache had no room
SHARDS_AT_ONCE, RANGES_AT_ONCE = 8, 32
GAP_BYTES, RANGE_BYTES = 2**12, 2**22  # images this close are fetched together, up to about this much


class RemoteShard(NamedTuple):
    source: Remote
    size: int
    sha256: str

    def __str__(self) -> str:
        return str(self.source)


Shard = Path | RemoteShard


class Kept(NamedTuple):
    """Scattered images, side by side in the cache."""

    ids: np.ndarray
    offsets: np.ndarray
    block: Block

    def among(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the ids that belong here, and their offsets."""
        places = self.ids.searchsorted(ids).clip(max=len(self.ids) - 1)
        places = places[self.ids[places] == ids]
        return self.ids[places], self.offsets[places]


class Store:
    """A remote image comes from the cache if its shard is warm or it is kept, and otherwise by a ranged request."""

    def __init__(self, shards: Sequence[Shard], index: np.ndarray) -> None:
        self.shards, self.index = shards, index
        self.is_remote = any(isinstance(shard, RemoteShard) for shard in shards)
        self._kept: dict[str, Kept] = {}
        self._start_afresh()

    def __reduce__(self) -> tuple[type, tuple[Sequence[Shard], np.ndarray]]:
        return Store, (self.shards, self.index)

    def _start_afresh(self) -> None:
        self._warming = weakref.WeakValueDictionary[int, Warming]()
        self._warmers, self._rangers = ThreadPoolExecutor(SHARDS_AT_ONCE), ThreadPoolExecutor(RANGES_AT_ONCE)
        self._abandoned = threading.Event()

    def read(self, ids: np.ndarray) -> Images:
        """One shard is open at a time, so any number of shards works."""
        ids, images, scattered = np.unique(ids), Images(), list[np.ndarray]()
        keeping = [(kept.block, *kept.among(ids)) for kept in self._kept.values()]
        for block, own, offsets in keeping:
            images |= self._sound(block.path, own, offsets)
            scattered.append(_without(own, images))
        if keeping:
            ids = np.setdiff1d(ids, np.concatenate([own for _, own, _ in keeping]))
        for number, own in self._by_shard(ids):
            shard, offsets = self.shards[number], self.index["offset"][own]
            if isinstance(shard, Path):
                images |= self._from_disk(shard, own, offsets)
            elif (warming := self._warming.get(number)) and isinstance(whole := warming.result(), Block):
                images |= self._sound(whole.path, own, offsets)
                keeping.append((whole, own, offsets))
                scattered.append(_without(own, images))
            else:
                scattered.append(own)
        if not any(map(len, scattered)):
            return images
        fetched = self._by_range(np.unique(np.concatenate(scattered)))
        for block, own, offsets in keeping:  # which also mends a shard that was spoiled on its way
            if new := {at: fetched[i] for i, at in zip(own.tolist(), offsets.tolist()) if i in fetched}:
                block.write(new)
        return images | fetched

    def read_one(self, sample: int) -> bytes:
        return self.read(np.array([sample]))[sample]

    def warm(self, numbers: Iterable[int]) -> list[Warming]:
        """Start to bring whole shards near, in this order. They stay for as long as the result is held."""
        held = []
        for number in numbers:
            warming = self._warming.get(number)
            if not warming or (warming.done() and (warming.exception() or not warming.result())):
                warming = self._warming[number] = self._warmers.submit(_warm, self.shards[number], self._abandoned)
            held.append(warming)
        return held

    def keep(self, purpose: str, ids: np.ndarray) -> None:
        """Keep these images in the cache once they are read, in place of the last for this purpose."""
        ids = self._remote_among(ids)
        others = {name: kept for name, kept in self._kept.items() if name != purpose}
        rows = self.index[ids]
        digest = hashlib.sha256(rows["crc32"].tobytes() + rows["size"].tobytes()).hexdigest()
        if len(ids) and (block := Block.reserve(purpose, digest, int(rows["size"].sum()))):
            others[purpose] = Kept(ids, rows["size"].cumsum() - rows["size"], block)
        self._kept = others

    def remote_bytes(self, ids: np.ndarray) -> int:
        return int(self.index["size"][self._remote_among(ids)].sum())

    def rest(self) -> None:
        """Give up what is being fetched. Its finished pieces stay in the cache."""
        self._abandoned.set()
        self._start_afresh()

    def size(self) -> int:
        return sum(map(size_of, set(self.shards)))

    def _remote_among(self, ids: np.ndarray) -> np.ndarray:
        is_remote = np.array([isinstance(shard, RemoteShard) for shard in self.shards])
        return np.unique(ids[is_remote[self.index["shard"][ids]]])

    def _by_shard(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """In the order in which they lie."""
        ids = ids[np.lexsort((self.index["offset"][ids], self.index["shard"][ids]))]
        numbers, starts = np.unique(self.index["shard"][ids], return_index=True)
        return zip(numbers.tolist(), np.split(ids, starts[1:]))

    def _sound(self, path: Path, ids: np.ndarray, offsets: np.ndarray) -> Images:
        """Those of the images that are in this file, at these offsets, with the right checksum."""
        rows, images = self.index[ids], {}
        try:
            with open(path, "rb", buffering=0) as file:
                for sample, offset, size, crc32 in zip(
                    *(a.tolist() for a in (ids, offsets, rows["size"], rows["crc32"]))
                ):
                    file.seek(offset)
                    if deflate_crc32(data := file.read(size)) == crc32:
                        images[sample] = data
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Restore it, or pack again.") from error
        return images

    def _from_disk(self, path: Path, ids: np.ndarray, offsets: np.ndarray) -> Images:
        images = self._sound(path, ids, offsets)
        if len(damaged := _without(ids, images)):
            offset = self.index["offset"][damaged[0]]
            raise UserError(f"{path} is damaged at byte {offset:,}. Restore it, or pack again.")
        return images

    def _by_range(self, ids: np.ndarray) -> Images:
        requests = []
        for number, own in self._by_shard(ids):
            starts, sizes = (self.index[name][own].astype(np.int64) for name in ("offset", "size"))
            is_apart = starts[1:] - (starts + sizes)[:-1] > GAP_BYTES
            breaks = np.flatnonzero(is_apart | (np.diff(starts // RANGE_BYTES) > 0)) + 1
            requests += [(self.shards[number], run, self._abandoned) for run in np.split(own, breaks)]
        runs = self._rangers.map(lambda request: self._one_range(*request), requests)
        return {sample: data for run in runs for sample, data in run.items()}

    def _one_range(self, shard: RemoteShard, ids: np.ndarray, abandoned: threading.Event) -> Images:
        images = {}
        for _ in range(TRIES):
            rows = self.index[ids][["offset", "size", "crc32"]].tolist()
            span = range(rows[0][0], max(offset + size for offset, size, _ in rows))
            received = memoryview(shard.source.read(span, shard.size, abandoned))
            for sample, (offset, size, crc32) in zip(ids.tolist(), rows):
                if deflate_crc32(data := bytes(received[offset - span.start :][:size])) == crc32:
                    images[sample] = data
            if not len(ids := _without(ids, images)):
                return images
        raise shard.source.changed()


def size_of(shard: Shard) -> int:
    return shard.stat().st_size if isinstance(shard, Path) else shard.size


def has_checksum(shard: Shard, checksum: str) -> bool:
    if isinstance(shard, Path):
        return sha256(shard) == checksum
    for _ in range(TRIES):
        digest = hashlib.sha256()
        for piece in streamed(shard.source, shard.size):
            digest.update(piece)
        if digest.hexdigest() == checksum:
            return True
    return False


def _warm(shard: Shard, abandoned: threading.Event) -> Block | Path | None:
    if abandoned.is_set():
        return None
    if isinstance(shard, Path):
        _read_ahead(shard)
        return shard
    block = Block.reserve(shard.source.name, cache.digest_of(str(shard), shard.sha256), shard.size)
    if block:
        block.fill(shard.source, abandoned)
    return None if abandoned.is_set() else block


def _read_ahead(path: Path) -> None:
    """Have the system read the whole file into its cache, in order, as disks like."""
    piece = 2**21  # Linux cuts longer requests short
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb", buffering=0) as file:
            for offset in range(0, os.fstat(file.fileno()).st_size, piece):
                os.posix_fadvise(file.fileno(), offset, piece, os.POSIX_FADV_WILLNEED)


def _without(ids: np.ndarray, images: Images) -> np.ndarray:
    return ids[[sample not in images for sample in ids.tolist()]]
