"""Packing a source, and opening any DATA argument."""

import hashlib
import os
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from fastssl.errors import UserError, first_few
from fastssl.pipelines.sources import is_zip, open_source
from fastssl.pipelines.sources.datasets import Datasets, from_datasets
from fastssl.pipelines.sources.labels import NO_LABELING, Labeling
from fastssl.pipelines.sources.listing import list_files
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.store import shards, writer
from fastssl.pipelines.store.shards import PackedData, is_packed
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, cache_folder, new_folder, writing
from fastssl.runtime.signals import on_stop_signals, stop_now

CACHED_MAX_SIDE = 1024  # for training images packed on first use; decoding whole camera files would starve the model
NAMED_REJECTS = 20


def open_data(location: PathLike | Datasets, labeling: Labeling = NO_LABELING) -> PackedData:
    """A packed folder as it is, or a source folder or Dataset through the cache."""
    if not isinstance(location, str | os.PathLike):
        with _cache_scratch() as scratch:
            source, digest = _dataset_source(location, Path(scratch), labeling)
            return _cached(f"dataset-{digest[:16]}", lambda _: source)
    folder = Path(location).expanduser().resolve()
    if is_packed(folder):
        if labeling != NO_LABELING:
            raise UserError(f"{location} is packed, with its labels. --labels and --classes go with its source.")
        return PackedData(folder)
    if not folder.is_dir() and not is_zip(folder):
        raise UserError(f"No folder at {location}. Give a folder of images, or one that `fastssl pack` wrote.")
    if (folder / shards.INDEX).exists() and (folder / shards.PATHS).exists():
        raise UserError(f"{folder / shards.MANIFEST} is missing. Restore it, or pack again.")
    listing = hashlib.sha256(os.fsencode(f"{folder}\0{labeling.digest()}"))
    for name, status in (list_files(folder, []) if folder.is_dir() else {"": folder.stat()}).items():
        listing.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return _cached(f"{folder.name[:40]}-{listing.hexdigest()[:16]}", partial(read_source, folder, labeling, None))


def read_source(src: PathLike | Datasets, labeling: Labeling, root: PathLike | None, scratch: Path) -> Source:
    """`root` is where torchvision keeps its downloads."""
    if not isinstance(src, str | os.PathLike):
        return _dataset_source(src, scratch, labeling)[0]
    downloads = Path(root or cache_folder() / "downloads").expanduser()
    return open_source(str(src), scratch, downloads, labeling)


def _dataset_source(datasets: Datasets, scratch: Path, labeling: Labeling) -> tuple[Source, str]:
    if labeling != NO_LABELING:
        raise UserError("A Dataset brings its own labels. A label file goes with a folder of images.")
    return from_datasets(datasets, scratch)


def _cache_scratch() -> tempfile.TemporaryDirectory[str]:
    with writing(cache_folder()):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".", dir=cache_folder())


def _cached(name: str, read: Callable[[Path], Source]) -> PackedData:
    """One process packs while any others wait."""
    cached = cache_folder() / name
    with writing(cached):
        cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{cached}.lock"):
        if is_packed(cached):
            return PackedData(cached)
        sides = {split: None if split in shards.EVALUATION_SPLITS else CACHED_MAX_SIDE for split in shards.SPLITS}
        return pack_into(cached, read, sides)


def pack_into(
    out: Path, read: Callable[[Path], Source], max_sides: dict[str, int | None], keep_duplicates: bool = False
) -> PackedData:
    """`read` lists the source, given a folder that lasts until it is packed."""
    with on_stop_signals(stop_now), new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = read(Path(scratch))
        say(source.understood(), any_rank=True)
        writer.write(source, folder, max_sides, keep_duplicates)
    data = PackedData(out)
    counts = ", ".join(f"{span['count']:,} {split}" for split, span in data.manifest["splits"].items() if span["count"])
    packed = f"Packed {counts} images in {len(data.classes):,} classes into {out}."
    say("\n".join([packed, *_oddities(data)]), any_rank=True)
    return data


def _oddities(data: PackedData) -> Iterator[str]:
    if rejects := sorted(data.rejects(), key=lambda reject: reject["reason"].startswith("not named")):
        yield f"Left out {len(rejects):,}, all listed in {data.folder / shards.REJECTS}:"
        for reject in rejects[:NAMED_REJECTS]:
            yield f"  {reject['path']}: {reject['reason']}"
    trained = np.bincount(data.labels[data.ids("train")] + 1, minlength=len(data.classes) + 1)[1:]
    if untrained := [f"'{name}'" for name, count in zip(data.classes, trained) if not count]:
        yield f"Warning: no training image is labeled {first_few(untrained)}."
    spellings = defaultdict(list)
    for name in data.classes:
        spellings["".join(unicodedata.normalize("NFKC", name).casefold().split())].append(f"'{name}'")
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        yield f"Warning: {first_few(alike)} differ only in case or spaces, and are kept as separate classes."
