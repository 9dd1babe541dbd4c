"""The packed format."""

import hashlib
import zlib
from pathlib import Path

import numpy as np

from fastssl.pipelines.copies import SIGNATURE_BYTES
from fastssl.pipelines.images import Stored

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


def file_digest(file: bytes) -> int:
    return int.from_bytes(hashlib.sha256(file).digest()[:8], "little")


def rows_for(file: bytes, image: Stored, offset: int, label: int) -> tuple[tuple, tuple]:
    """A ROW and a CONTENT_ROW, for an image that was made from this file."""
    row = (0, offset, len(image.data), zlib.crc32(image.data), label, image.width, image.height)
    digest = file_digest(file)
    return row, (digest, digest, np.frombuffer(image.signature, np.uint8))
