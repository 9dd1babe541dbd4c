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

from fastssl.errors import UserError, first_few
from fastssl.pipelines.depth import Scale
from fastssl.pipelines.images import FORMATS, Conversion
from fastssl.pipelines.sources import holds_loose_images, is_zip, open_source
from fastssl.pipelines.sources.datasets import Datasets, from_datasets
from fastssl.pipelines.sources.folders import from_folder
from fastssl.pipelines.sources.labels import NO_LABELING, Labeling
from fastssl.pipelines.sources.listing import Files, list_files
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.store import cache, pixels, shards
from fastssl.pipelines.store.folder_data import FolderData
from fastssl.pipelines.store.shards import PackedData, is_packed
from fastssl.pipelines.store.writer import Rules, write
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, cache_folder, new_folder, writing
from fastssl.runtime.signals import on_stop_signals, stop_now

NAMED_REJECTS = 20
OUR_SUFFIXES = (".csv", ".jsonl", ".html", ".png")  # of what we may write beside shards or tables


def open_data(
    location: PathLike | Datasets,
    labeling: Labeling = NO_LABELING,
    scale: Scale | None = None,
    as_version_1: bool = False,
) -> PackedData:
    """A packed folder as it is, or a source folder, zip or Dataset through the cache.

    A run gives its `scale` for deep images, and says if it began on a folder as version 1 packed it.
    """
    rules = Rules(pixels.TRAINING._replace(scale=scale or {}))
    if not isinstance(location, str | os.PathLike):
        with _cache_scratch() as scratch:
            source, digest = _dataset_source(location, Path(scratch), labeling)
            return _cached("dataset", _digest(digest, rules), lambda _: source, rules)
    place = Path(location).expanduser().resolve()
    if is_packed(place):
        if labeling != NO_LABELING:
            raise UserError(f"{location} is packed, with its labels. --labels and --classes go with its source.")
        return _open_packed(place)
    if not place.is_dir() and not is_zip(place):
        raise UserError(f"No folder at {location}. Give a folder of images, or one that `fastssl pack` wrote.")
    if (place / shards.INDEX).exists() and (place / shards.PATHS).exists():
        raise UserError(f"{place / shards.MANIFEST} is missing. Restore it, or pack again.")
    source = Source(str(place), root=str(place))
    files = list_files(place, source.rejects) if place.is_dir() else {place.name: place.stat()}
    read = partial(read_source, place, labeling, None)
    if as_version_1:
        rules = Rules(Conversion(pixels.MAX_SIDE), as_version_1=True)
        return _cached(place.name, _listing_digest(place, files, labeling), read, rules)
    if place.is_dir() and holds_loose_images(place, files, labeling):
        return _open_folder(from_folder(source, files, labeling), files, scale or {})
    files = {name: status for name, status in files.items() if "/" in name or not name.endswith(OUR_SUFFIXES)}
    return _cached(place.name, _digest(_listing_digest(place, files, labeling), rules, FORMATS), read, rules)


def _open_packed(folder: Path) -> PackedData:
    if not cache.is_entry(folder):
        return PackedData(folder)
    with cache.locked(folder):
        cache.lease(folder, data := PackedData(folder))
    return data


def _open_folder(source: Source, files: Files, scale: Scale) -> PackedData:
    say(source.understood())
    entry = cache.entry_for(Path(source.root).name, _digest(source.root, shards.VERSION))
    with cache.locked(entry), on_stop_signals(stop_now):
        cache.lease(entry, data := FolderData(source, pixels.Pixels(entry, files), scale))
    cache.make_room()
    for line in _oddities(data, "by fastssl inspect --json"):
        say(line)
    return data


def _listing_digest(place: Path, files: Files, labeling: Labeling) -> str:
    listing = hashlib.sha256(os.fsencode(f"{place}\0{labeling.digest()}"))
    for name, status in files.items():
        listing.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return listing.hexdigest()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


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


def _cached(name: str, digest: str, read: Callable[[Path], Source], rules: Rules) -> PackedData:
    """A source that is packed whole, and again whenever its digest changes."""
    entry = cache.entry_for(name, digest)
    with cache.locked(entry):
        cache.lease(entry, data := PackedData(entry) if is_packed(entry) else pack_into(entry, read, rules))
    cache.make_room()
    return data


def pack_into(out: Path, read: Callable[[Path], Source], rules: Rules) -> PackedData:
    """`read` lists the source, given a folder that lasts until it is packed."""
    with on_stop_signals(stop_now), new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = read(Path(scratch))
        say(source.understood(), any_rank=True)
        write(source, folder, rules)
    data = PackedData(out)
    counts = ", ".join(f"{span['count']:,} {split}" for split, span in data.manifest["splits"].items() if span["count"])
    packed = f"Packed {counts} images in {len(data.classes):,} classes into {out}."
    say("\n".join([packed, *_oddities(data, f"in {out / shards.REJECTS}")]), any_rank=True)
    return data


def _oddities(data: PackedData, listed: str) -> Iterator[str]:
    if rejects := sorted(data.rejects(), key=lambda reject: reject["reason"].startswith("not named")):
        yield f"Left out {len(rejects):,}, all listed {listed}:"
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
