"""Running a user's own code, when they ask for it."""

import os
import sys
from importlib import import_module

from fastssl.errors import UserError


def import_users(name: str) -> None:
    """A module, which may be in the working folder, or a file."""
    folder, module = (os.path.dirname(name), os.path.basename(name)[:-3]) if name.endswith(".py") else ("", name)
    sys.path.insert(0, os.path.abspath(os.path.expanduser(folder)))
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name}: {error}.") from error
