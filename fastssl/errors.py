"""Faults that the user can mend, and the wording they share."""

import difflib
import signal
from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType


class UserError(Exception):
    """The message names the cause and the fix; the command line prints it with no traceback."""


class Stopped(KeyboardInterrupt):
    """A signal ended the work early. A run that had begun to train was saved first."""

    def __init__(self, message: str, number: int = signal.SIGINT, ranks_agree: bool = False) -> None:
        super().__init__(message)
        self.exit_status = 128 + number  # as a shell reports it
        self.ranks_agree = ranks_agree


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    if near := difflib.get_close_matches(name, choices, n=1):
        return UserError(f"Unknown {kind} '{name}'. Did you mean '{near[0]}'?")
    return UserError(f"Unknown {kind} '{name}'. Choose from: {first_few(choices, 40) or 'none'}.")


def first_few(names: Sequence[str], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}: in the fastssl checkout, run pip install '.[{extra}]'.") from error


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
