"""The one form that every kind of source is read into."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastssl.pipelines.store.shards import EVALUATION_SPLITS, NO_LABEL
from fastssl.runtime.files import writing

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unlabeled", "unlabelled"], "unlabeled"),
}


class Item(NamedTuple):
    name: str
    split: str
    label: int
    size: int
    file: str | None = None  # None: the file called `name` under the source's root
    offset: int = 0


class Reject(NamedTuple):
    path: str
    reason: str


@dataclass
class Source:
    origin: str
    root: str = ""
    in_place: bool = False  # the items lie in tar files that can serve as shards
    published: bool = False  # a benchmark, which keeps its duplicates
    items: list[Item] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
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
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def split_in_path(path: Path) -> str:
    """The split that a shard's or table's name, or else its folder's, speaks of."""
    for name in (path.name, path.parent.name):
        for word in reversed(re.findall("[a-z]+", name.lower())):
            if word in SPLIT_NAMES:
                return SPLIT_NAMES[word]
    return "train"
