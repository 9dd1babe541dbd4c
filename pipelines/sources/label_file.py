"""The labels that a file gives to the images of a folder."""

import itertools
import os
from pathlib import Path
from typing import NamedTuple

from fastssl.errors import UserError, first_few
from fastssl.pipelines.images import is_image_name
from fastssl.pipelines.sources.columns import PATH_NAMES, Columns
from fastssl.pipelines.sources.finder import Finder
from fastssl.pipelines.sources.labels import LABEL_NAMES, Labeling, classes_of, label_text
from fastssl.pipelines.sources.names import plain
from fastssl.pipelines.sources.source import Reject, Source
from fastssl.pipelines.sources.tables import Row, readings

HEADER_WITHIN = 30  # rows
# A file may list images that are not there: this share of its rows, or this many if they are under half.
LOST_SHARE, LOST_ROWS = 0.02, 3


class Listed(NamedTuple):
    label: str | None
    split: str | None


def read_labels(
    path: Path, source: Source, finder: Finder, labeling: Labeling, optional: bool = False
) -> dict[str, Listed]:
    """By the image's name. Rows for images that are not there go to the source's rejects.

    An `optional` file was not asked for, and gives nothing if it holds only captions or boxes.
    """
    folder = Path(os.path.relpath(os.path.abspath(path.parent), source.root)).as_posix()
    folder = "" if folder == "." else folder
    columns = _table(path, finder, folder, source.root)
    path_column = columns.paths(labeling.path_column, finder, folder)
    splits, split_columns = columns.splits(path_column)
    cells = columns.labels(labeling.label_column, {path_column, *split_columns})
    if cells is None:
        if optional:
            return {}
        raise UserError(f"{path} has no column of labels. Add one, or pick one with --label-column.")
    labels = [_label(path, row, cell) for row, cell in zip(columns.rows, cells)]
    classes = classes_of(labels, path, labeling.class_names())

    listed: dict[str, Listed] = {}
    lines: dict[str, int] = {}
    conflicts, lost = [], []
    for row, typed, label, split in zip(columns.rows, columns.cells(path_column), labels, splits):
        names, entry = finder.find(typed, folder), Listed(classes[label], split)
        if len(names) > 1:
            raise UserError(f"{path}, line {row.line}: '{typed}' could mean {first_few(names)}. Give the exact path.")
        if not names:
            if entry.label:
                lost.append(Reject(typed, f"listed on line {row.line} of {path.name}, but there is no such image"))
            continue
        first_line = lines.setdefault(names[0], row.line)
        if listed.setdefault(names[0], entry) != entry:
            conflicts.append(f"{names[0]} (lines {first_line} and {row.line})")
    if conflicts:
        raise UserError(f"{path} gives different labels or splits for {first_few(conflicts)}. Keep one row for each.")
    if not labels:
        raise UserError(f"{path} has a header, and no row below it.")
    if not listed or len(lost) > max(LOST_SHARE * len(labels), min(LOST_ROWS, len(listed) - 1)):
        example = f", such as '{lost[0].path}'" if lost else ""
        raise UserError(
            f"{len(lost):,} of the {len(labels):,} rows of {path} name no image in {source.root}{example}. "
            "Mend or remove those rows, or pick the column with --path-column."
        )
    source.rejects += lost
    return listed


def _table(path: Path, finder: Finder, folder: str, root: str) -> Columns:
    """The first reading of the file that has a header, or else a row with an image and something beside it."""
    starts = [(list(itertools.islice(rows, HEADER_WITHIN)), rows) for rows in readings(path)]
    for start, rest in starts:
        for number, row in enumerate(start):
            keys = {plain(cell) for cell in row.cells}
            if keys & set(PATH_NAMES) and keys & set(LABEL_NAMES):
                return _checked(path, row.cells, [*start[number + 1 :], *rest])
    for start, rest in starts:
        for number, row in enumerate(start):
            if len(row.cells) > 1 and any(finder.find(cell, folder) for cell in row.cells):
                above = [row for row in start[:number] if not any(map(is_image_name, row.cells))]
                if above and len(above[-1].cells) > 1:
                    return _checked(path, above[-1].cells, [*start[start.index(above[-1]) + 1 :], *rest])
                return _checked(path, [], [*start[len(above) :], *rest])
    raise UserError(f"{path} lists no image that is in {root}. It needs a column of paths and one of labels.")


def _checked(path: Path, header: list[str], rows: list[Row]) -> Columns:
    columns = Columns(path, header, [row for row in rows if row.cells != header])
    for row in columns.rows:
        if any(row.cells[columns.width :]):
            raise UserError(f"{path}, line {row.line} has more cells than the header. Quote any value with a comma.")
    return columns


def _label(path: Path, row: Row, cell: str) -> str:
    if "\n" in cell:
        raise UserError(f"{path}, line {row.line}: a label runs over several lines. Is a quote left open?")
    try:
        return label_text(cell)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {row.line}: '{cell[:60]}' is not one label, and an image has one.") from error
