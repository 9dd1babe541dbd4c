"""From labels as people and tools write them to class names, by one rule for every source."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastssl.errors import UserError, first_few
from fastssl.pipelines.sources.names import plain, split_named
from fastssl.runtime.files import PathLike, read_text, sha256

# What spreadsheets, pandas and databases write for an empty cell. `NA` and `None` can be classes.
EMPTY = {"", "#n/a", "#value!", "#ref!", "#name?", "#null!", "#div/0!", "#num!", "n/a", "nan", "null", "<na>", "\\n"}
NONE_OF_THESE = "none of these"  # what the labeling page writes for an image of no class
EMPTY.add(NONE_OF_THESE)
LABEL_NAMES = ["label", "labels", "class", "classname", "category", "target", "finelabel", "choice", "cls", "classid"]


class Labeling(NamedTuple):
    """What the user says about where the labels are. A column is a name, or a number from 1."""

    labels: PathLike | None = None
    path_column: str | int | None = None
    label_column: str | int | None = None
    classes: PathLike | None = None

    def label_file(self) -> Path | None:
        return _existing(self.labels, "label file") if self.labels else None

    def class_names(self) -> "ClassNames | None":
        return ClassNames(_existing(self.classes, "file of classes")) if self.classes else None

    def digest(self) -> str:
        """Of the files' content and the choice of columns."""
        names = self.class_names()
        parts = [sha256(file) if (file := self.label_file()) else "None", self.path_column, self.label_column]
        return "\0".join(str(part) for part in [*parts, names and sha256(names.path)] if part is not None)


NO_LABELING = Labeling()


class ClassNames:
    """A file with a class on each line, which may start with the number or the code that stands for it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        pairs = [re.fullmatch(r"(\S*?\d)[\s,;:]+(.+)", line) for line in lines]
        self.codes = {pair[1]: tidy(pair[2]) for pair in pairs if pair}
        if len(self.codes) < len(lines):
            self.codes = {}
        self.names = list(self.codes.values()) or [tidy(line) for line in lines]
        if not self.names or len(set(self.names)) < len(self.names):
            raise UserError(f"{path} must list each class once, on a line of its own.")

    def renaming(self, labels: set[str]) -> dict[str, str]:
        """The class that each of these labels means. One that means none is left out."""
        if labels & set(self.names) and not any(label.isdecimal() for label in labels - set(self.names)):
            return {label: label for label in labels & set(self.names)}
        numbers = {label: int(label) for label in labels if re.fullmatch(r"\d{1,9}", label)}
        if self.codes:
            coded = {label: self.codes.get(label) or self.codes.get(str(numbers.get(label))) for label in labels}
            return {label: name for label, name in coded.items() if name}
        first = 0 if 0 in numbers.values() else 1
        if numbers and first and max(numbers.values()) < len(self.names):
            raise UserError(f"Cannot tell whether {self.path} counts from 0 or 1. Start each line with its number.")
        return {label: self.names[n - first] for label, n in numbers.items() if n - first < len(self.names)}


def tidy(text: str) -> str:
    """Spaces and accents that look alike must not part a class."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", " ").split())


def label_text(value: Any) -> str:
    """A cell, or a value from JSON, as text. Raises ValueError if it holds several labels."""
    if isinstance(value, str) and re.match(r"""\s*(\{"choices"|\[["'\d\]])""", value) and value.rstrip()[-1] in "]}":
        value = json.loads(value if '"' in value else value.replace("'", '"'))
    if isinstance(value, dict):
        value = value.get("choices", value)
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise ValueError("an image has one label")
    return "" if value is None else tidy(str(value))


def label_in_record(record: Any, column: str | int | None) -> str:
    """The label in the JSON beside an image."""
    if isinstance(record, Mapping):
        fields = {plain(key): value for key, value in record.items()}
        names = [plain(str(column))] if column else LABEL_NAMES
        record = next((fields[name] for name in names if name in fields), None)
    return label_text(record)


def classes_of(labels: Iterable[str], where: object, declared: ClassNames | None) -> dict[str, str | None]:
    """The class that each label of one source means, or None for no label."""
    written = set(labels)
    kept = set(declared.names) | set(declared.codes) if declared else set()
    meant = {label: label for label in written if label in kept or not _is_empty(label)}
    has_fractions = any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", label) for label in meant)
    for label in meant.keys() - kept:
        if (whole := re.fullmatch(r"([+-]?\d+)\.0+", label)) and (not has_fractions or whole[1] in written):
            meant[label] = whole[1]
    if "-1" not in kept and not _counts_below_zero(set(meant.values())):
        meant = {label: name for label, name in meant.items() if name != "-1"}
    names = set(meant.values())
    if not declared:
        _refuse_several_labels(names, where)
        return {label: meant.get(label) for label in written}
    renaming = declared.renaming(names)
    if strange := [f"'{name}'" for name in sorted(names - renaming.keys())]:
        raise UserError(f"{where} has labels that {declared.path} does not list: {first_few(strange)}. Add them there.")
    return {label: renaming[meant[label]] if label in meant else None for label in written}


def _is_empty(label: str) -> bool:
    return label.lower() in EMPTY or split_named(label) == "unlabeled"


def _counts_below_zero(names: set[str]) -> bool:
    """Whether -1 is a class like the others, and not the mark for no label."""
    return names in ({"-1", "1"}, {"-1", "+1"}) or "-2" in names


def _refuse_several_labels(names: set[str], where: object) -> None:
    for name in sorted(names):
        listed = {part.strip() for part in re.split("[,;|]", name)}
        spaced = set(re.split(r"[ +/&]+", name))
        if (len(listed) > 1 and listed & names) or (len(spaced) > 1 and spaced <= names):
            raise UserError(
                f"{where}: '{name}' looks like several labels, and an image has one. "
                "Keep one, or if that is a class's name, list the classes in --classes FILE."
            )


def _existing(path: PathLike, kind: str) -> Path:
    if not (file := Path(path).expanduser()).is_file():
        raise UserError(f"No {kind} at {path}.")
    return file
