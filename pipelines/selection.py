"""Which images a run learns from, which labels it may see, and what it is scored on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fastssl.errors import UserError, first_few
from fastssl.pipelines.sources.finder import Finder
from fastssl.pipelines.store.shards import EVALUATION_SPLITS, NO_LABEL, PackedData
from fastssl.runtime.files import read_text
from fastssl.settings import Settings

MIN_TO_HOLD_OUT, FEWEST_HELD_OUT = 10, 2  # different pictures in a class


class SelectionConfig(Settings):
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    labels_per_class: PositiveInt | None = None
    labeled_list: str | None = None
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0
    keep_duplicates: bool = False


@dataclass(frozen=True)
class Selection:
    pool: np.ndarray  # sample ids, labeled ones included; methods know an image by its place here
    labeled: np.ndarray  # places in the pool
    labels: np.ndarray
    hidden: np.ndarray  # for each place, a label that the run is not given, or -1
    evaluation: np.ndarray  # sample ids
    split: str | None  # where those come from

    def fingerprint(self) -> str:
        return hashlib.sha256(self.pool[self.labeled].tobytes() + self.evaluation.tobytes()).hexdigest()


def select(data: PackedData, config: SelectionConfig, as_version_1: bool = False) -> Selection:
    """A run that began on data of version 1 keeps the holdout that its seed drew."""
    pool = data.pool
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
    turn = np.arange(len(known)) - (np.cumsum(counts) - counts)[labels]
    given = _given(data, config, known, turn, counts)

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

    labeled = np.searchsorted(pool, np.sort(known[given]))
    hidden = data.labels[pool]
    labels = hidden[labeled].astype(np.int64)
    hidden[labeled] = NO_LABEL
    return Selection(pool, labeled, labels, hidden, evaluation, split)


def _given(
    data: PackedData, config: SelectionConfig, known: np.ndarray, turn: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Which of the `known` labels the settings let the run see."""
    if config.labeled_list:
        return np.isin(known, _listed(data, Path(config.labeled_list), known))
    if not config.labels_per_class:
        return np.ones(len(known), bool)
    if short := [f"'{data.classes[c]}' has {counts[c]}" for c in np.flatnonzero(counts < config.labels_per_class)]:
        raise UserError(
            f"Too few labeled images for labels_per_class={config.labels_per_class}: {first_few(short)}. "
            "Lower it, or set labels_per_class=null to use every label."
        )
    return turn < config.labels_per_class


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
