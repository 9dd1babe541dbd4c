"""What the name of a folder, a shard or a column says about its images."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import PurePath

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
    **dict.fromkeys(["unlabeled", "unlabelled", "untagged", "unannotated", "unsup", "nolabel"], "unlabeled"),
}
# These mean unlabeled images beside other splits, but could be classes anywhere else.
POOL_NAMES = {"pred", "predict", "prediction", "predictions", "inference"}


def words(name: str) -> list[str]:
    """Of `seg_train`, `TrainingSet`, `testset` or `train2017`."""
    found = (word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return [re.sub("(?<=...)(set|data|images)$", "", word) for word in found]


def plain(name: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def split_named(name: str) -> str | None:
    """The split whose name this is."""
    return SPLIT_NAMES.get(plain(name))


def split_mentioned(name: str) -> str | None:
    """The split that a name speaks of: the last, unless one is `unlabeled`."""
    mentioned = [SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES]
    if "unlabeled" in mentioned:
        return "unlabeled"
    return split_named(name) or (mentioned[-1] if mentioned else None)


def split_in_path(path: PurePath, folders_beside: Callable[[], Iterable[str]] | None = None) -> str:
    """The split that a shard's or table's name, or else its folder's, speaks of."""
    folder = path.parent.name
    if "dev" in words(folder):  # a folder such as ~/dev says nothing about the shards in it
        beside = folders_beside() if folders_beside else os.listdir(path.parent.parent)
        folder = folder if "train" in map(split_mentioned, beside) else ""
    return split_mentioned(path.name) or split_mentioned(folder) or "train"
