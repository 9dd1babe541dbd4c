"""The files of a folder that could be data."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastssl.pipelines.images import is_image_name
from fastssl.pipelines.sources.source import Reject
from fastssl.runtime.files import cache_folder

LITTER = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "icon\r"}
# What fastssl writes is never data. These files mark packed data, a run and an export.
OUR_FOLDERS = (
    {"manifest.json", "index.npy"},
    {"manifest.json", "paths.jsonl"},
    {"run.json", "config.yaml"},
    {"config.json", "model.safetensors"},
)
OUR_CHARTS = {"compare.png": "compare.json", "bench.png": "bench.json"}  # each, and the file that it lies beside


class Status(NamedTuple):
    """A fifth of the memory of an os.stat_result, which counts at a million files."""

    size: int
    modified: int  # nanoseconds

    @classmethod
    def of(cls, file: Path | os.DirEntry[str]) -> "Status":
        found = file.stat()
        return cls(found.st_size, found.st_mtime_ns)


Files = dict[str, Status]


def list_files(root: Path, rejects: list[Reject]) -> Files:
    """Each visible file by its relative name, in sorted order. Links are followed, but not round a loop."""
    cache = {os.path.realpath(cache_folder())} - {os.path.realpath(root)}
    return dict(_walk(str(root), "", frozenset(cache), rejects))


def images_among(files: Files) -> list[str]:
    """A file in a folder may do without a suffix."""
    return [name for name in files if is_image_name(name) or ("/" in name and "." not in name.rpartition("/")[2])]


def _walk(folder: str, prefix: str, barred: frozenset[str], rejects: list[Reject]) -> Iterator[tuple[str, Status]]:
    real = os.path.realpath(folder)
    if real in barred:
        return
    entries = {entry.name: entry for entry in os.scandir(folder)}
    if prefix and any(marks <= entries.keys() for marks in OUR_FOLDERS):
        return
    for name in sorted(entries):
        if name.startswith(".") or name.lower() in LITTER or OUR_CHARTS.get(name) in entries:
            continue
        entry = entries[name]
        try:
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{name}/", barred | {real}, rejects)
            elif entry.is_file() or entry.is_symlink():
                yield prefix + name, Status.of(entry)
        except OSError as error:
            rejects.append(Reject(prefix + name, f"cannot be read: {error.strerror}"))
