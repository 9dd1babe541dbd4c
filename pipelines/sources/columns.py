"""Which row of a label file is its header, and which columns hold the paths, the labels and the splits."""

from pathlib import Path

from fastssl.errors import UserError, first_few
from fastssl.pipelines.images import is_image_name
from fastssl.pipelines.sources.finder import Finder
from fastssl.pipelines.sources.labels import LABEL_NAMES
from fastssl.pipelines.sources.names import plain, split_mentioned, split_named, words
from fastssl.pipelines.sources.tables import Row

# The surest first.
PATH_NAMES = ["path", "filepath", "imagepath", "filename", "file", "imagefile", "imagename", "image", "img", "photo",
              "imageid", "id", "name"]  # fmt: skip
SPLIT_COLUMNS = ["split", "set", "subset", "partition", "datasplit", "splitname", "mluse"]
# A column with no name is a table's index.
NOT_LABELS = {"", "id", "index", "text", "caption", "prompt", "description", "objects", "bbox", "width", "height"}
YES, NO = {"1", "1.0", "true", "yes", "y"}, {"0", "0.0", "false", "no", "n", ""}
SAMPLE = 200  # rows, by which a column of paths is recognised


class Columns:
    """`header` is empty where the file has none."""

    def __init__(self, path: Path, header: list[str], rows: list[Row]) -> None:
        self.path, self.header, self.rows = path, header, rows
        self.keys = [plain(name) for name in header]
        self.width = len(header) or max((len(row.cells) for row in rows[:SAMPLE]), default=0)

    def cells(self, column: int, limit: int | None = None) -> list[str]:
        return [row.cells[column] if column < len(row.cells) else "" for row in self.rows[:limit]]

    def paths(self, given: str | int | None, finder: Finder, folder: str) -> int:
        """The column that names the most images."""
        if given is not None:
            return self._chosen(given, "--path-column")

        def merit(column: int) -> tuple[bool, int, int]:
            found = {cell for cell in set(self.cells(column, SAMPLE)) if finder.find(cell, folder)}
            key = self.keys[column] if self.header else ""
            rank = PATH_NAMES.index(key) if key in PATH_NAMES else len(PATH_NAMES)
            return any(map(is_image_name, found)), len(found), -rank

        return max(range(self.width), key=merit)

    def splits(self, paths: int) -> tuple[list[str | None], set[int]]:
        """Each row's split, if it has one, and the columns that say so."""
        others = [column for column in range(self.width) if column != paths]
        column = self._named(SPLIT_COLUMNS)
        if column is None:
            column = next((column for column in others if self._holds_splits(column)), None)
        if column is not None:
            return [self._split(row, cell) for row, cell in zip(self.rows, self.cells(column))], {column}
        flags = {column: split for column in others if (split := self._flagged_split(column))}
        found: list[str | None] = ["test" if list(flags.values()) == ["train"] else None] * len(self.rows)
        for column, split in flags.items():
            found = [split if cell.lower() in YES else other for cell, other in zip(self.cells(column), found)]
        return found, set(flags)

    def labels(self, given: str | int | None, taken: set[int]) -> list[str] | None:
        column = self._named(LABEL_NAMES) if given is None else self._chosen(given, "--label-column")
        if column is not None:
            return self.cells(column)
        left = [c for c in range(self.width) if c not in taken and (not self.header or self.keys[c] not in NOT_LABELS)]
        left = [column for column in left if any(self.cells(column))]
        if not left:
            return None
        if len(left) == 1:
            return self.cells(left[0])
        if self.header and all(self._is_flag(column) for column in left):
            return [self._one_hot(row, left) for row in self.rows]
        choices = first_few([self.header[c] if self.header else str(c + 1) for c in left], 12)
        raise UserError(f"Cannot tell which column of {self.path} holds the labels ({choices}). Add --label-column.")

    def _one_hot(self, row: Row, columns: list[int]) -> str:
        marked = [self.header[c] for c in columns if c < len(row.cells) and row.cells[c].lower() in YES]
        if len(marked) > 1:
            raise UserError(
                f"{self.path}, line {row.line} marks {first_few(marked)}, and an image has one label. "
                "Keep one, or pick a single column with --label-column."
            )
        return marked[0] if marked else ""

    def _chosen(self, given: str | int, option: str) -> int:
        column = self._named([plain(str(given))])
        if column is None and str(given).isdecimal() and 1 <= int(given) <= self.width:
            column = int(given) - 1
        if column is None:
            names = f"{first_few(self.header, 12)}, or " if self.header else ""
            raise UserError(f"{self.path} has no column '{given}'. Give {option} {names}1 to {self.width}.")
        return column

    def _named(self, names: list[str]) -> int | None:
        name = next((name for name in names if name in self.keys), None)
        if name and self.keys.count(name) > 1:
            raise UserError(f"{self.path} has two columns called '{name}'. Keep one.")
        return None if name is None else self.keys.index(name)

    def _holds_splits(self, column: int) -> bool:
        if self.header and self.keys[column] in LABEL_NAMES:
            return False
        values = set(self.cells(column)) - {""}
        return any(map(split_named, values)) and all(map(split_mentioned, values))

    def _flagged_split(self, column: int) -> str | None:
        """Of a column such as `is_valid`, or `test` where it cannot be one of several one-hot classes."""
        if not self.header or not self._is_flag(column):
            return None
        name = self.header[column]
        if words(name)[:1] in (["is"], ["in"], ["for"]):
            return split_mentioned(name)
        return split_named(name) if self._named(LABEL_NAMES) is not None else None

    def _is_flag(self, column: int) -> bool:
        return {cell.lower() for cell in self.cells(column)} <= YES | NO

    def _split(self, row: Row, cell: str) -> str | None:
        split = split_mentioned(cell)
        if cell and not split:
            raise UserError(f"{self.path}, line {row.line}: unknown split '{cell}'. Use train, val, test or unlabeled.")
        return split
