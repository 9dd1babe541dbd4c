"""Images in folders named after their split and class."""

import os
from collections.abc import Iterator
from pathlib import Path

from fastssl.errors import UserError, first_few
from fastssl.pipelines.images import is_image_name
from fastssl.pipelines.sources.source import SPLIT_NAMES, Reject, Source
from fastssl.pipelines.store.shards import EVALUATION_SPLITS, is_packed

LITTER = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "icon\r"}


def walk(
    folder: str | Path, prefix: str = "", above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, os.stat_result]]:
    """Each visible file's relative name and status, in sorted order. Links are followed, but not round a loop."""
    real = os.path.realpath(folder)
    if real in above or (prefix and is_packed(Path(folder))):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in LITTER:
            continue
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file() or entry.is_symlink():  # a broken link is listed, so that it gets named
            yield prefix + entry.name, entry.stat(follow_symlinks=entry.is_file())


def list_images(root: Path, source: Source) -> dict[str, int]:
    """The size of each image by name. Other files inside folders are named as left out."""
    images = {}
    for name, status in walk(root):
        if is_image_name(name) or ("/" in name and "." not in name.rpartition("/")[2]):
            images[name] = status.st_size
        elif "/" in name:
            source.rejects.append(Reject(name, "not named as an image"))
    return images


def from_folders(root: Path, source: Source, images: dict[str, int]) -> Source:
    splits = _split_folders(root, images)
    for name, size in images.items():
        *folders, _ = name.split("/")
        split = splits[folders.pop(0)] if folders and folders[0] in splits else "train"
        source.add(name, split, folders[0] if folders else None, size)
    return source.sort_classes()


def _split_folders(root: Path, images: dict[str, int]) -> dict[str, str]:
    """Which top folders are splits. The others are classes."""
    tops = {name.partition("/")[0] for name in images if "/" in name}
    nested = {name.partition("/")[0] for name in images if name.count("/") > 1}
    splits = {top: SPLIT_NAMES[top.lower()] for top in tops if top.lower() in SPLIT_NAMES}
    others = sorted(tops - splits.keys())
    for top, split in list(splits.items()) if others else ():
        if split == "train" and top not in nested:
            del splits[top]  # a class of trains, as in CIFAR-100
        elif split == "train" or (split in EVALUATION_SPLITS and top not in nested):
            raise UserError(
                f"Cannot tell whether {root / top} is a split or a class, since it lies beside {first_few(others)}. "
                "Put every class under train/, val/ or test/, and other images under unlabeled/."
            )
    return splits
