"""Webdataset shards made elsewhere."""

import json
import lzma
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from joblib import Parallel, delayed

from fastssl.errors import UserError, first_few, first_line
from fastssl.pipelines.images import MAX_FILE_BYTES, is_image_name
from fastssl.pipelines.sources.labels import Labeling, classes_of, label_in_record, label_text
from fastssl.pipelines.sources.names import split_in_path, words
from fastssl.pipelines.sources.source import Source, Spool

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
LABEL_SUFFIXES = (".cls", ".class", ".label", ".json")  # the surest first
ANNOTATIONS = {"seg", "segmentation", "mask", "masks", "depth", "label", "labels", "gt", "ann", "annotation", "normal"}
PICTURES = {"image", "img", "rgb", "input"}
MAX_LABEL_BYTES = 2**24

Location = tuple[int, str, int]  # size, file, offset


class Sample(NamedTuple):
    name: str
    label: str
    location: Location


def from_tars(paths: list[Path], source: Source, scratch: Path, labeling: Labeling) -> Source:
    """Plain tar files serve as they are. Offsets into a compressed one mean nothing, so then all are repacked."""
    will_last = not any(path.is_relative_to(scratch) for path in paths)
    source.in_place, column = will_last and all(map(is_plain, paths)), labeling.label_column
    if source.in_place:
        listings = Parallel(-1 if len(paths) > 8 else 1)(delayed(list_samples)(path, None, column) for path in paths)
    else:
        listings = [list_samples(path, None if is_plain(path) else Spool(scratch), column) for path in paths]
    labels = (sample.label for samples in listings for sample in samples)
    classes = classes_of(labels, source.origin, labeling.class_names())
    for samples, path in zip(listings, paths):
        split = split_in_path(path)
        for name, label, location in samples:
            source.add(f"{path.name}/{name}", split, classes[label], *location)
    return source.sort_classes()


def is_plain(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            tarfile.TarInfo.frombuf(file.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            return False
    return True


def list_samples(file: Path, spool: Spool | None, column: str | int | None, origin: str = "") -> list[Sample]:
    """`origin` names a file that is a copy."""
    path = origin or str(file)
    try:
        with tarfile.open(file) as tar:
            images, labels = _members(tar, path, str(file.resolve()), spool, column)
            # tarfile takes a cut or garbled header for the end of the archive; the true end is zeros.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
    except (
        tarfile.TarError,
        EOFError,
        OSError,
        ValueError,
        OverflowError,
        MemoryError,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise UserError(f"{path} is not a whole tar file: {first_line(error).rstrip(':')}.") from error
    by_key: dict[str, tuple[list[str], dict[str, str]]] = defaultdict(lambda: ([], {}))
    for name in images:
        by_key[_key(name)][0].append(name)
    for name, label in labels.items():
        by_key[_key(name)][1][name] = label
    chosen = dict(pair for group in by_key.values() for pair in _paired(path, *group))
    return [Sample(name, chosen[name], location) for name, location in images.items() if name in chosen]


def _members(
    tar: tarfile.TarFile, path: str, file: str, spool: Spool | None, column: str | int | None
) -> tuple[dict[str, Location], dict[str, str]]:
    """Where each image is, and what each label says."""

    def content(member: tarfile.TarInfo, limit: int) -> bytes:
        if member.size > limit:
            raise UserError(f"{path}: {member.name} is over the limit of {limit:,} bytes a file.")
        return tar.extractfile(member).read()  # type: ignore[union-attr]

    images: dict[str, Location] = {}
    labels = {}
    for member in tar:
        name = member.name
        if member.size < 0 or tar.offset <= member.offset:  # tarfile would go back, and round for ever
            raise tarfile.ReadError(f"{name} has a negative size")
        if not member.isfile() or posixpath.basename(name).startswith("."):
            continue
        if name in images:
            raise UserError(f"{path} holds two images called {name}. Give each sample a key of its own.")
        if is_image_name(name):
            in_place = (member.size, file, member.offset_data)
            images[name] = spool.put(content(member, MAX_FILE_BYTES)) if spool else in_place
        elif name.lower().endswith(LABEL_SUFFIXES):
            try:
                data = content(member, MAX_LABEL_BYTES)
                is_json = name.lower().endswith(".json")
                labels[name] = label_in_record(json.loads(data), column) if is_json else label_text(data.decode())
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}: cannot read the label in {name} ({first_line(error)}).") from error
    return images, labels


def _key(name: str) -> str:
    return _key_rule()(name)[0] or name


@cache
def _key_rule() -> Callable[[str], tuple[str | None, str | None]]:
    from webdataset.tariterators import base_plus_ext  # which loads torch, so only where there are shards to read

    return base_plus_ext


def _field(name: str) -> set[str]:
    """The words between the key and the suffix."""
    return set(words(_stem(name)[len(_key(name)) :]))


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _paired(path: str, images: list[str], labels: dict[str, str]) -> Iterator[tuple[str, str]]:
    """The images of one key, each with its label. There are several if the files' own names hold dots."""
    surest_last = sorted(labels, key=lambda name: -LABEL_SUFFIXES.index(name[name.rfind(".") :].lower()))
    by_stem = {_stem(name): labels[name] for name in surest_last if labels[name]}
    images = [name for name in images if _stem(name) in by_stem or not _field(name) & ANNOTATIONS] or images
    stems = set(map(_stem, images))
    shared = {label for stem, label in by_stem.items() if stem not in stems}
    if len(stems) == len(images) and stems <= by_stem.keys():
        yield from ((name, by_stem[_stem(name)]) for name in images)
        return
    pictures = [name for name in images if _stem(name) == _key(name) or _field(name) & PICTURES]
    if len(stems) == len(images) and not shared and not (pictures and by_stem):
        yield from ((name, by_stem.get(_stem(name), "")) for name in images)
    elif len(chosen := pictures or images) > 1 or len(shared) > 1:
        raise UserError(f"{path}: a sample must have one image and one label, not {first_few([*images, *labels])}.")
    elif chosen:
        yield chosen[0], by_stem.get(_stem(chosen[0])) or next(iter(shared), "")
