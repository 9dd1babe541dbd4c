"""What the self-contained pages share."""

import base64
import io
from pathlib import Path

import jinja2
from PIL import Image


def templates(folder: Path) -> jinja2.Environment:
    return jinja2.Environment(loader=jinja2.FileSystemLoader(folder), autoescape=True, trim_blocks=True)


def bears(path: Path, mark: bytes) -> bool:
    """Whether the file is a page of ours of that kind."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(1000)


def thumbnail(encoded: bytes, side: int) -> str:
    """As a data address."""
    image = Image.open(io.BytesIO(encoded))
    image.thumbnail((side, side))
    image.convert("RGB").save(small := io.BytesIO(), "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(small.getvalue()).decode()
