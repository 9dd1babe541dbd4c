"""The packed format, and reading it by sample id."""

import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastssl.errors import UserError
from fastssl.pipelines.copies import SIGNATURE_BYTES
from fastssl.pipelines.depth import Scale
from fastssl.runtime.console import Progress
from fastssl.runtime.files import PathLike, read_json, sha256

VERSION = 2
MANIFEST, INDEX, PATHS, REJECTS = "manifest.json", "index.npy", "paths.jsonl", "rejects.jsonl"
CONTENT = "content.npy"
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
CONTENT_ROW = np.dtype([("digest", "<u8"), ("group", "<u8"), ("signature", "u1", SIGNATURE_BYTES)])


def is_packed(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and ((folder / INDEX).exists() or (folder / PATHS).exists())


def read_images(shards: Sequence[Path], index: np.ndarray, ids: np.ndarray) -> dict[int, bytes]:
    """One shard is open at a time, so any number of shards works."""
    ids = np.unique(ids)
    ids = ids[np.argsort(index["shard"][ids], kind="stable")]
    images = {}
    for shard, rows in itertools.groupby(zip(ids.tolist(), index[ids].tolist()), key=lambda row: row[1][0]):
        path = shards[shard]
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


class PackedData:
    """A packed folder. Sample ids are dense, and each split and each shard is a run of them."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        manifest = read_json(self.folder / MANIFEST, VERSION)
        self.shards = [self.folder / shard["path"] for shard in manifest["shards"]]
        self._check(self.folder / INDEX, sha256=manifest["index_sha256"])
        for path, shard in zip(self.shards, manifest["shards"]):
            self._check(path, size=shard["bytes"])
        index = np.asarray(np.load(self.folder / INDEX, mmap_mode="r"))
        self._take(manifest, index, self._open_content(len(index)) if manifest["version"] > 1 else None)

    def _open_content(self, count: int) -> np.ndarray:
        try:
            return np.asarray(np.load(self.folder / CONTENT, mmap_mode="r")).reshape(count)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{self.folder / CONTENT} is damaged or missing. Restore it, or pack again.") from error

    def _take(self, manifest: dict[str, Any], index: np.ndarray, content: np.ndarray | None) -> None:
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
        with (self.folder / PATHS).open("rb") as file:
            chunks = (json.loads(b"[" + b",".join(lines) + b"]") for lines in iter(lambda: file.readlines(2**20), []))
            yield from itertools.islice(itertools.chain.from_iterable(chunks), len(self.index))

    def rejects(self) -> list[dict[str, str]]:
        return [json.loads(line) for line in (self.folder / REJECTS).read_bytes().splitlines()]

    def read(self, ids: np.ndarray) -> dict[int, bytes]:
        """Encoded images by id."""
        return read_images(self.shards, self.index, ids)

    def read_one(self, sample: int) -> bytes:
        return self.read(np.array([sample]))[sample]

    def warm(self, shards: Iterable[int]) -> None:
        """Have the system read whole shards into its cache, in order, as disks like."""
        piece = 2**21  # Linux cuts longer requests short
        for shard in shards if hasattr(os, "posix_fadvise") else ():
            with open(self.shards[shard], "rb", buffering=0) as file:
                for offset in range(0, os.fstat(file.fileno()).st_size, piece):
                    os.posix_fadvise(file.fileno(), offset, piece, os.POSIX_FADV_WILLNEED)

    def verify(self) -> None:
        self._check(self.folder / PATHS, sha256=self.manifest["paths_sha256"])
        if "content_sha256" in self.manifest:
            self._check(self.folder / CONTENT, sha256=self.manifest["content_sha256"])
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
