"""A folder's images in the cache, each converted once, and kept apart from their labels."""

import hashlib
import io
import json
import math
import os
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, cast

import numpy as np

from fastssl.pipelines.depth import Extent, Scale, scale_for
from fastssl.pipelines.images import Conversion
from fastssl.pipelines.sources.listing import Files
from fastssl.pipelines.sources.source import Item, Reject, Source
from fastssl.pipelines.store import cache
from fastssl.pipelines.store.converter import Part, convert, measure
from fastssl.pipelines.store.format import CONTENT_ROW, EVALUATION_SPLITS, NO_LABEL, ROW
from fastssl.pipelines.store.groups import find_links
from fastssl.pipelines.store.store import Store
from fastssl.runtime.files import write_atomic
from fastssl.settings import ImageSize, Sides

SHORT_SIDE = 256  # training images are shrunk to it, since decoding whole camera files would starve the model
EITHER = "either"  # the form of an image that is too small to be shrunk
KEYS = np.dtype([("file", "<u8"), ("form", "<u8")])


def short_side_for(image_size: ImageSize | Literal["auto"]) -> int:
    """Doubled until it covers the view, so that runs at like sizes share their pixels."""
    longest = 0 if image_size == "auto" else max(Sides.of(image_size))
    return SHORT_SIDE << (max(1, math.ceil(longest / SHORT_SIDE)) - 1).bit_length()


class Pixels:
    """Call its methods with the entry locked. Shards are only ever added, so a reader needs no lock."""

    shards: list[Path]
    rows: np.ndarray
    content: np.ndarray
    links: np.ndarray  # pairs of digests that are one picture
    _keys: np.ndarray

    def __init__(self, entry: Path, files: Files, short_side: int) -> None:
        self.entry, self.short_side = entry, short_side
        self._files = {name: _hash(name, status.size, status.modified) for name, status in files.items()}
        self._forget()
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # it can all be made again
            self._load()
        stale = ~np.isin(self._keys["file"], np.array(list(self._files.values()), np.uint64))
        if 2 * self.rows["size"][stale].sum() > self.rows["size"].sum() and not cache.is_in_use(entry):
            self._forget()

    def measure(self, source: Source) -> Scale:
        seen = set(self._keys["file"].tolist())
        new = [item for item in source.items if self._files[item.name] not in seen]
        self._extents |= {self._files[item.name]: found for item, found in zip(new, measure(source, new)) if found}
        return scale_for(self._extents.get(self._files[item.name]) for item in source.items)

    def add(self, source: Source, scale: Scale) -> tuple[dict[str, int], list[Reject]]:
        """Convert what is not here yet, earlier rejects included. Returns each usable image's row, and the rejects."""
        found = self._find(source.items, scale)
        rejects, known = [], len(self.rows)
        self.entry.mkdir(exist_ok=True)
        for form, conversion in {
            "training": Conversion(short_side=self.short_side),
            "evaluation": Conversion(),
        }.items():
            new = [i._replace(label=NO_LABEL) for i in source.items if i.name not in found and _form(i) == form]
            parts, left_out = convert(source, new, self.entry / uuid.uuid4().hex, conversion._replace(scale=scale))
            self._append(parts, form, scale)
            rejects += left_out
        if len(self.rows) == known:
            return found, rejects
        links = find_links(self.content, Store(self.shards, self.rows).read_one, new=np.arange(known, len(self.rows)))
        self.links = np.concatenate([self.links, links])
        self._save()
        return self._find(source.items, scale), rejects

    def _find(self, items: list[Item], scale: Scale) -> dict[str, int]:
        rows = {key: row for row, key in enumerate(self._keys.tolist())}
        found = {}
        for item in items:
            row = rows.get(self._key(item.name, EITHER, scale), rows.get(self._key(item.name, _form(item), scale)))
            if row is not None:
                found[item.name] = row
        return found

    def _key(self, name: str, form: str, scale: Scale) -> tuple[int, int]:
        extent = self._extents.get(self._files[name])
        return self._files[name], _hash(form, *(map(float, scale[extent.kind]) if extent else ()))

    def _append(self, parts: list[Part], form: str, scale: Scale) -> None:
        keys = []
        for part in parts:
            part.rows["shard"] = len(self.shards)
            self.shards.append(cast(Path, part.path))
            sides = np.minimum(part.rows["width"], part.rows["height"])
            keys += [
                self._key(n, EITHER if side < self.short_side else form, scale) for n, side in zip(part.names, sides)
            ]
        self._keys = np.concatenate([self._keys, np.array(keys, KEYS)])
        self.rows = np.concatenate([self.rows, *(part.rows for part in parts)])
        self.content = np.concatenate([self.content, *(part.content for part in parts)])

    def _forget(self) -> None:
        self.shards = []
        self.rows, self.content, self._keys = np.empty(0, ROW), np.empty(0, CONTENT_ROW), np.empty(0, KEYS)
        self.links = np.empty((0, 2), np.uint64)
        self._extents: dict[int, Extent] = {}

    def _load(self) -> None:
        with np.load(self.entry / cache.TABLE) as table:
            notes = json.loads(table["notes"].tobytes())
            arrays = [table[name] for name in ("rows", "content", "keys", "links")]
        if all((self.entry / name).stat().st_size == size for name, size in notes["shards"].items()):
            self.shards = [self.entry / name for name in notes["shards"]]
            self.rows, self.content, self._keys, self.links = arrays
            self._extents = {int(file): Extent(*extent) for file, extent in notes["extents"].items()}

    def _save(self) -> None:
        notes = {"shards": {path.name: path.stat().st_size for path in self.shards}, "extents": self._extents}
        text = np.frombuffer(json.dumps(notes).encode(), np.uint8)
        np.savez(
            table := io.BytesIO(), rows=self.rows, content=self.content, keys=self._keys, links=self.links, notes=text
        )
        write_atomic(self.entry / cache.TABLE, table.getvalue())
        if not cache.is_in_use(self.entry):
            for orphan in set(self.entry.glob("*.tar")) - set(self.shards):
                orphan.unlink()


def _form(item: Item) -> str:
    return "evaluation" if item.split in EVALUATION_SPLITS else "training"


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode("\0".join(map(str, parts))), digest_size=8).digest())
