"""Published data sets: torchvision's by name, and Kaggle's copy of ImageNet."""

import csv
import os
from pathlib import Path

from fastssl.errors import UserError, unknown
from fastssl.pipelines.sources.datasets import add_dataset
from fastssl.pipelines.sources.listing import list_files
from fastssl.pipelines.sources.source import Source, Spool

_BY_FLAG = {"train": {"train": True}, "test": {"train": False}}
# torchvision's class, and its arguments for each of our splits.
DATA_SETS: dict[str, tuple[str, dict]] = {
    "cifar10": ("CIFAR10", _BY_FLAG),
    "cifar100": ("CIFAR100", _BY_FLAG),
    "mnist": ("MNIST", _BY_FLAG),
    "svhn": ("SVHN", {"train": {"split": "train"}, "unlabeled": {"split": "extra"}, "test": {"split": "test"}}),
    "stl10": ("STL10", {split: {"split": split} for split in ("train", "unlabeled", "test")}),
    "imagenet": ("ImageNet", {split: {"split": split} for split in ("train", "val")}),
}
KAGGLE_IMAGES, KAGGLE_LABELS = "ILSVRC/Data/CLS-LOC", "LOC_val_solution.csv"


def from_torchvision(name: str, downloads: Path, scratch: Path) -> Source:
    if name not in DATA_SETS:
        raise unknown("torchvision data set", name, DATA_SETS)
    from torchvision import datasets

    source = Source(f"torchvision:{name}", root=str(downloads), published=True)
    spool = Spool(scratch)
    loader, splits = DATA_SETS[name]
    for split, arguments in splits.items():
        try:
            data = getattr(datasets, loader)(
                downloads, **arguments, **({} if name == "imagenet" else {"download": True})
            )
        except (RuntimeError, OSError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"Cannot load {name}: {cause} Put its archives in {downloads}, or set --root.") from error
        classes = getattr(data, "wnids", None) or getattr(data, "classes", list("0123456789"))
        if name != "imagenet":
            add_dataset(source, spool, split, data, classes)
            continue
        for label in classes:
            source.label(label)
        for path, label in data.samples:
            source.add(Path(path).relative_to(downloads).as_posix(), split, classes[label], os.path.getsize(path))
    return source


def from_kaggle_imagenet(root: Path) -> Source:
    images = root / KAGGLE_IMAGES
    source = Source(str(root), root=str(images), published=True)
    for name, status in list_files(images / "train", source.rejects).items():
        source.add(f"train/{name}", "train", name.partition("/")[0], status.size)
    with (root / KAGGLE_LABELS).open(encoding="utf-8-sig", newline="") as file:
        labels = {row["ImageId"]: row["PredictionString"].split()[0] for row in csv.DictReader(file)}
    for name, status in list_files(images / "val", source.rejects).items():
        source.add(f"val/{name}", "val", labels.get(Path(name).stem), status.size)
    return source.sort_classes()
