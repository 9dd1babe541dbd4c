"""One page to label from, which needs no network."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from fastssl.errors import UserError
from fastssl.pipelines.sources.labels import EMPTY, NONE_OF_THESE
from fastssl.pipelines.sources.tables import FORMULA_STARTS
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.console import Progress
from fastssl.runtime.files import write_atomic
from fastssl.tools.labeling.sheet import Sheet
from fastssl.tools.pages import bears, templates, thumbnail

MARK = b'<meta name="generator" content="fastssl label">'
SIDE = 640
MOST_IMAGES = 2000  # about 100 MB of photos


class Card(NamedTuple):
    sample: int
    row: int  # in the sheet
    note: str = ""


def page_beside(sheet: Path) -> Path:
    page = sheet.with_suffix(".html")
    if page.exists() and not bears(page, MARK):
        raise UserError(f"{page} already exists and is not a page to label from. Choose another --out.")
    return page


def write_page(sheet: Sheet, data: PackedData, cards: list[Card], classes: list[str]) -> Path:
    images = []
    with Progress("Making the page", len(cards)) as progress:
        for card in cards:
            source = thumbnail(data.read_one(card.sample), SIDE)
            key = f"{data.digests[card.sample]} {sheet.rows[card.row][sheet.path_column]}"
            images.append({"row": card.row, "note": card.note, "key": key, "source": source})
            progress.advance()
    content = {
        "file": sheet.path.name,
        "storage": "fastssl " + hashlib.sha256(os.fsencode(sheet.path.resolve())).hexdigest(),
        "rows": sheet.rows,
        "delimiter": sheet.delimiter,
        "pathColumn": sheet.path_column,
        "labelColumn": sheet.label_column,
        "images": images,
        "classes": classes,
        "none": NONE_OF_THESE,
        "reserved": sorted({*EMPTY, "unlabeled", "unlabelled"} - set(map(str.lower, classes))),
        "formulaStarts": FORMULA_STARTS,
    }
    text = templates(Path(__file__).parent).get_template("page.html").render(content=content)
    write_atomic(path := page_beside(sheet.path), text.encode(errors="replace"))
    return path
