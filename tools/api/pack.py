"""`pack`."""

from functools import partial
from pathlib import Path

from fastssl.errors import UserError
from fastssl.pipelines.images import Conversion
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.pipelines.sources.labels import Labeling
from fastssl.pipelines.store.packing import pack_into, read_source
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.writer import Rules
from fastssl.runtime.files import PathLike


def pack(
    src: PathLike | Datasets,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    classes: PathLike | None = None,
    max_side: int | None = None,
    keep_duplicates: bool = False,
    root: PathLike | None = None,
) -> PackedData:
    """Write `src` as webdataset shards in the new folder `out`. `root` is where torchvision keeps its downloads."""
    if max_side is not None and max_side < 8:
        raise UserError(f"--max-side is {max_side}; it must be 8 or more.")
    read = partial(read_source, src, Labeling(labels, path_column, label_column, classes), root)
    return pack_into(Path(out).expanduser(), read, Rules(Conversion(max_side), Conversion(max_side), keep_duplicates))
