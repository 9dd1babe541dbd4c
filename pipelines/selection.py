"""Which images a run learns from, which labels it may see, and what it is scored on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from fastssl.errors import UserError, first_few, unknown
from fastssl.pipelines.sources.finder import Finder
from fastssl.pipelines.store.format import EVALUATION_SPLITS, NO_LABEL
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.files import read_text
from fastssl.settings import Settings

MIN_TO_HOLD_OUT, FEWEST_HELD_OUT = 10, 2  # different pictures in a class
Several = Annotated[int, Field(ge=2)]


class SelectionConfig(Settings):
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    labels_per_class: PositiveInt | None = None
    labeled_list: str | None = None
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0
    keep_duplicates: bool = False
    imbalance: PositiveFloat | None = None  # the first class's unlabeled images over the last's
    labeled_imbalance: PositiveFloat = 1  # and its labels over the last's
    known_classes: Several | tuple[str, ...] | None = None  # their number or names; the others become outliers
    clusters: Annotated[Several, Field(le=10_000)] | None = None  # numbered classes, in place of the data's

    @field_validator("known_classes", mode="before")
    @classmethod
    def _names_are_text(cls, given: Any) -> Any:
        return [str(name) for name in given] if isinstance(given, list | tuple) else given


@dataclass(frozen=True)
class Selection:
    pool: np.ndarray  # sample ids, labeled ones included; methods know an image by its place here
    labeled: np.ndarray  # places in the pool
    labels: np.ndarray
    hidden: np.ndarray  # for each place, a label that the run is not given, or -1. All outliers share one more class.
    evaluation: np.ndarray  # sample ids
    split: str | None  # where those come from
    outliers: np.ndarray  # sample ids of that split whose class the run does not know

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pool[self.labeled].tobytes() + self.evaluation.tobytes()).hexdigest()


def select(
    data: PackedData, config: SelectionConfig, as_version_1: bool = False, taught: list[str] | None = None
) -> Selection:
    """`data` is left with the run's classes: the known ones, numbered clusters, or those that it is `taught`.

    A run that is taught is given no label, and the data's only score it. One that began on data of version 1 keeps
    the holdout that its seed drew.
    """
    pool = data.pool
    if taught is not None:
        places = {name: place for place, name in enumerate(taught)}
        return _without_labels(data, taught, [places.get(name, NO_LABEL) for name in data.classes])
    if config.clusters:
        if len(pool) < config.clusters:
            raise UserError(f"{data.manifest['source']} has {len(pool)} images to train on. Set fewer clusters.")
        return _without_labels(data, list(map(str, range(config.clusters))), [NO_LABEL] * len(data.classes))
    known = pool[data.labels[pool] != NO_LABEL]
    if len(data.classes) < 2 or not len(known):
        raise UserError(
            f"{data.manifest['source']} needs labeled training images, and two classes or more. "
            "Put them in a folder a class, or pack with --labels FILE."
        )
    split = next((split for split in EVALUATION_SPLITS if len(data.ids(split))), None)
    evaluation = data.ids(split) if split else pool[:0]
    holds_out = bool(config.holdout) and not split
    spare = _spare_by_content(data, known, config.holdout) if holds_out and not as_version_1 else pool[:0]

    # Each image's turn within its class, in a seeded order, so that a smaller subset lies within a larger one.
    known = np.random.default_rng(config.seed).permutation(known)
    groups = data.groups if holds_out else None
    is_spare = np.zeros(len(known), bool) if groups is None else np.isin(groups[known], groups[spare])
    known = known[np.lexsort((is_spare, data.labels[known]))]
    labels = data.labels[known]
    counts = np.bincount(labels, minlength=len(data.classes))
    turn, classes = _turns(labels), _known_classes(data.classes, config.known_classes)
    given = _given(data, config, known, turn, counts, classes)

    if groups is not None:
        is_subset = bool(config.labels_per_class or config.labeled_list)
        if as_version_1:
            kept = counts - np.where(counts >= MIN_TO_HOLD_OUT, (counts * config.holdout).astype(int), 0)
            evaluation = np.sort(known[(turn >= kept[labels]) & ~(given & is_subset)])
        else:
            spare = spare[~np.isin(groups[spare], groups[known[given & is_subset]])]
            held = np.bincount(data.labels[spare], minlength=len(counts))
            evaluation = spare if held[counts > 0].min() >= FEWEST_HELD_OUT else evaluation
        if len(evaluation):
            split, pool = "holdout", pool[~np.isin(groups[pool], groups[evaluation])]  # a copy would leak it
            given &= np.isin(known, pool)

    if config.imbalance:
        hidden = known[~given & np.isin(known, pool)]
        pool = np.setdiff1d(pool, hidden[~_in_long_tail(data.labels[hidden], len(counts), config.imbalance)])

    # The known classes are numbered in turn, and all others get the next number.
    numbers = np.append(np.full(len(counts), len(classes)), NO_LABEL).astype(data.labels.dtype)
    numbers[classes] = range(len(classes))
    truth = numbers[data.labels]
    is_outlier = truth == len(classes)
    if config.known_classes:
        _relabel(data, [data.classes[k] for k in classes], np.where(is_outlier, NO_LABEL, truth))
    evaluation, outliers = evaluation[~is_outlier[evaluation]], evaluation[is_outlier[evaluation]]

    labeled = np.searchsorted(pool, np.sort(known[given]))
    hidden = truth[pool]
    labels = hidden[labeled].astype(np.int64)
    hidden[labeled] = NO_LABEL
    return Selection(pool, labeled, labels, hidden, evaluation, split if len(evaluation) else None, outliers)


def _without_labels(data: PackedData, classes: list[str], numbers: list[int]) -> Selection:
    """`numbers` holds the place of each of the data's classes among these, or none."""
    _relabel(data, classes, np.array([*numbers, NO_LABEL])[data.labels])
    pool, nothing = data.pool, data.pool[:0]
    scored = {split: data.ids(split)[data.labels[data.ids(split)] != NO_LABEL] for split in EVALUATION_SPLITS}
    split = next((split for split, ids in scored.items() if len(ids)), None)
    return Selection(pool, nothing, nothing, data.labels[pool], scored[split] if split else nothing, split, nothing)


