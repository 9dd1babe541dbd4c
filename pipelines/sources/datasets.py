"""Map-style data sets, such as torch's."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from fastssl.errors import UserError, unknown
from fastssl.pipelines.images import BadImage, from_memory, read_file
from fastssl.pipelines.sources.names import SPLIT_NAMES
from fastssl.pipelines.sources.source import Source, Spool
from fastssl.runtime.console import Progress


class Dataset(Protocol):
    """Each item is an image, an (image, label) pair, or a mapping with the keys `image` and `label`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Datasets = Dataset | Mapping[str, Dataset]  # the training split, or several by name


def from_datasets(datasets: Datasets, scratch: Path) -> tuple[Source, str]:
    """The source, and a digest of all that it holds."""
    splits = datasets if isinstance(datasets, Mapping) else {"train": datasets}
    source, spool = Source("the Dataset"), Spool(scratch)
    for name in splits:
        if name not in SPLIT_NAMES:
            raise unknown("split", name, SPLIT_NAMES)
    declared = next((names for data in splits.values() if (names := _class_names(data))), None)
    for name, dataset in splits.items():
        add_dataset(source, spool, SPLIT_NAMES[name], dataset, _class_names(dataset) or declared)
    if not source.items:
        raise UserError("The Dataset is empty.")
    if not declared:
        source.sort_classes()
    with spool.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr([source.classes, [(item.split, item.label, item.size) for item in source.items]]).encode())
    return source, digest.hexdigest()


def add_dataset(source: Source, spool: Spool, split: str, dataset: Dataset, classes: list[str] | None) -> None:
    """`classes` names the labels that are numbers. A negative label is none."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UserError(f"A {type(dataset).__name__} is not data. Give a folder, or a Dataset with a length.")
    for name in classes or ():
        source.label(name)
    with Progress(f"Reading {split}", len(dataset), any_rank=True) as progress:
        for number in range(len(dataset)):
            image, label = _image_and_label(dataset[number])
            try:
                data = read_file(os.fspath(image)) if isinstance(image, str | os.PathLike) else from_memory(image)
                source.add(f"{split}/{number}", split, _name(label, classes), *spool.put(data))
            except (BadImage, ValueError) as error:
                raise UserError(f"Item {number:,} of the {split} Dataset: {error}.") from error
            progress.advance()


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if "image" not in item:
            raise UserError(f"A Dataset's items need the key 'image'; these have {', '.join(map(str, item))}.")
        return item["image"], item.get("label")
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _name(label: Any, classes: list[str] | None) -> str | None:
    label = label.tolist() if hasattr(label, "tolist") else label
    if label is None or isinstance(label, str):
        return label or None
    if not isinstance(label, int | float) or label % 1 or (classes and int(label) >= len(classes)):
        raise ValueError(f"its label {str(label)[:40]} is not one class's name or number")
    return None if label < 0 else classes[int(label)] if classes else str(int(label))


def _class_names(dataset: Any) -> list[str] | None:
    """As torchvision and Hugging Face declare them; a Subset's are those of the set that it is part of."""
    features = getattr(dataset, "features", None)
    in_features = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
    if (names := getattr(dataset, "classes", in_features)) is not None:
        return [str(name) for name in names]
    return _class_names(dataset.dataset) if hasattr(dataset, "dataset") else None
