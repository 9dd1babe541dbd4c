"""CSV that a spreadsheet shows, and does not run."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from fastssl.pipelines.sources.tables import FORMULA_STARTS


def as_text(cell: Any) -> Any:
    """The apostrophe stops a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS) else cell


def as_csv(rows: Iterable[Iterable[Any]], delimiter: str = ",", line_end: str = "\r\n") -> str:
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=line_end).writerows(
        map(as_text, row) for row in rows
    )
    return text.getvalue()
