"""`eval`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from fastssl.distributed import my_share, on_main
from fastssl.errors import UserError, first_few
from fastssl.features.embedding import joined
from fastssl.pipelines.engines import EngineName
from fastssl.pipelines.renderer import Renderer
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.pipelines.sources.labels import NO_LABELING, Labeling
from fastssl.pipelines.store.format import EVALUATION_SPLITS, is_packed
from fastssl.pipelines.store.groups import copies_between
from fastssl.pipelines.store.shards import PackedData
from fastssl.runs.folder import Images
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import DeviceName, Machine
from fastssl.runtime.urls import is_url, lasting_name, shown
from fastssl.tools.api.load import as_model
from fastssl.tools.assembly.caller import machine_settings
from fastssl.tools.assembly.model import Model
from fastssl.training.accelerator import own_accelerator
from fastssl.training.scoring import score, score_logits


def evaluate(
    run: PathLike | Model,
    data: PathLike | Datasets | None = None,
    *,
    labels: PathLike | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    classes: PathLike | None = None,
    split: str | None = None,
    engine: EngineName | None = None,
    device: DeviceName | None = None,
    accelerator: Accelerator | None = None,
) -> dict[str, Any]:
    """Top-1, top-5, balanced and per-class accuracy in percent. Classes are matched by name.

    Images that the run learned from are left out, unless `split` is "train", or a new file of `labels` is an audit:
    it names images that were in the pool without a label.
    """
    if not isinstance(run, Model):
        device = device or machine_settings(accelerator).get("device")
    model = as_model(run, engine=engine, device=device)
    with own_accelerator(Machine(model.device, "fp32", compile=False, cuda_graph=False)):
        return _evaluate(model, data, Labeling(labels, path_column, label_column, classes), split)


def _evaluate(model: Model, data: PathLike | Datasets | None, labeling: Labeling, split: str | None) -> dict[str, Any]:
    if model.settings.clusters:
        raise UserError(
            f"The clusters of {model.run.folder} are numbered, so there are no classes to score. Use predict."
        )
    place = model.settings.data or "" if data is None else data
    if data is None and not is_url(place) and not os.path.exists(model.settings.data or ""):
        raise UserError(f"The run's data is no longer at {place}. Give its new place with --data.")
    name = shown(place) if isinstance(place, str | os.PathLike) else "The Dataset"
    packed = model.open(place, _own_labeling(model, place) if labeling == NO_LABELING else labeling)
    if model.settings.keep_duplicates:
        packed.restore_copies()
    images = model.run.images() or _images_of_an_older_run(model, packed)
    is_evaluation = packed.known_by(images.evaluation)

    if not split and len(audited := _audited(model, images, packed, labeling, is_evaluation)):
        return _scored(model, packed, audited, name, "audit")
    split = split or next((name for name in EVALUATION_SPLITS if len(packed.ids(name))), None)
    ids = packed.ids(split or "train")
    ids = ids[(model.labels_in(packed) if model.settings.known_classes else packed.labels)[ids] >= 0]
    if not len(ids):
        raise UserError(f"{name} has no labeled images to score in '{split or 'train'}'. Add --labels FILE.")
    is_learned = _learned(model, images, packed, ids) & ~is_evaluation[ids]
    if split != "train":
        ids = ids[~is_learned]
    if not split:  # plain class folders, of new images or of the run's own
        held = ids[is_evaluation[ids]]
        held = held[np.unique(packed.groups[held], return_index=True)[1]]
        is_unchanged = data is None and labeling == NO_LABELING
        others = ids[:0] if is_unchanged else ids[~np.isin(packed.groups[ids], packed.groups[held])]
        split, ids = "all" if len(others) else "holdout", np.union1d(held, others)
    if not len(ids):
        cause = "has no evaluation split" if data is None else "holds only images that the run learned from"
        raise UserError(f"{name} {cause}. Give --data a folder of other labeled images.")

    learned = {"learned_from" if split == "train" else "left_out": int(is_learned.sum())} if is_learned.any() else {}
    return _scored(model, packed, ids, name, split) | learned


def _scored(model: Model, packed: PackedData, ids: np.ndarray, name: str, split: str) -> dict[str, Any]:
    labels = model.labels_in(packed)[ids]
    if strange := [f"'{packed.classes[label]}'" for label in np.unique(packed.labels[ids[labels < 0]])]:
        raise UserError(f"{name} has classes that the run does not know: {first_few(strange)}.")
    if model.settings.frozen:
        model.backbone.share_out(packed, ids)
        outputs = model.outputs(packed, ids, "Scoring")
        scores = on_main(lambda: score_logits(joined(outputs).logits, torch.from_numpy(labels), model.classes))
    else:
        views = Renderer(packed, model.engine, model.device).plain_views(my_share(ids), "Scoring")
        scores = score(model.network, views, torch.from_numpy(my_share(labels)), model.classes)
    return {"step": model.step, "split": split} | scores


def _audited(
    model: Model, images: Images, packed: PackedData, labeling: Labeling, is_evaluation: np.ndarray
) -> np.ndarray:
    """The pool's images whose labels are new to the run, if a new file names such images and no new split."""
    ids = packed.ids("train")
    is_new = labeling.labels and lasting_name(labeling.labels) != model.settings.labels
    if not is_new or not is_evaluation[packed.ids(*EVALUATION_SPLITS)].all():
        return ids[:0]
    ids = ids[(packed.labels[ids] >= 0) & ~np.isin(packed.groups[ids], packed.groups[packed.known_by(images.labeled)])]
    return ids if packed.known_by(images.learned)[ids].any() else ids[:0]