def _relabel(data: PackedData, classes: list[str], labels: np.ndarray) -> None:
    data.classes, data.index = classes, data.index.copy()
    data.index["label"] = labels


def _turns(labels: np.ndarray) -> np.ndarray:
    """Each one's place within its class. The labels are sorted."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)


def _known_classes(names: list[str], chosen: int | tuple[str, ...] | None) -> np.ndarray:
    if not isinstance(chosen, tuple):
        if chosen and chosen > len(names):
            raise UserError(f"known_classes={chosen}, but the data has only {len(names)} classes.")
        return np.arange(chosen or len(names))
    if missing := [name for name in chosen if name not in names]:
        raise unknown("class", missing[0], names)
    if len(set(chosen)) < 2:
        raise UserError("known_classes must name two classes or more.")
    return np.flatnonzero(np.isin(names, chosen))


def _long_tail(largest: int, classes: int, imbalance: float) -> np.ndarray:
    """Counts that fall by one factor from each class to the next. With an imbalance under 1, they rise."""
    shares = imbalance ** -np.linspace(0, 1, classes)
    return np.rint(largest * shares / shares.max()).astype(np.int64).clip(min=1)


def _in_long_tail(labels: np.ndarray, classes: int, imbalance: float) -> np.ndarray:
    """Which of these sorted, hidden labels stay. The largest class keeps as many as any class could."""
    if not (largest := np.bincount(labels, minlength=classes).min()):
        raise UserError("imbalance needs images of every class whose labels are hidden. Set labels_per_class lower.")
    return _turns(labels) < _long_tail(int(largest), classes, imbalance)[labels]


def _given(
    data: PackedData,
    config: SelectionConfig,
    known: np.ndarray,
    turn: np.ndarray,
    counts: np.ndarray,
    classes: np.ndarray,
) -> np.ndarray:
    """Which of the `known` labels, of these classes, the settings let the run see."""
    labels = data.labels[known]
    if config.labeled_imbalance != 1 and (config.labeled_list or not config.labels_per_class):
        raise UserError("labeled_imbalance needs labels_per_class, for the largest class, and no labeled_list.")
    if config.labeled_list:
        return np.isin(known, _listed(data, Path(config.labeled_list), known[np.isin(labels, classes)]))
    if not config.labels_per_class:
        return np.isin(labels, classes)
    wanted = np.zeros_like(counts)
    wanted[classes] = _long_tail(config.labels_per_class, len(classes), config.labeled_imbalance)
    if short := [f"'{data.classes[c]}' has {counts[c]}" for c in np.flatnonzero(counts < wanted)]:
        raise UserError(
            f"Too few labeled images for labels_per_class={config.labels_per_class}: {first_few(short)}. "
            "Lower it, or set labels_per_class=null to use every label."
        )
    return turn < wanted[labels]


def _spare_by_content(data: PackedData, known: np.ndarray, share: float) -> np.ndarray:
    """One image of each group of copies whose hash is low, so that later labels change no earlier choice."""
    by_digest = known[np.argsort(data.digests[known], kind="stable")]
    groups, first = np.unique(data.groups[by_digest], return_index=True)
    # A group's number is its smallest digest, which would favour large groups without mixing.
    hashes = groups * np.uint64(0x9E3779B97F4A7C15) / 2.0**64
    ids, hashes = by_digest[first][np.argsort(hashes)], np.sort(hashes)
    labels, chosen = data.labels[ids], []
    for label in np.unique(data.labels[known]):
        rows = np.flatnonzero(labels == label)
        if len(rows) < MIN_TO_HOLD_OUT:
            return known[:0]
        chosen.append(ids[rows[: np.clip((hashes[rows] < share).sum(), FEWEST_HELD_OUT, len(rows) // 2)]])
    return np.sort(np.concatenate(chosen))


def _listed(data: PackedData, path: Path, known: np.ndarray) -> list[int]:
    """The ids of the images that a file lists, one a line, by any ending of their path, whatever its suffix."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    is_known = np.isin(np.arange(len(data.index)), known)
    keys = set(map(_first_word, lines))  # so that a million names need not all be held
    ids = {name: i for i, name in enumerate(data.paths()) if _first_word(name) in keys and is_known[i]}
    finder = Finder(ids)
    found = {line: finder.find(line) for line in lines}
    if missing := [line for line, names in found.items() if not names] or ([] if found else ["nothing"]):
        raise UserError(f"{path} lists {first_few(missing)}, not among the labeled training images.")
    if unclear := [line for line, names in found.items() if len(names) > 1]:
        raise UserError(f"{path}: several images are called {first_few(unclear)}. Add their folders.")
    return [ids[name] for (name,) in found.values()]


def _first_word(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2].partition(".")[0].casefold()
