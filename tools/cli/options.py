"""What several commands share: their options, and how a result is printed."""

import argparse
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from fastssl.errors import UserError
from fastssl.runtime.console import is_first_rank

Arguments = argparse.Namespace
Add = Callable[..., Any]  # a parser's add_argument
ENGINES = ["dali", "torch"]
LABELING = ("labels", "path_column", "label_column", "classes")
LABELS_HELP = "a CSV, TSV, JSON Lines or .xlsx file with the columns path, label and, if you like, split"
NOT_SETTINGS = ["recipe", "data", "out", "methods", "seeds", "parts", "seconds", "trace", "views", "imports"]
NOT_SETTINGS += ["count", "random", "suspect"]


class Command(NamedTuple):
    run: Callable[[Arguments], int | None]  # run_NAME, whose docstring is the help
    options: Callable[[Add], Any] = lambda add: None
    takes_settings: bool = False
    takes_imports: bool = True
    tunes: bool = True  # whether the allocator keeps the large blocks that are freed


def add_labeling(add: Add) -> None:
    add("--labels", metavar="FILE", help=LABELS_HELP)
    add("--path-column", metavar="NAME", help="its column of paths, by name or by number from 1")
    add("--label-column", metavar="NAME", help="the column of labels there, or in parquet or JSON")
    add("--classes", metavar="FILE", help="the classes, one a line; it names numbered ones")


def labeling(arguments: Arguments) -> dict[str, Any]:
    return {key: getattr(arguments, key) for key in LABELING}


def settings(arguments: Arguments) -> dict[str, Any]:
    from fastssl.settings import parse_settings

    flags = {
        key: getattr(arguments, key, None)
        for key in ("method", *LABELING, "labels_per_class", "steps", "minutes", "seed", "engine")
    }
    given = parse_settings(arguments.words)
    if clash := given.keys() & set(NOT_SETTINGS):
        raise UserError(f"'{min(clash)}' is not a key=value setting; see --help.")
    return given | {key: value for key, value in flags.items() if value is not None}


def names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def show(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    if is_first_rank():
        print(json.dumps(result) if as_json else as_text(result))
