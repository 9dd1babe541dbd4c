"""`predict --sort-into`. No file is ever moved or replaced."""

import filecmp
import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from fastssl.errors import UserError
from fastssl.pipelines.store.format import is_packed
from fastssl.runtime.files import writing

# What a file system refuses or reads as a path, and the first letter of a hidden folder or of one of ours.
UNSAFE = re.compile(r'^[._]|[\x00-\x1f/\\:*?"<>|%]|[. ]$')
LONGEST_NAME = 200  # bytes


def check_sortable(inputs: list[Any], folder: Path) -> None:
    if not all(isinstance(one, Path) and not is_packed(one) for one in inputs):
        raise UserError("--sort-into needs image files or folders of them.")
    if inside := [one for one in inputs if folder.resolve().is_relative_to(one.resolve())]:
        raise UserError(f"{folder} is in {inside[0]}, where its folders would pass for labels. Choose one outside.")


def sort_files(rows: list[dict[str, Any]], folder: Path, copy: bool) -> None:
    """Into CLASS/, _review/CLASS/ and _unknown/."""
    for row in rows:
        name = UNSAFE.sub(lambda letter: f"%{ord(letter[0]):02X}", row["label"])
        name = name.encode(errors="replace")[:LONGEST_NAME].decode(errors="ignore")
        place = folder / {"sure": name, "review": f"_review/{name}", "unknown": "_unknown"}[row["status"]]
        with writing(place):
            place.mkdir(parents=True, exist_ok=True)
            _put(Path(row["path"]), place, copy)


def _put(file: Path, place: Path, copy: bool) -> None:
    """Under the first name that is free, unless the same image is there already."""
    for number in itertools.count(1):
        target = place / (file.name if number == 1 else f"{file.stem} ({number}){file.suffix}")
        if not os.path.lexists(target):
            break
        if target.is_file() and filecmp.cmp(file, target, shallow=False):
            return
    if copy:
        with file.open("rb") as source, target.open("xb") as sink:
            shutil.copyfileobj(source, sink)
    else:
        target.symlink_to(file.resolve())
