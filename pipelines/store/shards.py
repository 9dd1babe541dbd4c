"""A packed data set, on a disk or in a bucket."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastssl.errors import UserError
from fastssl.pipelines.depth import Scale
from fastssl.pipelines.store.blocks import Block, fetched
from fastssl.pipelines.store.bucket import Bucket, Remote
from fastssl.pipelines.store.format import (
    CONTENT,
    EVALUATION_SPLITS,
    INDEX,
    MANIFEST,
    NO_LABEL,
    PATHS,
    REJECTS,
    SPLITS,
    is_packed,
)
from fastssl.pipelines.store.manifest import read_manifest, shards_of
from fastssl.pipelines.store.store import Shard, Store, has_checksum
from fastssl.runtime.console import Progress
from fastssl.runtime.files import PathLike, sha256

__all__ = ["EVALUATION_SPLITS", "NO_LABEL", "SPLITS", "PackedData", "is_packed"]


class PackedData:
    """Sample ids are dense, and each split and each shard is a run of them."""

    def __init__(self, folder: PathLike | Remote, signed: Bucket | None = None) -> None:
        """`signed` is the user's own client for the address at which a local index's shards lie."""
        self.folder: Any = folder if isinstance(folder, Remote) else Path(folder)
        self.blocks: dict[str, Block] = {}
        self.manifest = manifest = read_manifest(self.folder)
        if not {"shards", "index_sha256", "classes", "splits"} <= manifest.keys():
            raise UserError(f"{self.folder / MANIFEST} is damaged or was not written by fastssl.")
        shards = shards_of(manifest, self.folder, signed)
        index = np.asarray(np.load(self._file(INDEX, check=True), mmap_mode="r"))
        for shard, entry in zip(shards, manifest["shards"]):
            if isinstance(shard, Path):
                _check(shard, "size", shard.is_file() and shard.stat().st_size == entry["bytes"])
        self._take(manifest, shards, index, self._open_content(len(index)) if manifest["version"] > 1 else None)

    def _file(self, name: str, check: bool = False) -> Path:
        """A local copy. One from a bucket is always checked."""
        checksum = self.manifest.get(f"{name.partition('.')[0]}_sha256")
        if isinstance(self.folder, Remote):
            if name not in self.blocks:
                self.blocks[name] = fetched(self.folder / name, str(checksum))
            return self.blocks[name].path
        path = self.folder / name
        if check and checksum:
            _check(path, "sha256", path.is_file() and sha256(path) == checksum)
        return path

    def _open_content(self, count: int) -> np.ndarray:
        try:
            return np.asarray(np.load(self._file(CONTENT), mmap_mode="r")).reshape(count)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{self.folder / CONTENT} is damaged or missing. Restore it, or pack again.") from error

    def _take(
        self, manifest: dict[str, Any], shards: Sequence[Shard], index: np.ndarray, content: np.ndarray | None
    ) -> None:
        self.shards, self.store = shards, Store(shards, index)
        self.manifest, self._whole_index, self._content = manifest, index, content
        self.classes: list[str] = manifest["classes"]
        self.scale: Scale = manifest.get("scale", {})
        self.index: np.ndarray = index[: len(index) - manifest.get("copies", 0)]

    def restore_copies(self) -> None:
        """Put the training images that are copies of evaluation images back in the pool, at its end."""
        self.index = self._whole_index

    @property
    def labels(self) -> np.ndarray:
        return self.index["label"]

    @property
    def pool(self) -> np.ndarray:
        return np.arange(self.manifest["splits"]["train"]["start"], len(self.index))

    @property
    def checksums(self) -> np.ndarray:
        """Of each image as it is stored."""
        return self.index["crc32"].astype(np.uint64) << np.uint64(32) | self.index["size"]

    @property
    def digests(self) -> np.ndarray:
        """Of each image's own file. Version 1 has only the checksums."""
        return self.checksums if self._content is None else self._content["digest"][: len(self.index)]

    @property
    def groups(self) -> np.ndarray:
        """A number that the copies of one picture share."""
        return self.checksums if self._content is None else self._content["group"][: len(self.index)]

    @property
    def signatures(self) -> np.ndarray | None:
        return None if self._content is None else self._content["signature"]

    def keys(self, ids: np.ndarray) -> np.ndarray:
        """Numbers by which any data set of either version knows these images again."""
        return np.concatenate([self.digests[ids], self.checksums[ids]])

    def known_by(self, keys: np.ndarray) -> np.ndarray:
        """For each image, whether it has one of these keys."""
        return np.isin(self.digests, keys) | np.isin(self.checksums, keys)

    def ids(self, *splits: str) -> np.ndarray:
        spans = [self.manifest["splits"][split] for split in splits]
        return np.concatenate([np.arange(span["start"], span["start"] + span["count"]) for span in spans])

    def shard_starts(self) -> np.ndarray:
        """The first id of each shard, then the number of ids."""
        return np.cumsum([0] + [shard["samples"] for shard in self.manifest["shards"]])

    def sizes(self, ids: np.ndarray) -> np.ndarray:
        """(width, height) of each image."""
        rows = self.index[ids]
        return np.stack([rows["width"], rows["height"]], axis=1).astype(np.int64)

    def paths(self) -> Iterator[str]:
        """Each image's name in its source, in id order."""
        with self._file(PATHS).open("rb") as file:
            chunks = (json.loads(b"[" + b",".join(lines) + b"]") for lines in iter(lambda: file.readlines(2**20), []))
            yield from itertools.islice(itertools.chain.from_iterable(chunks), len(self.index))

    def rejects(self) -> list[dict[str, str]]:
        file = self.folder / REJECTS
        lines = bytes(file.read()) if isinstance(file, Remote) else file.read_bytes()
        return [json.loads(line) for line in lines.splitlines()]

    def read(self, ids: np.ndarray) -> dict[int, bytes]:
        """Encoded images by id."""
        return self.store.read(ids)

    def read_one(self, sample: int) -> bytes:
        return self.store.read_one(sample)

    def verify(self) -> None:
        for name in (PATHS, CONTENT) if self._content is not None else (PATHS,):
            self._file(name, check=True)
        with Progress("Verifying", len(self.index)) as progress:
            for shard, entry in zip(self.shards, self.manifest["shards"]):
                _check(shard, "sha256", has_checksum(shard, entry["sha256"]))
                progress.advance(entry["samples"])


def _check(file: Shard, fact: str, is_right: bool) -> None:
    if isinstance(file, Path) and not file.is_file():
        raise UserError(f"{file} is missing. Restore it, or pack again.")
    if not is_right:
        raise UserError(f"{file} is damaged: its {fact} is not the manifest's. Restore it, or pack again.")
