"""Recognise what the user has, and list its images."""

import glob
import os
from pathlib import Path

from braceexpand import braceexpand

from fastssl.errors import UserError
from fastssl.pipelines.sources import benchmarks, folders, parquet, tars
from fastssl.pipelines.sources.labels import Labeling
from fastssl.pipelines.sources.listing import Files, images_among, list_files
from fastssl.pipelines.sources.objects import TABLES_AND_SHARDS, Objects, piped
from fastssl.pipelines.sources.remote_tars import from_remote_tars
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.sources.zips import unzipped
from fastssl.pipelines.store.bucket import Remote
from fastssl.runtime.urls import PIPE, is_url, shown


def open_source(src: str, scratch: Path, downloads: Path, labeling: Labeling, in_place: bool = True) -> Source:
    """`scratch` is a folder that lasts until the source is packed. Remote shards stay where they are, if `in_place`."""
    if is_url(src):
        objects = Objects.at(Remote.at(src))
        if in_place and objects.plain_tars and not labeling.labels:
            return from_remote_tars(objects, Source(shown(src)), labeling)
        place, origin = objects.mirror(scratch), shown(src)
    elif src.startswith(PIPE):
        place, origin = piped(src, scratch), shown(src)
    else:
        place = Path(os.path.abspath(os.path.expanduser(src)))
        origin = str(place)
    root = unzipped(place, scratch) if is_zip(place) else place
    source = Source(origin, root=str(root))
    if labeling.labels and not root.is_dir():
        raise UserError(f"No folder at {shown(src)}. --labels goes with a folder of images.")
    if src.startswith("torchvision:"):
        return benchmarks.from_torchvision(src.partition(":")[2].lower(), downloads, scratch)
    if (root / benchmarks.KAGGLE_IMAGES).is_dir() and not labeling.labels:
        return benchmarks.from_kaggle_imagenet(root)
    if root.is_dir():
        files = list_files(root, source.rejects)
        if holds_loose_images(root, files, labeling):
            return folders.from_folder(source, files, labeling)
        paths = [root / name for name in files if name.endswith(TABLES_AND_SHARDS)]
    else:
        paths = _expand(root, src)
    # A table beside a shard of the same name only describes it, as img2dataset's do.
    described = {path.with_suffix(".parquet") for path in paths if path.suffix == ".tar"}
    paths = [path for path in paths if path not in described]
    if all(path.suffix == ".parquet" for path in paths):
        return parquet.from_parquet(paths, source, scratch, labeling)
    return tars.from_tars(paths, source, scratch, labeling)


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def holds_loose_images(root: Path, files: Files, labeling: Labeling) -> bool:
    """Whether a folder's images are files of their own, to be labeled by our usual rules."""
    if labeling.labels:
        return True
    # A data set's own page often comes with a picture or two.
    is_packaged = any(name.endswith(TABLES_AND_SHARDS) for name in files)
    is_packaged = is_packaged and not any("/" in name for name in images_among(files))
    return not is_packaged and not (root / benchmarks.KAGGLE_IMAGES).is_dir()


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
