"""A CSV file of labels, to which rows are added and in which none is changed."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np

from fastssl.errors import UserError
from fastssl.pipelines.sources.columns import PATH_NAMES
from fastssl.pipelines.sources.finder import Finder
from fastssl.pipelines.sources.labels import LABEL_NAMES, NONE_OF_THESE, Labeling
from fastssl.pipelines.sources.names import plain
from fastssl.pipelines.sources.tables import DELIMITERS, readings
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.files import PathLike, read_text, write_atomic
from fastssl.tools.spreadsheets import as_csv, as_text


class Sheet:
    """`rows` are the cells as they are written, the header first."""

    def __init__(self, path: Path, labeling: Labeling) -> None:
        self.path, self._before = path, path.read_bytes() if path.exists() else b""
        self._text = read_text(path) if self._before else ""
        self.rows, self.delimiter, self.path_column, self.label_column = [["path", "label"]], ",", 0, 1
        self._written = 0
        if self._text.strip():
            self.rows, self.delimiter = self._read(labeling)
            self.path_column = _columns(self.rows[0], labeling.path_column, PATH_NAMES)[0]
            self.label_column = _columns(self.rows[0], labeling.label_column, LABEL_NAMES)[0]
            self._written = len(self.rows)

    def _read(self, labeling: Labeling) -> tuple[list[list[str]], str]:
        for delimiter in DELIMITERS:
            try:
                rows = list(
                    csv.reader(io.StringIO(self._text, newline=None), delimiter=delimiter, skipinitialspace=True)
                )
            except csv.Error:
                continue
            if _columns(rows[0], labeling.path_column, PATH_NAMES) and _columns(
                rows[0], labeling.label_column, LABEL_NAMES
            ):
                return [row + [""] * (len(rows[0]) - len(row)) for row in rows if row], delimiter
        raise UserError(
            f"{self.path} does not start with a header that has path and label, so no row can be added. "
            "Give it as --labels, with another --out."
        )

    def places(self, data: PackedData) -> dict[int, int]:
        """The row of each image that is listed, by its id."""
        images = _Images(data, self.path)
        found = {images.find(row[self.path_column]): number for number, row in enumerate(self.rows) if number}
        return {sample: number for sample, number in found.items() if sample is not None}

    def add(self, name: str, label: str = "", split: str = "") -> None:
        if split and not self._written and len(self.rows[0]) == 2:
            self.rows = [[*row, "" if number else "split"] for number, row in enumerate(self.rows)]
        row = [""] * len(self.rows[0])
        # A reader strips a cell's spaces, and the apostrophe before a formula.
        row[self.path_column] = as_text(f"./{name}" if name[0].isspace() or name[0] == "'" else name)
        row[self.label_column] = as_text(label)
        if split and not self._written:
            row[-1] = split
        self.rows.append(row)

    def save(self) -> None:
        """The new rows follow the file's own bytes, in its encoding and with its line ends."""
        added = as_csv(self.rows[self._written :], self.delimiter, "\r\n" if "\r\n" in self._text else "\n")
        if not added:
            return
        before = self._before if self._written else b""
        if before and not self._text.endswith(("\n", "\r")):
            added = "\n" + added
        encoding = json.detect_encoding(before).removesuffix("-sig") if before else "utf-8"
        if encoding in ("utf-16", "utf-32"):  # whose mark stands only at the start
            encoding += "-le" if before.startswith(b"\xff") else "-be"
        write_atomic(self.path.resolve(), before + added.encode(encoding))


def can_be_listed(name: str) -> bool:
    """Whether a reader would find the image again by its name."""
    return not any(letter in "\\\r" or "\ud800" <= letter <= "\udfff" for letter in name) and not name[-1].isspace()


def declined_in(labels: PathLike | None, data: PackedData) -> np.ndarray:
    """The ids of the images that a file of labels calls "none of these"."""
    for rows in readings(Path(labels)) if labels else ():
        if marked := [row.cells for row in rows if NONE_OF_THESE in map(str.lower, row.cells)]:
            images = _Images(data, Path(labels or ""))
            found = [next((i for i in map(images.find, cells) if i is not None), None) for cells in marked]
            return np.array([sample for sample in found if sample is not None], np.int64)
    return np.empty(0, np.int64)


class _Images:
    """The ids of the images that the cells of one file name."""

    def __init__(self, data: PackedData, file: Path) -> None:
        self._ids = {name: sample for sample, name in enumerate(data.paths())}
        self._finder = Finder(self._ids)
        self._folder = Path(os.path.relpath(file.absolute().parent, data.manifest["source"])).as_posix()

    def find(self, cell: str) -> int | None:
        names = self._finder.find(cell.strip(), self._folder) or self._finder.find(
            cell.strip().removeprefix("'"), self._folder
        )
        return self._ids[names[0]] if len(names) == 1 else None


def _columns(header: list[str], given: str | int | None, usual: list[str]) -> list[int]:
    """Those that could be the one that is meant, the likeliest first."""
    keys = [plain(cell) for cell in header]
    if given is not None and str(given).isdecimal() and plain(str(given)) not in keys:
        return [int(given) - 1] if 1 <= int(given) <= len(keys) else []
    return [keys.index(name) for name in (usual if given is None else [plain(str(given))]) if name in keys]
