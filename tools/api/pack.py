"""`pack`."""

from functools import partial
from pathlib import Path

from fastssl.errors import UserError
from fastssl.pipelines.images import Conversion
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.pipelines.sources.labels import Labeling
from fastssl.pipelines.store.bucket import Remote
from fastssl.pipelines.store.manifest import may_name
from fastssl.pipelines.store.packing import pack_into, pack_into_bucket, read_source
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.writer import Rules
from fastssl.runtime.files import PathLike
from fastssl.runtime.urls import is_url, shown


def pack(
    src: PathLike | Datasets,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    classes: PathLike | None = None,
    max_side: int | None = None,
    short_side: int | None = None,
    keep_duplicates: bool = False,
    root: PathLike | None = None,
) -> PackedData:
    """Write `src` as webdataset shards in the new folder or prefix `out`.

    `root` is where torchvision keeps its downloads.
    """
    for option, side in (("--max-side", max_side), ("--short-side", short_side)):
        if side is not None and side < 8:
            raise UserError(f"{option} is {side}; it must be 8 or more.")
    rules = Rules(Conversion(max_side, short_side), Conversion(max_side), keep_duplicates)
    target = Remote.at(out) if is_url(out) else Path(out).expanduser()
    in_place = not (max_side or short_side) and (isinstance(target, Path) or may_name(target, shown(src)))
    read = partial(read_source, src, Labeling(labels, path_column, label_column, classes), root, in_place=in_place)
    return pack_into(target, read, rules) if isinstance(target, Path) else pack_into_bucket(target, read, rules)
