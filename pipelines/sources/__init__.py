"""Recognise what the user has, and list its images."""

import glob
import os
from pathlib import Path

from braceexpand import braceexpand

from fastssl.errors import UserError
from fastssl.pipelines.sources import benchmarks, folders, label_file, parquet, tars
from fastssl.pipelines.sources.source import Source

TABLES_AND_SHARDS = (".parquet", *tars.SUFFIXES)


def open_source(src: str, scratch: Path, downloads: Path, labels: Path | None = None) -> Source:
    """`scratch` is a folder that lasts until the source is packed."""
    root = Path(os.path.abspath(os.path.expanduser(src)))
    source = Source(str(root), root=str(root))
    if labels:
        if not root.is_dir():
            raise UserError(f"No folder at {src}. --labels goes with a folder of images.")
        return label_file.from_label_file(labels, source, folders.list_images(root, source))
    if src.startswith("torchvision:"):
        return benchmarks.from_torchvision(src.partition(":")[2].lower(), downloads, scratch)
    if (root / benchmarks.KAGGLE_IMAGES).is_dir():
        return benchmarks.from_kaggle_imagenet(root)
    if root.is_dir():
        images = folders.list_images(root, source)
        # A data set's own page often comes with a picture or two.
        listing = () if any("/" in name for name in images) else folders.walk(root)
        files = [root / name for name, _ in listing if name.endswith(TABLES_AND_SHARDS)]
        if not files:
            return folders.from_folders(root, source, images)
        source.rejects.clear()
    else:
        files = _expand(root, src)
    if all(file.suffix == ".parquet" for file in files):
        return parquet.from_parquet(files, source, scratch)
    return tars.from_tars(files, source, scratch)


def _expand(pattern: Path, src: str) -> list[Path]:
    if not pattern.name.endswith(TABLES_AND_SHARDS):
        hint = f" For the published set, pack torchvision:{src}." if src in benchmarks.DATA_SETS else ""
        raise UserError(f"No folder at {src}.{hint}")
    files: list[Path] = []
    for name in [str(pattern)] if pattern.exists() else braceexpand(str(pattern), escape=False):
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name))
        if not matches:
            raise UserError(f"{name} is missing.")
        files += map(Path, matches)
    return files
