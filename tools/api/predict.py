"""`predict`."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastssl.batch import Output
from fastssl.errors import UserError
from fastssl.features.coverage import herd, margins
from fastssl.pipelines.engines import EngineName
from fastssl.pipelines.images import BadImage, Stored, from_memory, read_file, standardise
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.renderer import scoring_batch_size
from fastssl.pipelines.sources.folders import place_images
from fastssl.pipelines.sources.labels import Labeling, tidy
from fastssl.pipelines.sources.listing import images_among, list_files
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.store.format import file_digest, is_packed
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.console import Progress, say
from fastssl.runtime.files import PathLike, write_atomic
from fastssl.runtime.hardware import DeviceName, host_threads
from fastssl.runtime.urls import is_url, shown
from fastssl.tools.api.load import as_model
from fastssl.tools.api.sorting import check_sortable, sort_files
from fastssl.tools.assembly.model import Model
from fastssl.tools.spreadsheets import as_csv

Input = PathLike | Image.Image | np.ndarray | Tensor
Row = dict[str, Any]
GROUP_BYTES = 2**23  # of files that one thread holds


class Loose(NamedTuple):
    """An image that is not packed."""

    path: str
    label: int
    image: Any = None  # None for a file


class Scored(NamedTuple):
    paths: list[str]
    given: list[int]  # the label that the input gives each image, or -1
    probs: Tensor
    features: Tensor
    statuses: list[str]


def predict(
    run: PathLike | Model,
    inputs: Input | Iterable[Input],
    out: PathLike | None = None,
    *,
    top_k: int = 1,
    label_next: int | None = None,
    suspect: int | None = None,
    sort_into: PathLike | None = None,
    copy: bool = False,
    overwrite: bool = False,
    engine: EngineName | None = None,
    device: DeviceName | None = None,
) -> list[Row]:
    """A row for each image in the files, folders or packed data, also written to `out` as CSV or JSON Lines.

    An input may also be a PIL image, an array or a tensor; its `path` is then its place in `inputs`, as text.
    `label_next` keeps only the unlabeled images most worth labeling, and `suspect` only the labels that look wrong.
    `sort_into` is a folder that gets a link to each file, or with `copy` a copy, under its class.
    """
    given = [Path(one).expanduser() if _is_path(one) else one for one in _as_list(inputs)]
    target = Path(out).expanduser() if out else None
    if missing := [one for one in given if isinstance(one, Path) and not one.exists()]:
        raise UserError(f"No file or folder at {missing[0]}.")
    if target and target.suffix.lower() not in (".csv", ".jsonl"):
        raise UserError(f"{target} must end in .csv or .jsonl.")
    if target and target.exists() and not overwrite:  # it may hold labels that someone has corrected
        raise UserError(f"{target} already exists. Choose another name, or add --overwrite.")
    if label_next and suspect:
        raise UserError("Ask for --label-next or --suspect, one at a time.")
    if any(count is not None and count < 1 for count in (top_k, label_next, suspect)):
        raise UserError("--top-k, --label-next and --suspect must be 1 or more.")
    if sort_into:
        check_sortable(given, Path(sort_into).expanduser())

    model = as_model(run, engine=engine, device=device)
    batches = _score(model, given, wants_labels=bool(label_next or suspect))
    if label_next:
        rows = _worth_labeling(batches, model.classes, top_k, label_next)
    elif suspect:
        rows = _suspects(batches, model.classes, top_k)[:suspect]
    else:
        rows = [row for batch in batches for row in _rows(batch, model.classes, top_k)]
    if target:
        _write(rows, target)
    if sort_into:
        sort_files(rows, Path(sort_into).expanduser(), copy)
    return rows


def _write(rows: list[Row], target: Path) -> None:
    if target.suffix.lower() == ".jsonl":
        text = "".join(json.dumps(row) + "\n" for row in rows)
    else:
        text = as_csv([rows[0] if rows else ["path", "label", "confidence", "status"], *map(dict.values, rows)])
    write_atomic(target, text.encode(errors="backslashreplace"))


def _is_path(one: Any) -> bool:
    return isinstance(one, str | os.PathLike) and not is_url(one)


def _as_list(inputs: Any) -> list[Any]:
    """An array with four axes is a batch."""
    is_one = isinstance(inputs, str | os.PathLike | Image.Image) or getattr(inputs, "ndim", 0) in (2, 3)
    return [inputs] if is_one else list(inputs)


def _score(model: Model, inputs: list[Any], wants_labels: bool) -> Iterator[Scored]:
    packed, loose = [], []
    for number, one in enumerate(inputs):
        if is_url(one) or (isinstance(one, Path) and is_packed(one)):
            packed.append(model.open(one))
        elif not isinstance(one, Path):
            loose.append(Loose(str(number), -1, one))
        else:
            loose += [Loose(path, label) for path, label in _files(one, model, wants_labels)]
    scored = 0
    for batch in itertools.chain(_score_loose(model, loose), *(_score_packed(model, data) for data in packed)):
        scored += len(batch.paths)
        yield batch
    if not scored:
        raise UserError(f"No usable image in {', '.join(map(shown, inputs)) or 'the input'}.")


def _files(place: Path, model: Model, wants_labels: bool) -> list[tuple[str, int]]:
    """Each image with its label, by the rules that training reads labels with."""
    numbers = {name: number for number, name in enumerate(model.classes)}
    if not place.is_dir():
        return [(str(place), numbers.get(tidy(place.absolute().parent.name), -1))]
    source = Source(str(place), root=str(place.resolve()))
    files = list_files(place, source.rejects)
    for reject in source.rejects:
        say(f"Skipped {place / reject.path}: {reject.reason}")
    if not wants_labels:
        return [(os.path.join(place, name), -1) for name in images_among(files)]
    labeling = model.settings.labeling()
    if source.root != model.settings.data:
        labeling = Labeling(classes=labeling.classes)
    labels = {name: entry.label for name, entry in place_images(source, files, labeling, model.classes).items()}
    # A class's own folder may be the input.
    otherwise = None if any(labels.values()) else tidy(place.resolve().name)
    return [(os.path.join(place, name), numbers.get(label or otherwise or "", -1)) for name, label in labels.items()]


def _score_loose(model: Model, images: list[Loose]) -> Iterator[Scored]:
    def read(group: list[Loose]) -> list[tuple[Loose, Stored, int]]:
        usable = []
        for one in group:
            try:
                data = read_file(one.path) if one.image is None else from_memory(one.image)
                usable.append((one, standardise(data, model.conversion), file_digest(data)))
            except BadImage as error:
                if one.image is not None:  # the caller counts on a row for each
                    raise UserError(f"Input {one.path}: {error}.") from error
                say(f"Skipped {one.path}: {error}")
        return usable

    size, threads = scoring_batch_size(model.settings.image_size, model.device), min(8, host_threads(model.device))
    groups = list(_groups(images, size))
    with Progress("Predicting", len(images)) as progress:
        for group, usable in zip(groups, prefetched(read, groups, threads, threads)):
            if usable:
                loose, stored, digests = zip(*usable)
                paths, are_files = [one.path for one in loose], all(one.image is None for one in loose)
                output = model.output_for(stored, paths, np.array(digests, np.uint64) if are_files else None)
                yield _scored(model, paths, [one.label for one in loose], output)
            progress.advance(len(group))


def _groups(images: list[Loose], size: int) -> Iterator[list[Loose]]:
    """Batches, which are cut short where the files are large."""
    group: list[Loose] = []
    held = 0
    for one in images:
        group.append(one)
        held += os.path.getsize(one.path) if one.image is None and os.path.isfile(one.path) else 0
        if len(group) == size or held >= GROUP_BYTES:
            yield group
            group, held = [], 0
    if group:
        yield group


def _score_packed(model: Model, data: PackedData) -> Iterator[Scored]:
    named = zip(data.paths(), model.labels_in(data).tolist())
    for output in model.outputs(data, np.arange(len(data.index)), "Predicting"):
        paths, given = map(list, zip(*itertools.islice(named, len(output.logits))))
        yield _scored(model, paths, given, output)


def _scored(model: Model, paths: list[str], given: list[int], output: Output) -> Scored:
    probs = output.logits.softmax(dim=1).cpu()
    return Scored(paths, given, probs, output.features.cpu(), model.triage.statuses(probs.amax(dim=1), output.features))


def _rows(batch: Scored, classes: list[str], top_k: int, **more: list[Any]) -> list[Row]:
    """`more` are further columns, which come before the status."""
    best = batch.probs.topk(min(top_k, len(classes)))
    rows = []
    for path, labels, confidences in zip(batch.paths, best.indices.tolist(), best.values.tolist()):
        row: Row = {"path": path}
        for place, (label, confidence) in enumerate(zip(labels, confidences), 1):
            suffix = f"_{place}" if place > 1 else ""
            row |= {f"label{suffix}": classes[label], f"confidence{suffix}": round(confidence, 6)}
        rows.append(row)
    more["status"] = batch.statuses
    return [row | dict(zip(more, values)) for row, values in zip(rows, zip(*more.values()))]


def _worth_labeling(batches: Iterator[Scored], classes: list[str], top_k: int, count: int) -> list[Row]:
    """Those that best cover the images which the model is unsure of."""
    rows, parts = [], []
    for batch in batches:
        margin = margins(batch.probs)
        rows += _rows(batch, classes, top_k, margin=[round(value, 6) for value in margin.tolist()])
        parts.append((batch.features, torch.tensor(batch.given) >= 0, 1 - margin))
    features, is_labeled, doubts = (torch.cat(part) for part in zip(*parts))
    if is_labeled.all():
        raise UserError("Every image in the input has a label already. Give unlabeled ones with --label-next.")
    return [rows[place] for place in herd(features, count, is_labeled, ~is_labeled, doubts)]


def _suspects(batches: Iterator[Scored], classes: list[str], top_k: int) -> list[Row]:
    """Images whose given label the model disagrees with, the least likely label first."""
    rows, any_label = [], False
    for batch in batches:
        any_label |= max(batch.given) >= 0
        given = {
            "given_label": [classes[label] if label >= 0 else None for label in batch.given],
            "given_confidence": [round(probs[label].item(), 6) for probs, label in zip(batch.probs, batch.given)],
        }
        rows += [row for row in _rows(batch, classes, top_k, **given) if row["given_label"] not in (None, row["label"])]
    if not any_label:
        raise UserError("No image in the input has a label. Give class folders or packed data with --suspect.")
    return sorted(rows, key=lambda row: row["given_confidence"])