def _own_labeling(model: Model, place: PathLike | Datasets) -> Labeling:
    """The run's own files of labels hold for its own folder, and move with it if they lie inside."""
    own, home = model.settings.labeling(), Path(model.settings.data or "")
    if is_url(place):
        return own if shown(place) == model.settings.data else NO_LABELING
    if not isinstance(place, str | os.PathLike) or is_packed(folder := Path(place).expanduser().resolve()):
        return NO_LABELING
    if folder == home:
        return own
    if not own.labels or not Path(own.labels).is_relative_to(home):
        return NO_LABELING

    def moved(file: PathLike) -> Path:
        return folder / Path(file).relative_to(home) if Path(file).is_relative_to(home) else Path(file)

    labeling = own._replace(labels=moved(own.labels), classes=own.classes and moved(own.classes))
    return labeling if moved(own.labels).is_file() else NO_LABELING


def _images_of_an_older_run(model: Model, packed: PackedData) -> Images:
    """It kept no record, so they are chosen again from its data."""
    try:
        data = packed if model.is_own(packed) else model.own_data()
        chosen = model.selection(data)
    except UserError as error:
        say(f"Cannot tell which images this run learned from, so none is left out. {error}")
        return Images(*np.empty((3, 0), np.uint64))
    return Images(data.keys(chosen.pool), data.keys(chosen.evaluation), data.keys(chosen.pool[chosen.labeled]))


def _learned(model: Model, images: Images, packed: PackedData, ids: np.ndarray) -> np.ndarray:
    """For each id, whether the run learned from that image, or from a copy of it."""
    is_known = packed.known_by(images.learned)
    is_learned = np.isin(packed.groups[ids], packed.groups[is_known])
    if model.is_own(packed) or 2 * is_known.sum() >= len(images.learned):  # each has two keys
        return is_learned
    try:
        own = model.own_data()
    except UserError:
        say(f"The run's data is not at {model.settings.data}, so only exact copies of its images are left out.")
        return is_learned
    return is_learned | np.isin(ids, copies_between(packed, ids, own, np.flatnonzero(own.known_by(images.learned))))
