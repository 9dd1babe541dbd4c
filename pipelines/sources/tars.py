"""Webdataset shards made elsewhere."""

import itertools
import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from joblib import Parallel, delayed

from fastssl.errors import UserError
from fastssl.pipelines.images import MAX_FILE_BYTES, is_image_name
from fastssl.pipelines.sources.source import Source, Spool, split_in_path

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
LABEL_KEYS = ("label", "cls", "class", "class_id", "target")

Sample = tuple[str, str | None, int, str, int]  # name, label, size, file, offset


def from_tars(paths: list[Path], source: Source, scratch: Path) -> Source:
    """Plain tar files serve as they are. Offsets into a compressed one mean nothing, so then all are repacked."""
    source.in_place = all(map(_is_plain, paths))
    if source.in_place:
        listings = Parallel(-1 if len(paths) > 8 else 1, return_as="generator")(delayed(_list)(p, None) for p in paths)
    else:
        listings = (_list(path, None if _is_plain(path) else Spool(scratch)) for path in paths)
    for samples, path in zip(listings, paths):
        split = split_in_path(path)
        for name, label, *location in samples:
            source.add(name, split, label, *location)
    return source.sort_classes()


def _is_plain(path: Path) -> bool:
    try:
        tarfile.open(path, "r:").close()
    except tarfile.ReadError:
        return False
    return True


def _list(path: Path, spool: Spool | None) -> list[Sample]:
    try:
        with tarfile.open(path) as tar:
            samples = list(_samples(tar, path, spool))
            # tarfile takes a cut or garbled header for the end of the archive; the true end is zeros.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
            return samples
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise UserError(f"{path} is not a whole tar file: {str(error).splitlines()[0].rstrip(':')}.") from error


def _samples(tar: tarfile.TarFile, path: Path, spool: Spool | None) -> Iterator[Sample]:
    def content(member: tarfile.TarInfo) -> bytes:
        if member.size > MAX_FILE_BYTES:
            raise UserError(f"{path}: {member.name} is over the limit of {MAX_FILE_BYTES:,} bytes a file.")
        return tar.extractfile(member).read()  # type: ignore[union-attr]

    file = str(path.resolve())
    members = (member for member in tar if member.isfile() and not member.name.rpartition("/")[2].startswith("."))
    # Only the last suffix is cut off, so that dots in keys merge no samples.
    for key, group in itertools.groupby(members, key=lambda member: member.name.rpartition(".")[0]):
        images, label = [], None
        for member in group:
            suffix = member.name.rpartition(".")[2].lower()
            if is_image_name(member.name):
                images.append(
                    (member.name, spool.put(content(member)) if spool else (member.size, file, member.offset_data))
                )
            elif suffix == "cls" or (suffix == "json" and label is None):
                try:
                    label = _label(content(member), suffix)
                except ValueError as error:
                    raise UserError(f"{path}: cannot read the label in {member.name} ({error}).") from error
        if len(images) > 1:
            raise UserError(f"{path}: sample {key} has {len(images)} images; it must have one.")
        for name, location in images:
            yield f"{path.name}/{name}", label, *location


def _label(data: bytes, suffix: str) -> str | None:
    value = json.loads(data) if suffix == "json" else data.decode()
    if isinstance(value, dict):
        value = next((value[key] for key in LABEL_KEYS if key in value), None)
    if isinstance(value, list | dict):
        raise ValueError("an image has one label")
    text = "" if value is None else str(value).strip()
    return None if text in ("", "-1") else text
