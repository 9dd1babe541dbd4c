"""The packed format, and reading it by sample id."""

import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fastssl.errors import UserError
from fastssl.runtime.console import Progress
from fastssl.runtime.files import PathLike, read_json, sha256

VERSION = 1
MANIFEST, INDEX, PATHS, REJECTS = "manifest.json", "index.npy", "paths.jsonl", "rejects.jsonl"
EVALUATION_SPLITS = ("val", "test")
SPLITS = (*EVALUATION_SPLITS, "train", "unlabeled")  # in id order
NO_LABEL = -1
ROW = np.dtype(
    [
        ("shard", "<u4"),
        ("offset", "<u8"),
        ("size", "<u4"),
        ("crc32", "<u4"),
        ("label", "<i4"),
        ("width", "<u4"),
        ("height", "<u4"),
    ]
)


def is_packed(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and ((folder / INDEX).exists() or (folder / PATHS).exists())


class PackedData:
    """A packed folder. Sample ids are dense, and each split and each shard is a run of them."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self.manifest = read_json(self.folder / MANIFEST, VERSION)
        self.classes: list[str] = self.manifest["classes"]
        self.shards = [self.folder / shard["path"] for shard in self.manifest["shards"]]
        self._check(self.folder / INDEX, sha256=self.manifest["index_sha256"])
        for path, shard in zip(self.shards, self.manifest["shards"]):
            self._check(path, size=shard["bytes"])
        self.index: np.ndarray = np.asarray(np.load(self.folder / INDEX, mmap_mode="r"))
        self.labels: np.ndarray = self.index["label"]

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
        with (self.folder / PATHS).open("rb") as file:
            while lines := file.readlines(2**20):
                yield from json.loads(b"[" + b",".join(lines) + b"]")

    def rejects(self) -> list[dict[str, str]]:
        return [json.loads(line) for line in (self.folder / REJECTS).read_bytes().splitlines()]

    def read(self, ids: np.ndarray) -> dict[int, bytes]:
        """Encoded images by id. One shard is open at a time, so any number of shards works."""
        ids = np.unique(ids)
        images = {}
        for shard, rows in itertools.groupby(zip(ids.tolist(), self.index[ids].tolist()), key=lambda row: row[1][0]):
            path = self.shards[shard]
            try:
                with open(path, "rb", buffering=0) as file:
                    for sample, (_, offset, size, crc32, *_) in rows:
                        file.seek(offset)
                        images[sample] = file.read(size)
                        if zlib.crc32(images[sample]) != crc32:
                            raise UserError(f"{path} is damaged at byte {offset:,}. Restore it, or pack again.")
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}. Restore it, or pack again.") from error
        return images

    def warm(self, shards: Iterable[int]) -> None:
        """Have the system read whole shards into its cache, in order, as disks like."""
        piece = 2**21  # Linux cuts longer requests short
        for shard in shards if hasattr(os, "posix_fadvise") else ():
            with open(self.shards[shard], "rb", buffering=0) as file:
                for offset in range(0, self.manifest["shards"][shard]["bytes"], piece):
                    os.posix_fadvise(file.fileno(), offset, piece, os.POSIX_FADV_WILLNEED)

    def verify(self) -> None:
        self._check(self.folder / PATHS, sha256=self.manifest["paths_sha256"])
        with Progress("Verifying", len(self.index)) as progress:
            for path, shard in zip(self.shards, self.manifest["shards"]):
                self._check(path, sha256=shard["sha256"])
                progress.advance(shard["samples"])

    @staticmethod
    def _check(path: Path, **expected: Any) -> None:
        if not path.is_file():
            raise UserError(f"{path} is missing. Restore it, or pack again.")
        for name, value in expected.items():
            if value != (path.stat().st_size if name == "size" else sha256(path)):
                raise UserError(f"{path} is damaged: its {name} is not the manifest's. Restore it, or pack again.")
