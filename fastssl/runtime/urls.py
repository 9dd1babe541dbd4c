"""URLs that users give in place of paths, and the part of them that may be shown or stored."""

import os
import re
from pathlib import Path
from typing import Any, TypeGuard

from fastssl.runtime.files import PathLike

PIPE = "pipe:"


def is_url(place: Any) -> TypeGuard[str]:
    return isinstance(place, str) and re.match("[a-zA-Z][a-zA-Z0-9+]+://", place) is not None


def shown(place: Any) -> str:
    """A path as it is, and a URL without the password or the signed query that it may hold."""
    if is_url(place):
        return re.sub("(?<=://)[^/]*@", "", re.split("[?#]", place)[0], count=1).rstrip("/")
    return f"{PIPE}..." if isinstance(place, str) and place.startswith(PIPE) else str(place)


def lasting_name(place: PathLike) -> str:
    """What a run stores, to find a file, a folder or a URL again from anywhere."""
    return shown(place) if is_url(place) else str(Path(os.fspath(place)).expanduser().resolve())
