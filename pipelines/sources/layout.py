"""Which folders are splits, which are classes, and which only hold others."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from fastssl.errors import UserError, first_few
from fastssl.pipelines.sources.labels import tidy
from fastssl.pipelines.sources.names import POOL_NAMES, SPLIT_NAMES, plain, split_mentioned, split_named, words
from fastssl.pipelines.store.format import EVALUATION_SPLITS

Folder = tuple[str, ...]  # the names that lead to it from the root
CONTAINERS = {"images", "imgs", "img", "jpegimages", "data", "dataset", "files", "labeled", "labelled"}
DOUBTFUL = {"unsorted", "unclassified", "uncategorized", "uncategorised", "tolabel", "notlabeled"}
PART = re.compile(r"(shard|part|batch|chunk|fold|images|split)[-_ ]?\d+", re.IGNORECASE)
NAME_THE_CLASSES = "List the classes in --classes FILE, or give the labels in --labels FILE."


class UnclearLayout(UserError):
    pass


class Layout:
    def __init__(self, root: Path, images: Iterable[str]) -> None:
        self.root = root
        self.folders = {folder_of(name) for name in images}  # those that hold images
        self._children: dict[Folder, set[str]] = defaultdict(set)
        for folder in self.folders:
            for depth, name in enumerate(folder):
                self._children[folder[:depth]].add(name)
        self._splits_in = cache(self._find_splits)
        self._top: Folder = ()
        while len(inside := self._children[self._top]) == 1 and not self._splits_in(self._top):
            if not self._children[wrapper := (*self._top, *inside)]:
                break
            self._top = wrapper
        self._splits = self._splits_in(self._top)
        self._parted = cache(self._part)

    def split(self, folder: Folder) -> str:
        return self._parted(folder)[0]

    def labels_among(self, classes: Collection[str]) -> dict[Folder, str | None]:
        """Where the classes are known: the outermost folder that is named after one."""
        return {folder: self._first_class(folder, classes) for folder in self.folders}

    def labels(self) -> dict[Folder, str | None]:
        self._refuse_stray_folders()
        training = {folder for folder in self.folders if self.split(folder) == "train"}
        labels = self._training_labels(training, depth=0)
        classes = {label for label in labels.values() if label}
        for folder in self.folders - training:
            others = (name for name in self._below_split(folder) if not _only_holds(name) and not split_named(name))
            labels[folder] = self._first_class(folder, classes) or next(map(tidy, others), None)
        return {folder: None if self.split(folder) == "unlabeled" else label for folder, label in labels.items()}

    def _training_labels(self, folders: set[Folder], depth: int) -> dict[Folder, str | None]:
        """The classes are the first level that tells the images apart."""
        paths = {folder: self._below_split(folder)[depth:] for folder in folders}
        labeled = {folder: path for folder, path in paths.items() if path and not _is_pool(path[0])}
        inside: dict[str, set[str]] = defaultdict(set)
        for name, *below in labeled.values():
            inside[name].update(below[:1])
        is_wrapper = len(inside) == 1 and all(len(path) > 1 for path in labeled.values())
        is_wrapper = is_wrapper and len(set(labeled.values())) > 1
        if inside and (is_wrapper or all(map(_only_holds, inside))):
            return dict.fromkeys(folders) | self._training_labels(set(labeled), depth + 1)
        self._refuse_unlikely_classes(inside)
        return dict.fromkeys(folders) | {folder: tidy(path[0]) for folder, path in labeled.items()}

    def _refuse_unlikely_classes(self, inside: dict[str, set[str]]) -> None:
        names = sorted(inside)
        question = f"Cannot tell whether the folders {first_few(names)} in {self.root} are classes"
        if containers := [name for name in names if plain(name) in CONTAINERS | DOUBTFUL]:
            raise UnclearLayout(f"{question}, since {containers[0]} is among them. {NAME_THE_CLASSES}")
        if len(names) > 1 and all(re.fullmatch(r"00\d{2,}", name) for name in names):
            raise UnclearLayout(f"{question} or numbered shards. {NAME_THE_CLASSES}")
        shared = sorted(name for name in set.intersection(*inside.values()) if words(name)) if len(names) > 1 else []
        if len(shared) > 1 and "train" not in self._splits.values():
            raise UnclearLayout(
                f"{question}, or those in each ({first_few(shared)}). Call splits train, val and test. "
                + NAME_THE_CLASSES
            )

    def _refuse_stray_folders(self) -> None:
        others = sorted(self._children[self._top] - self._splits.keys())
        for other in others:
            inside = (name for name, split in self._splits_in((*self._top, other)).items() if split == "train")
            if any(len(self._children[(*self._top, other, name)]) > 1 for name in inside):
                raise UnclearLayout(
                    f"Cannot tell whether the folders {first_few(others)} in {self.root} are classes, or those in "
                    f"the training split of {other}. {NAME_THE_CLASSES}"
                )
        for name, split in self._splits.items() if others else ():
            if split == "train" or (split in EVALUATION_SPLITS and not self._children[(*self._top, name)]):
                raise UnclearLayout(
                    f"Cannot tell whether {self.root.joinpath(*self._top, name)} is a split or a class, since it lies "
                    f"beside {first_few(others)}. Put every class under train/, val/ or test/, and other images under "
                    "unlabeled/."
                )

    def _find_splits(self, parent: Folder) -> dict[str, str]:
        """`bullet_train` and `test_tube` are classes, so a longer name needs more to speak for it."""
        names = self._children[parent]
        mentioned = {name: split for name in names if (split := split_mentioned(name))}
        if "train" in mentioned.values():
            mentioned |= {name: "unlabeled" for name in names if set(words(name)) & POOL_NAMES}
        has_classes = {name for name in mentioned if self._children[(*parent, name)]}
        rests = {tuple(word for word in words(name) if word not in {*SPLIT_NAMES, *POOL_NAMES}) for name in mentioned}
        if len(set(mentioned.values())) > 1 and len(mentioned) == len(names) and (has_classes or len(rests) == 1):
            return mentioned
        splits = {}
        for name, split in mentioned.items():
            if split == "train" and name not in has_classes:  # a class of trains, as in CIFAR-100
                is_split = bool(split_named(name)) and self._no_class_beside(parent, name)
            else:
                is_split = bool(split_named(name)) or _is_pool(name) or self._repeats_classes(parent, name)
            if is_split:
                splits[name] = split
        return splits

    def _no_class_beside(self, parent: Folder, name: str) -> bool:
        return all(split_mentioned(other) or _only_holds(other) for other in self._children[parent] - {name})

    def _repeats_classes(self, parent: Folder, name: str) -> bool:
        """Whether a folder holds folders of the same names as those beside it, or as one of those does."""
        inside, beside = self._children[(*parent, name)], self._children[parent] - {name}
        twins = (self._children[(*parent, other)] for other in beside if split_mentioned(other))
        return bool(inside & beside) or any(inside & twin for twin in twins)

    def _below_split(self, folder: Folder) -> Folder:
        return self._parted(folder)[1]

    def _part(self, folder: Folder) -> tuple[str, Folder]:
        """A folder's split, and the names that are left to give its class."""
        top = len(self._top)
        if folder[top:] and folder[top] in self._splits:
            return self._splits[folder[top]], folder[top + 1 :]
        # Each of several sources may have its own train/ and val/, and so may each class.
        for depth in range(top + 1, len(folder)):
            splits = self._splits_in(folder[:depth])
            if folder[depth] in splits and "train" in splits.values():
                return splits[folder[depth]], folder[:depth] + folder[depth + 1 :]
        return "train", folder

    def _first_class(self, folder: Folder, classes: Collection[str]) -> str | None:
        for name in map(tidy, self._below_split(folder)) if self.split(folder) != "unlabeled" else ():
            if name in classes:
                return name
            if _is_pool(name):
                break
        return None


def folder_of(name: str) -> Folder:
    return tuple(name.split("/")[:-1])


def _only_holds(name: str) -> bool:
    return plain(name) in CONTAINERS or bool(PART.fullmatch(name))


def _is_pool(name: str) -> bool:
    return split_mentioned(name) == "unlabeled"
