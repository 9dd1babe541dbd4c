"""`label`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl.distributed import on_main
from fastssl.errors import UserError
from fastssl.features.coverage import herd, margins
from fastssl.features.head import ROWS
from fastssl.pipelines.selection import select
from fastssl.pipelines.sources.labels import NONE_OF_THESE, Labeling
from fastssl.pipelines.store.format import EVALUATION_SPLITS, is_packed
from fastssl.runtime.files import PathLike
from fastssl.runtime.urls import is_url, shown
from fastssl.tools.assembly.build import build_engine
from fastssl.tools.assembly.guesses import build_backbone, propagate
from fastssl.tools.assembly.setup import Setup, set_up
from fastssl.tools.labeling.page import MOST_IMAGES, Card, page_beside, write_page
from fastssl.tools.labeling.sheet import Sheet, can_be_listed, declined_in
from fastssl.training.accelerator import own_accelerator

Row = dict[str, Any]


class Chosen(NamedTuple):
    rows: list[Row]  # each image's `path`, and for a suspect its `label`, the `guess` and its `confidence`
    page: Path | None  # None where there is nothing to look at


def label(
    data: PathLike, out: PathLike, count: int = 30, *, random: bool = False, suspect: bool = False, **settings: Any
) -> Chosen:
    """Add the `count` images most worth labeling to the CSV file `out`, and write a page beside it to label them from.

    `random` draws them for an audit. `suspect` adds none, and shows the labels that look most wrong.
    The labels so far are those in `out`, or else in `labels` or the class folders. `settings` are the keys of `quick`.
    """
    target = Path(out).expanduser()
    _check(data, target, count, random and suspect)
    sheet = Sheet(target, Labeling(**{key: settings.get(key) for key in Labeling._fields}))
    if len(sheet.rows) > 1 and not random:
        if settings.get("labels") and Path(settings["labels"]).expanduser().resolve() != target.resolve():
            raise UserError(f"{target} has rows already, and those are the labels. Leave out --labels.")
        settings["labels"] = target
    setup = set_up("quick", data, settings, needs_labels=False)
    with own_accelerator(setup.machine):
        if random:
            return on_main(lambda: _list(setup, sheet, _at_random(setup, sheet, count), with_labels=False))
        if suspect and not _has_classes(setup):
            raise UserError(f"{data} has no labels of two classes to check. Label some first.")
        backbone = build_backbone(setup, build_engine(setup))
        backbone.share_out(setup.data, setup.selection.pool)

        def choose() -> Chosen:
            features = backbone.features(setup.data, setup.selection.pool)
            if suspect:
                return _list(setup, sheet, _suspects(setup, features, count), with_labels=True, checks=True)
            return _list(setup, sheet, _by_coverage(setup, sheet, features, count), bool(setup.config.labels))

        return on_main(choose)


def _check(data: PathLike, target: Path, count: int, asks_both: bool) -> None:
    if is_url(data) or not isinstance(data, str | os.PathLike) or is_packed(Path(data).expanduser()):
        raise UserError(f"{shown(data)} holds its own labels. label goes with a folder of images.")
    if target.suffix.lower() not in (".csv", ".tsv") or target.is_dir():
        raise UserError(f"{target} must be a .csv file. Give labels of another form as --labels.")
    if not 1 <= count <= MOST_IMAGES:
        raise UserError(f"--count must be from 1 to {MOST_IMAGES:,}, which is what one page holds.")
    if asks_both:
        raise UserError("Ask for --random or --suspect, one at a time.")
    page_beside(target)


def _has_classes(setup: Setup) -> bool:
    labels = setup.data.labels[setup.selection.pool]
    return len(np.unique(labels[labels >= 0])) > 1


def _with_labels(setup: Setup) -> Setup:
    return replace(setup, selection=select(setup.data, setup.settings))


def _taken_and_free(setup: Setup, sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
    """Over the pool: what is labeled or listed, and what may be chosen. A copy of a taken image may not."""
    data, pool = setup.data, setup.selection.pool
    taken = (data.labels[pool] >= 0) | np.isin(pool, [*sheet.places(data), *declined_in(setup.config.labels, data)])
    free = np.array([can_be_listed(name) for name in data.paths()])[pool] & ~np.isin(
        data.groups[pool], data.groups[pool[taken]]
    )
    if not free.any():
        raise UserError(f"Every image in {setup.config.data} is labeled or listed already.")
    return taken, free


def _at_random(setup: Setup, sheet: Sheet, count: int) -> dict[int, Row]:
    free = setup.selection.pool[_taken_and_free(setup, sheet)[1]]
    return {sample: {} for sample in np.random.default_rng(setup.settings.seed).permutation(free)[:count].tolist()}


def _by_coverage(setup: Setup, sheet: Sheet, features: Tensor, count: int) -> dict[int, Row]:
    taken, free = (torch.from_numpy(mask).to(features.device) for mask in _taken_and_free(setup, sheet))
    doubts = None
    if _has_classes(setup):
        head = propagate(_with_labels(setup), features).head
        doubts = 1 - torch.cat([margins(head(rows).softmax(dim=1)) for rows in features.split(ROWS)])
    return {sample: {} for sample in setup.selection.pool[herd(features, count, taken, free, doubts)].tolist()}


def _suspects(setup: Setup, features: Tensor, count: int) -> dict[int, Row]:
    setup = _with_labels(setup)
    quick, chosen, classes = propagate(setup, features), setup.selection, setup.data.classes
    ids = chosen.pool[chosen.labeled[quick.tested.cpu().numpy()]].tolist()
    confidences, guesses = (part.tolist() for part in quick.held_out.max(dim=1))
    return {
        ids[row]: {
            "label": classes[setup.data.labels[ids[row]]],
            "guess": classes[guesses[row]],
            "confidence": confidences[row],
        }
        for row in quick.suspects(torch.from_numpy(chosen.labels))[:count].tolist()
    }


def _list(setup: Setup, sheet: Sheet, chosen: dict[int, Row], with_labels: bool, checks: bool = False) -> Chosen:
    """`with_labels`, the sheet gets the labels that it lacks, so that it alone can serve as --labels."""
    data, names = setup.data, list(setup.data.paths())
    if checks and not chosen:
        return Chosen([], None)
    if with_labels and (checks or len(sheet.rows) == 1):
        _copy_labels(setup, sheet, names)
    for sample in () if checks else chosen:
        sheet.add(names[sample])
    places = sheet.places(data)
    if checks:
        notes = {i: f"Labeled {row['label']}, but looks like {row['guess']}." for i, row in chosen.items()}
    else:  # with those that an earlier call listed, and that still wait
        notes = {i: "" for i, row in places.items() if not sheet.rows[row][sheet.label_column].strip()}
    cards = [Card(sample, places[sample], note) for sample, note in notes.items() if sample in places]
    page = write_page(sheet, data, cards[-MOST_IMAGES:], data.classes)
    sheet.save()
    return Chosen([{"path": names[sample]} | row for sample, row in chosen.items()], page)


def _copy_labels(setup: Setup, sheet: Sheet, names: list[str]) -> None:
    data, listed = setup.data, sheet.places(setup.data)
    splits = {sample: split for split in EVALUATION_SPLITS for sample in data.ids(split).tolist()}
    labels = {sample: data.classes[data.labels[sample]] for sample in np.flatnonzero(data.labels >= 0).tolist()}
    labels |= dict.fromkeys(declined_in(setup.config.labels, data).tolist(), NONE_OF_THESE)
    for sample in sorted(labels.keys() - listed.keys(), key=names.__getitem__):
        if can_be_listed(names[sample]) and (sample not in splits or not listed):
            sheet.add(names[sample], labels[sample], splits.get(sample, ""))
