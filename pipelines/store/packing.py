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
from fastssl.pipelines.sources.listing import Files, Status, list_files
from fastssl.pipelines.sources.objects import Objects, is_folder
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.store import cache, pixels
from fastssl.pipelines.store.bucket import Bucket, Remote
from fastssl.pipelines.store.folder_data import FolderData
from fastssl.pipelines.store.format import INDEX, MANIFEST, PATHS, REJECTS, VERSION, is_packed
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.upload import UNFINISHED, refuse_to_upload, upload
from fastssl.pipelines.store.writer import Rules, write
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, cache_folder, new_folder, writing
from fastssl.runtime.signals import on_stop_signals, stop_now
from fastssl.runtime.urls import PIPE, is_url

NAMED_REJECTS = 20
VERSION_1_SIDE = 1024  # the longest that that version's cache stored
Reader = Callable[[Path], Source]  # lists a source, given a folder that lasts until it is packed
OUR_SUFFIXES = (".csv", ".jsonl", ".html", ".png")  # of what we may write beside shards or tables


def open_data(
    location: PathLike | Datasets,
    labeling: Labeling = NO_LABELING,
    scale: Scale | None = None,
    as_version_1: bool = False,
    short_side: int = pixels.SHORT_SIDE,
) -> PackedData:
    """Packed data as it is, or a source folder, zip, URL or Dataset through the cache.

    A run gives its `scale` for deep images, and says if it began on a folder as version 1 packed it.
    """
    rules = Rules(Conversion(short_side=short_side, scale=scale or {}))
    if not isinstance(location, str | os.PathLike):
        with _cache_scratch() as scratch:
            source, digest = _dataset_source(location, Path(scratch), labeling)
            return _cached("dataset", cache.digest_of(digest, rules), lambda _: source, rules)
    if is_url(location):
        return _open_remote(location, labeling, rules)
    if os.fspath(location).startswith(PIPE):  # or a stored run could run a command
        raise UserError("Only `fastssl pack` reads from a pipe. Pack it first.")
    place = Path(location).expanduser().resolve()
    if is_packed(place):
        _refuse_labels(location, labeling)
        return _open_packed(place)
    if not place.is_dir() and not is_zip(place):
        raise UserError(f"No folder at {location}. Give a folder of images, or one that `fastssl pack` wrote.")
    if (place / INDEX).exists() and (place / PATHS).exists():
        raise UserError(f"{place / MANIFEST} is missing. Restore it, or pack again.")
    source = Source(str(place), root=str(place))
    files = list_files(place, source.rejects) if place.is_dir() else {place.name: Status.of(place)}
    read = partial(read_source, place, labeling, None)
    if as_version_1:
        rules = Rules(Conversion(VERSION_1_SIDE), as_version_1=True)
        return _cached(place.name, _listing_digest(place, files, labeling), read, rules)
    if place.is_dir() and holds_loose_images(place, files, labeling):
        return _open_folder(from_folder(source, files, labeling), files, scale or {}, short_side)
    files = {name: status for name, status in files.items() if "/" in name or not name.endswith(OUR_SUFFIXES)}
    return _cached(place.name, cache.digest_of(_listing_digest(place, files, labeling), rules, FORMATS), read, rules)


def _refuse_labels(location: object, labeling: Labeling) -> None:
    if labeling != NO_LABELING:
        raise UserError(f"{location} is packed, with its labels. --labels and --classes go with its source.")


