"""Image data sets in Hugging Face's parquet form."""

import json
import posixpath
from pathlib import Path
from typing import Any

from fastssl.errors import UserError, first_few, import_extra
from fastssl.pipelines.sources.columns import NOT_LABELS, PATH_NAMES, SPLIT_COLUMNS
from fastssl.pipelines.sources.labels import LABEL_NAMES, Labeling, classes_of, label_text
from fastssl.pipelines.sources.names import plain, split_in_path, split_mentioned
from fastssl.pipelines.sources.source import Reject, Source, Spool


def from_parquet(paths: list[Path], source: Source, scratch: Path, labeling: Labeling) -> Source:
    parquet = import_extra("pyarrow.parquet", "parquet")
    spool, rows = Spool(scratch), []
    declared: dict[str, str | None] = {}
    for path in paths:
        try:
            table = parquet.ParquetFile(path)
        except ValueError as error:
            raise UserError(f"{path} is not a parquet file: {error}") from error
        image, label, names = _columns(path, table.schema_arrow, labeling.label_column)
        names = [] if labeling.classes else names
        declared |= {name: name for name in names}
        split_column = _named(table.schema_arrow.names, SPLIT_COLUMNS)
        batches = table.iter_batches(256, columns=list({image, label, split_column} - {None}))
        file_split = split_in_path(path)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            picture = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            # The file's own name lets a list of labeled images find the row.
            name = f"{path.name}/{number}/{posixpath.basename(picture.get('path') or '')}".rstrip("/")
            try:
                text = _label(row.get(label), names)
            except ValueError as error:
                raise UserError(f"{path}, row {number}: {error}. Pick another column with --label-column.") from error
            if picture.get("bytes"):
                split = split_mentioned(str(row.get(split_column))) or file_split
                rows.append((name, split, text, spool.put(picture["bytes"])))
            else:
                source.rejects.append(Reject(name, "the row holds no image bytes"))
    undeclared = {text for _, _, text, _ in rows} - declared.keys()
    classes = classes_of(undeclared, source.origin, labeling.class_names()) | declared
    for name in declared:
        source.label(name)
    for name, split, text, location in rows:
        source.add(name, split, classes[text], *location)
    return source if declared else source.sort_classes()


def _label(value: Any, names: list[str]) -> str:
    text = label_text(value)
    if not names or not text:
        return text
    if int(text) >= len(names):
        raise ValueError(f"label {text} is not one of the {len(names)} classes")
    return names[int(text)] if int(text) >= 0 else ""


def _named(columns: list[str], names: list[str]) -> str | None:
    keys = {plain(column): column for column in columns}
    return next((keys[name] for name in names if name in keys), None)


def _columns(path: Path, schema: Any, given: str | int | None) -> tuple[str, str | None, list[str]]:
    """The image column, the label column, and the class names that its numbers stand for."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    images = [field.name for field in schema if "binary" in str(field.type)]
    if len(images) != 1:
        raise UserError(f"{path} needs exactly one column of images. Its columns are {', '.join(schema.names)}.")
    declared = {name: feature["names"] for name, feature in features.items() if "names" in feature}
    if given is None:
        label = _named(schema.names, [*LABEL_NAMES, *map(plain, declared)])
        others = [
            name
            for name in schema.names
            if name not in images and plain(name) not in {*PATH_NAMES, *SPLIT_COLUMNS, *NOT_LABELS}
        ]
        if not label and others and split_in_path(path) != "unlabeled":
            raise UserError(
                f"Cannot tell which column of {path} holds the labels ({first_few(others, 12)}). "
                "Add --label-column, or if none does, put 'unlabeled' at the end of the file's name."
            )
    else:
        by_number = {str(number): name for number, name in enumerate(schema.names, 1)}
        label = _named(schema.names, [plain(str(given))]) or by_number.get(str(given))
        if not label and split_in_path(path) == "train":
            raise UserError(f"{path} has no column '{given}'. Give --label-column {first_few(schema.names, 12)}.")
    names = declared.get(label, [])
    # Two classes may share a name, as ImageNet's cranes do.
    return images[0], label, [name if names.count(name) == 1 else f"{name} ({i})" for i, name in enumerate(names)]
