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

MIN_TO_HOLD_OUT = 10  # labels in a class


class SelectionConfig(Settings):
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    labels_per_class: PositiveInt | None = None
    labeled_list: str | None = None
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0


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


def select(data: PackedData, config: SelectionConfig) -> Selection:
    pool = data.ids("train", "unlabeled")
    known = pool[data.labels[pool] != NO_LABEL]
    if len(data.classes) < 2 or not len(known):
        raise UserError(
            f"{data.manifest['source']} needs labeled training images, and two classes or more. "
            "Put them in a folder a class, or pack with --labels FILE."
        )
    # Each image's turn within its class, in a seeded order, so that a smaller subset lies within a larger one.
    known = np.random.default_rng(config.seed).permutation(known)
    known = known[np.argsort(data.labels[known], kind="stable")]
    labels = data.labels[known]
    counts = np.bincount(labels, minlength=len(data.classes))
    turn = np.arange(len(known)) - (np.cumsum(counts) - counts)[labels]

    if config.labeled_list:
        given = np.isin(known, _listed(data, Path(config.labeled_list), known))
    elif config.labels_per_class:
        given = turn < config.labels_per_class
        if short := [f"'{data.classes[c]}' has {counts[c]}" for c in np.flatnonzero(counts < config.labels_per_class)]:
            raise UserError(
                f"Too few labeled images for labels_per_class={config.labels_per_class}: {first_few(short)}. "
                "Lower it, or set labels_per_class=null to use every label."
            )
    else:
        given = np.ones(len(known), bool)

    split = next((split for split in EVALUATION_SPLITS if len(data.ids(split))), None)
    evaluation = data.ids(split) if split else pool[:0]
    if not split and config.holdout:
        spare = np.where(counts >= MIN_TO_HOLD_OUT, (counts * config.holdout).astype(int), 0)
        held = turn >= (counts - spare)[labels]
        if config.labels_per_class or config.labeled_list:
            held &= ~given
        if held.any():
            split, evaluation, given = "holdout", np.sort(known[held]), given & ~held
            # A copy of a held-out file would leak it into training.
            content = data.index["crc32"].astype(np.int64) << 31 | data.index["size"]
            pool = pool[~np.isin(content[pool], content[evaluation])]
            given &= np.isin(known, pool)

    labeled = np.searchsorted(pool, np.sort(known[given]))
    hidden = data.labels[pool]
    labels = hidden[labeled].astype(np.int64)
    hidden[labeled] = NO_LABEL
    return Selection(pool, labeled, labels, hidden, evaluation, split)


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
