"""`predict`."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from fastssl.errors import UserError
from fastssl.pipelines.engines import EngineName
from fastssl.pipelines.images import BadImage, Stored, from_memory, read_file, standardise
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.renderer import scoring_batch_size
from fastssl.pipelines.sources.folders import place_images
from fastssl.pipelines.sources.labels import Labeling, tidy
from fastssl.pipelines.sources.listing import images_among, list_files
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.sources.tables import FORMULA_STARTS
from fastssl.pipelines.store.shards import PackedData, is_packed
from fastssl.runtime.console import Progress, say
from fastssl.runtime.files import PathLike, write_atomic
from fastssl.runtime.hardware import DeviceName, host_threads
from fastssl.runtime.urls import is_url, shown
from fastssl.tools.api.load import Model, as_model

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


def predict(
    run: PathLike | Model,
    inputs: Input | Iterable[Input],
    out: PathLike | None = None,
    *,
    top_k: int = 1,
    label_next: int | None = None,
    suspect: int | None = None,
    overwrite: bool = False,
    engine: EngineName | None = None,
    device: DeviceName | None = None,
) -> list[Row]:
    """A row for each image in the files, folders or packed data, also written to `out` as CSV or JSON Lines.

    An input may also be a PIL image, an array or a tensor; its `path` is then its place in `inputs`, as text.
    `label_next` keeps only the unlabeled images most worth labeling, and `suspect` only the labels that look wrong.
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

    model = as_model(run, engine=engine, device=device)
    batches = _score(model, given, wants_labels=bool(label_next or suspect))
    if label_next:
        rows = _worth_labeling(batches, model.classes, top_k)[:label_next]
    elif suspect:
        rows = _suspects(batches, model.classes, top_k)[:suspect]
    else:
        rows = [row for batch in batches for row in _rows(batch, model.classes, top_k)]
    if target:
        as_lines = target.suffix.lower() == ".jsonl"
        write_atomic(target, "".join(json.dumps(row) + "\n" for row in rows) if as_lines else _as_csv(rows))
    return rows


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
    def read(group: list[Loose]) -> list[tuple[Loose, Stored]]:
        usable = []
        for one in group:
            try:
                data = read_file(one.path) if one.image is None else from_memory(one.image)
                usable.append((one, standardise(data, model.conversion)))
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
                paths = [one.path for one, _ in usable]
                probs = model.output_for([stored for _, stored in usable], paths).logits.softmax(dim=1).cpu()
                yield Scored(paths, [one.label for one, _ in usable], probs)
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
        yield Scored(paths, given, output.logits.softmax(dim=1).cpu())


def _rows(batch: Scored, classes: list[str], top_k: int) -> list[Row]:
    best = batch.probs.topk(min(top_k, len(classes)))
    rows = []
    for path, labels, confidences in zip(batch.paths, best.indices.tolist(), best.values.tolist()):
        row: Row = {"path": path}
        for place, (label, confidence) in enumerate(zip(labels, confidences), 1):
            suffix = f"_{place}" if place > 1 else ""
            row |= {f"label{suffix}": classes[label], f"confidence{suffix}": round(confidence, 6)}
        rows.append(row)
    return rows


def _worth_labeling(batches: Iterator[Scored], classes: list[str], top_k: int) -> list[Row]:
    """The smallest margins between the two likeliest classes, with the predicted classes taking turns."""
    by_class: dict[str, list[Row]] = {}
    for batch in batches:
        first, second = batch.probs.topk(2).values.T
        for row, given, margin in zip(_rows(batch, classes, top_k), batch.given, (first - second).tolist()):
            if given < 0:
                by_class.setdefault(row["label"], []).append(row | {"margin": round(margin, 6)})
    if not by_class:
        raise UserError("Every image in the input has a label already. Give unlabeled ones with --label-next.")
    ranked = [turn for rows in by_class.values() for turn in enumerate(sorted(rows, key=lambda row: row["margin"]))]
    return [row for _, row in sorted(ranked, key=lambda turn: (turn[0], turn[1]["margin"]))]


def _suspects(batches: Iterator[Scored], classes: list[str], top_k: int) -> list[Row]:
    """Images whose given label the model disagrees with, the least likely label first."""
    rows, any_label = [], False
    for batch in batches:
        for row, given, probs in zip(_rows(batch, classes, top_k), batch.given, batch.probs):
            any_label |= given >= 0
            if given >= 0 and classes[given] != row["label"]:
                rows.append(row | {"given_label": classes[given], "given_confidence": round(probs[given].item(), 6)})
    if not any_label:
        raise UserError("No image in the input has a label. Give class folders or packed data with --suspect.")
    return sorted(rows, key=lambda row: row["given_confidence"])


def _as_csv(rows: list[Row]) -> bytes:
    def as_text(cell: Any) -> Any:
        # The apostrophe stops a spreadsheet from running the cell as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell

    writer = csv.writer(text := io.StringIO())
    writer.writerow(rows[0] if rows else ["path", "label", "confidence"])
    writer.writerows(map(as_text, row.values()) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
