"""Faults that the user can mend, and the wording they share."""

import difflib
from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType


class UserError(Exception):
    """The message names the cause and the fix; the command line prints it with no traceback."""


class Stopped(KeyboardInterrupt):
    """A signal ended training early, after a checkpoint was written."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    if near := difflib.get_close_matches(name, choices, n=1):
        return UserError(f"Unknown {kind} '{name}'. Did you mean '{near[0]}'?")
    return UserError(f"Unknown {kind} '{name}'. Choose from: {some(choices, 40) or 'none'}.")


def some(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}: in the fastssl checkout, run pip install '.[{extra}]'.") from error
