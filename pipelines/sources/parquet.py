"""Image data sets in Hugging Face's parquet form."""

import json
from pathlib import Path
from typing import Any

from fastssl.errors import UserError, import_extra
from fastssl.pipelines.sources.source import Reject, Source, Spool, split_in_path

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")


def from_parquet(paths: list[Path], source: Source, scratch: Path) -> Source:
    parquet = import_extra("pyarrow.parquet", "parquet")
    spool = Spool(scratch)
    declared = False
    for path in paths:
        try:
            table = parquet.ParquetFile(path)
        except ValueError as error:
            raise UserError(f"{path} is not a parquet file: {error}") from error
        image, label, names = _columns(path, table.schema_arrow)
        declared |= bool(names)
        for name in names:
            source.label(name)
        split = split_in_path(path)
        batches = table.iter_batches(256, columns=[image, label] if label else [image])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            name = f"{path.name}/{number}"
            data = row[image]["bytes"] if isinstance(row[image], dict) else row[image]
            value = None if row.get(label) in (None, -1, "") else row[label]
            if not data:
                source.rejects.append(Reject(name, "the row holds no image bytes"))
            elif names and value is not None and value not in range(len(names)):
                source.rejects.append(Reject(name, f"label {value} is not one of the {len(names)} classes"))
            else:
                source.add(
                    name, split, None if value is None else names[value] if names else str(value), *spool.put(data)
                )
    return source if declared else source.sort_classes()


def _columns(path: Path, schema: Any) -> tuple[str, str | None, list[str]]:
    """The image column, the label column, and the class names that its numbers stand for."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    images = [field.name for field in schema if "binary" in str(field.type)]
    if len(images) != 1:
        raise UserError(f"{path} needs exactly one column of images. Its columns are {', '.join(schema.names)}.")
    declared = {name: feature["names"] for name, feature in features.items() if "names" in feature}
    label = next((name for name in (*LABEL_COLUMNS, *declared) if name in schema.names), None)
    names = declared.get(label, [])
    # Two classes may share a name, as ImageNet's cranes do.
    return images[0], label, [name if names.count(name) == 1 else f"{name} ({i})" for i, name in enumerate(names)]
