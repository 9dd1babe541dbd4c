"""The one form that every kind of source is read into."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastssl.errors import UserError, first_few
from fastssl.pipelines.store.format import EVALUATION_SPLITS, NO_LABEL, SPLITS
from fastssl.pipelines.store.store import RemoteShard
from fastssl.runtime.files import writing


class Item(NamedTuple):
    name: str
    split: str
    label: int
    size: int
    file: str | None = None  # None: the file called `name` under the source's root
    offset: int = 0

    def location(self, root: str) -> tuple[str, int, int]:
        return self.file or f"{root}/{self.name}", self.offset, self.size


class Reject(NamedTuple):
    path: str
    reason: str


class Surveyed(NamedTuple):
    """The images of a remote shard that serve as they are, in the order of their items."""

    shard: RemoteShard
    rows: np.ndarray
    content: np.ndarray


@dataclass
class Source:
    origin: str
    root: str = ""
    in_place: bool = False  # the items lie in tar files that can serve as shards
    published: bool = False  # a benchmark, which keeps its duplicates
    items: list[Item] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    surveyed: dict[str, Surveyed] = field(default_factory=dict)  # by the `file` of their items
    _labels: dict[str, int] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        return list(self._labels)

    def label(self, name: str) -> int:
        return self._labels.setdefault(unicodedata.normalize("NFC", name), len(self._labels))

    def add(
        self, name: str, split: str, label: str | None, size: int, file: str | None = None, offset: int = 0
    ) -> None:
        if label is None and split in EVALUATION_SPLITS:
            self.rejects.append(Reject(name, f"in the {split} split with no label"))
            return
        if label is None and not self.in_place:
            split = "unlabeled"
        number = NO_LABEL if label is None or split == "unlabeled" else self.label(label)
        self.items.append(Item(name, split, number, size, file, offset))

    def sort_classes(self) -> "Source":
        """Number the classes by name, so that the order of the files does not matter."""
        names = self.classes
        self._labels = {name: number for number, name in enumerate(class_order(names))}
        renumbered = [self._labels[name] for name in names] + [NO_LABEL]
        for place, item in enumerate(self.items):
            if renumbered[item.label] != item.label:
                self.items[place] = item._replace(label=renumbered[item.label])
        return self

    def understood(self) -> str:
        """The splits and the classes, in a line. Refuses evaluation classes that training knows nothing of."""
        counts = Counter((item.split, item.label) for item in self.items)
        names = self.classes
        trained = {names[label] for split, label in counts if split == "train" and label != NO_LABEL}
        for scored in EVALUATION_SPLITS:
            classes = {names[label] for split, label in counts if split == scored}
            if trained and classes and not classes & trained:
                raise UserError(
                    f"No class of the {scored} split of {self.origin} ({first_few(sorted(classes))}) is a training "
                    f"class ({first_few(sorted(trained))}). Name them alike, or give the labels in --labels FILE."
                )
        by_split, by_class = Counter[str](), Counter[int]()
        for (split, label), count in counts.items():
            by_split[split] += count
            by_class[label] += count
        splits = ", ".join(f"{by_split[split]:,} {split}" for split in SPLITS if by_split[split]) or "no"
        listed = first_few([f"{name} ({by_class[label]:,})" for label, name in enumerate(names)], 10)
        return f"Found {splits} images in {len(names):,} classes{': ' * bool(names)}{listed}."


class Spool:
    """A scratch file for images that have no file of their own, so that they can be read in any order."""

    def __init__(self, scratch: Path) -> None:
        self.path = scratch / "spool"
        self.name = str(self.path)

    def put(self, data: bytes) -> tuple[int, str, int]:
        """The size, file and offset of the stored bytes."""
        with writing(self.path), open(self.path, "ab") as file:
            offset = file.tell()
            return file.write(data), self.name, offset


def class_order(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    return sorted(names, key=Decimal) if all(name.isdecimal() for name in names) else names