def _open_remote(url: str, labeling: Labeling, rules: Rules) -> PackedData:
    place = Remote.at(url)
    if is_folder(place) and (place / MANIFEST).exists():
        _refuse_labels(place, labeling)
        return PackedData(place)
    objects = Objects.at(place)
    if UNFINISHED in objects.names or INDEX in objects.names:
        raise UserError(f"{place / MANIFEST} is missing. Restore it, or pack again.")
    if objects.plain_tars and not labeling.labels:
        rules = Rules(Conversion(scale=rules.training.scale))
    elif (size := sum(one.size for one in objects.described.values())) > cache.limit() / 2:
        raise UserError(
            f"{place} must be copied to be read, and its {size / 1e9:,.2g} GB are too much for the cache. "
            f"Pack it first, or raise {cache.LIMIT_VARIABLE}."
        )
    digest = cache.digest_of(str(place), objects.listed, labeling.digest(), rules, FORMATS)
    return _cached(objects.root.name, digest, partial(read_source, url, labeling, None), rules, place.bucket)


def _open_packed(folder: Path) -> PackedData:
    if not cache.is_entry(folder):
        return PackedData(folder)
    with cache.locked(folder):
        cache.lease(folder, data := PackedData(folder))
    return data


def _open_folder(source: Source, files: Files, scale: Scale, short_side: int) -> PackedData:
    say(source.understood())
    entry = cache.entry_for(Path(source.root).name, cache.digest_of(source.root, VERSION, short_side))
    with cache.locked(entry), on_stop_signals(stop_now):
        cache.lease(entry, data := FolderData(source, pixels.Pixels(entry, files, short_side), scale))
    cache.make_room()
    for line in _oddities(data, "by fastssl inspect --json"):
        say(line)
    return data


def _listing_digest(place: Path, files: Files, labeling: Labeling) -> str:
    listing = hashlib.sha256(os.fsencode(f"{place}\0{labeling.digest()}"))
    for name, status in files.items():
        listing.update(os.fsencode(f"{name}\0{status.size}\0{status.modified}\0"))
    return listing.hexdigest()


def read_source(
    src: PathLike | Datasets, labeling: Labeling, root: PathLike | None, scratch: Path, in_place: bool = True
) -> Source:
    """`root` is where torchvision keeps its downloads."""
    if not isinstance(src, str | os.PathLike):
        return _dataset_source(src, scratch, labeling)[0]
    downloads = Path(root or cache_folder() / "downloads").expanduser()
    return open_source(str(src), scratch, downloads, labeling, in_place)


def _dataset_source(datasets: Datasets, scratch: Path, labeling: Labeling) -> tuple[Source, str]:
    if labeling != NO_LABELING:
        raise UserError("A Dataset brings its own labels. A label file goes with a folder of images.")
    return from_datasets(datasets, scratch)


def _cache_scratch() -> tempfile.TemporaryDirectory[str]:
    with writing(cache_folder()):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".", dir=cache_folder())


def _cached(name: str, digest: str, read: Reader, rules: Rules, signed: Bucket | None = None) -> PackedData:
    """A source that is packed whole, and again whenever its digest changes."""
    entry = cache.entry_for(name, digest)
    with cache.locked(entry):
        if not is_packed(entry):
            pack_into(entry, read, rules)
        cache.lease(entry, data := PackedData(entry, signed))
    cache.make_room()
    return data


def pack_into(out: Path, read: Reader, rules: Rules) -> PackedData:
    _write(out, read, rules)
    return _announced(PackedData(out))


def pack_into_bucket(out: Remote, read: Reader, rules: Rules) -> PackedData:
    refuse_to_upload(out)
    with on_stop_signals(stop_now), tempfile.TemporaryDirectory() as scratch:
        _write(folder := Path(scratch, "packed"), read, rules)
        upload(folder, out)
    return _announced(PackedData(out))


def _write(out: Path, read: Reader, rules: Rules) -> None:
    with on_stop_signals(stop_now), new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = read(Path(scratch))
        say(source.understood(), any_rank=True)
        write(source, folder, rules)


def _announced(data: PackedData) -> PackedData:
    counts = ", ".join(f"{span['count']:,} {split}" for split, span in data.manifest["splits"].items() if span["count"])
    packed = f"Packed {counts} images in {len(data.classes):,} classes into {data.folder}."
    say("\n".join([packed, *_oddities(data, f"in {data.folder / REJECTS}")]), any_rank=True)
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
