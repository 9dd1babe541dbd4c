"""A folder of images with a spreadsheet of labels."""

import csv
import io
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastssl.errors import UserError, first_few
from fastssl.pipelines.sources.source import SPLIT_NAMES, Reject, Source

# Names for each column, the surest first.
COLUMNS = {
    "path": ["path", "filepath", "imagepath", "filename", "file", "imagefile", "imagename", "image", "img", "photo",
             "imageid", "id", "name"],
    "label": ["label", "labels", "class", "classname", "category", "target"],
    "split": ["split", "set", "subset"],
}  # fmt: skip
HEADER_WITHIN = 30  # rows


class Finder:
    """Finds the image that a typed path means."""

    def __init__(self, root: str, names: Iterable[str]) -> None:
        self.root = _tidy(root) + "/"
        self.exact = {unicodedata.normalize("NFC", name): name for name in names}
        self.loose: dict[str, list[str]] = {}

    def find(self, typed: str) -> str | None:
        path = _tidy(typed).removeprefix(self.root)
        if path in self.exact:
            return self.exact[path]
        if not self.loose:  # Windows ignores case, and data sets often list ids with no extension
            for clean, name in self.exact.items():
                for key in {clean.casefold(), posixpath.splitext(clean)[0].casefold()}:
                    self.loose.setdefault(key, []).append(name)
        matches = self.loose.get(path.casefold(), [])
        if len(matches) > 1:
            raise UserError(f"'{typed}' could mean {first_few(matches)}. Give the exact name.")
        return matches[0] if matches else None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, as 'CSV UTF-8').") from error


def from_label_file(path: Path, source: Source, images: dict[str, int]) -> Source:
    finder = Finder(source.root, images)
    given: dict[str, tuple[str, str, int]] = {}
    conflicts, missing = [], []
    for line, typed, label, split in _rows(path):
        name = finder.find(typed)
        if name is None:
            missing.append(Reject(typed, f"listed on line {line} of {path.name}, but there is no such image"))
            continue
        split = split or SPLIT_NAMES.get(name.partition("/")[0].lower(), "train") if label else split
        first = given.setdefault(name, (label, split, line))
        if first[:2] != (label, split):
            conflicts.append(f"{name} (lines {first[2]} and {line})")
    if conflicts:
        raise UserError(f"{path} gives different labels or splits for {first_few(conflicts)}. Keep one row for each.")
    if not given:
        example = f", such as '{missing[0].path}'" if missing else ""
        raise UserError(f"{path} lists no image that is in {source.root}{example}. Paths are relative to that folder.")
    source.rejects += missing
    for name, size in images.items():
        label, split, _ = given.get(name, ("", "", 0))
        source.add(name, split or "unlabeled", label or None, size)
    return source.sort_classes()


def _rows(path: Path) -> Iterator[tuple[int, str, str, str]]:
    """(line, path, label, split) of each row below the header."""
    text = read_text(path)
    delimiter, header_row, header = _find_header(path, text)
    places = [_column(path, header, names) for names in COLUMNS.values()]
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in itertools.islice(reader, header_row + 1, None):
            cells = [unicodedata.normalize("NFC", cell.strip()) for cell in row]
            typed, label, split = (cells[i] if i is not None and i < len(cells) else "" for i in places)
            where = f"{path}, line {reader.line_num}"
            if any(cells[len(header) :]):
                raise UserError(f"{where} has more cells than the header. Quote any value that holds '{delimiter}'.")
            if "\n" in typed + label:
                raise UserError(f"{where}: a path or label runs over several lines. Is a quote left open?")
            label = " ".join(label.replace("\0", " ").split())  # spaces that look alike must not part a class
            if not (typed or label) or [_key(cell) for cell in cells] == header:
                continue
            if split and split.lower() not in SPLIT_NAMES:
                raise UserError(f"{where}: unknown split '{split}'. Use train, val, test or unlabeled.")
            yield reader.line_num, typed, label, SPLIT_NAMES.get(split.lower(), "")
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from error


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        for number, row in enumerate(itertools.islice(rows, HEADER_WITHIN)):
            header = [_key(cell) for cell in row]
            if set(header) & set(COLUMNS["path"]) and set(header) & set(COLUMNS["label"]):
                return delimiter, number, header
    raise UserError(f"{path} has no header row that names a 'path' and a 'label' column. Add one: path,label")


def _column(path: Path, header: list[str], names: list[str]) -> int | None:
    name = next((name for name in names if name in header), None)
    if name and header.count(name) > 1:
        raise UserError(f"{path} has two columns called '{name}'. Keep one.")
    return header.index(name) if name else None


def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _tidy(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip()).replace("\\", "/"))
