"""A file of delimited text, JSON records or an Excel sheet, as rows of text."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fastssl.errors import UserError, first_line
from fastssl.runtime.files import read_text

DELIMITERS = ",;\t| "
MAX_SHEET_BYTES = 2**29  # unzipped
MAX_COLUMNS = 2**14
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Row(NamedTuple):
    line: int
    cells: list[str]


def readings(path: Path) -> list[Iterator[Row]]:
    """The file's rows that are not empty, in each way that it could be divided into cells."""
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return [_filled(iter(_sheet(path)))]
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.startswith('{"'):
        return [_filled(iter(_records(path, text)))]
    return [_filled(_delimited(path, text, delimiter)) for delimiter in DELIMITERS]


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    for line, cells in rows:
        if any(cells := [_unguarded(cell.strip()) for cell in cells]):
            yield Row(line, cells)


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell


def _delimited(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Is a quote left open?") from error


def _records(path: Path, text: str) -> list[Row]:
    try:
        if re.match(r"\s*\[", text):
            records = dict(enumerate(json.loads(text), 1))
        else:
            records = {line: json.loads(record) for line, record in enumerate(text.split("\n"), 1) if record.strip()}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON Lines, or a JSON list: {first_line(error)}.") from error
    if not all(isinstance(record, dict) for record in records.values()):
        raise UserError(f'{path} must hold a record for each image, such as {{"path": "a.jpg", "label": "cat"}}.')
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{path} has over {MAX_COLUMNS:,} different keys. Give each record the same ones.")
    return [Row(0, header), *(Row(line, [_text(one.get(key)) for key in header]) for line, one in records.items())]


def _sheet(path: Path) -> list[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_SHEET_BYTES:
                raise ValueError(f"it unpacks to over {MAX_SHEET_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some programs state a wrong size
            return [Row(line, list(map(_text, cells))) for line, cells in enumerate(sheet.values, 1) if cells]
    except Exception as error:  # the zip and XML readers raise many kinds
        raise UserError(f"Cannot read the sheet in {path}: {first_line(error)}. Save it as CSV.") from error


def _text(value: Any) -> str:
    return "" if value is None else json.dumps(value) if isinstance(value, list | dict) else str(value)
