"""Reading a manifest, and where it may send us."""

import posixpath
from pathlib import Path
from typing import Any

from fastssl.errors import UserError
from fastssl.pipelines.store.blocks import TRIES
from fastssl.pipelines.store.bucket import Bucket, Remote
from fastssl.pipelines.store.format import MANIFEST, VERSION
from fastssl.pipelines.store.store import RemoteShard, Shard
from fastssl.runtime.files import parse_json, read_json
from fastssl.runtime.urls import is_url, shown

MAX_MANIFEST_BYTES = 2**28


def read_manifest(folder: Path | Remote) -> dict[str, Any]:
    if isinstance(folder, Path):
        return read_json(folder / MANIFEST, VERSION)
    # Nothing holds the checksum of the manifest itself, so it is read until two copies agree.
    copies: list[bytes] = []
    for _ in range(2 * TRIES):
        copies.append(bytes((folder / MANIFEST).read(most=MAX_MANIFEST_BYTES)))
        if copies[-1].isascii() and copies.count(copies[-1]) > 1:
            break
    return parse_json(copies[-1], folder / MANIFEST, VERSION)


def shards_of(manifest: dict[str, Any], folder: Path | Remote, signed: Bucket | None = None) -> list[Shard]:
    """`signed` is a client with the secrets that the user gave for its own address."""
    home = folder.bucket if isinstance(folder, Remote) else signed
    buckets = {home.name: home} if home else {}
    shards: list[Shard] = []
    for entry in manifest["shards"]:
        path = entry["path"]
        is_clean = ".." not in path.split("/") and (not is_url(path) or (shown(path) == path and path.endswith(".tar")))
        if not (is_clean and may_name(folder, path)):
            raise UserError(
                f"{folder / MANIFEST} names {shown(path)}, outside its own data. Pack again"
                + (", or if you trust this index, copy it to a local folder." if is_url(path) else ".")
            )
        if is_url(path):
            found = Remote.at(path)
            place: Path | Remote = Remote(buckets.setdefault(found.bucket.name, found.bucket), found.key)
        else:
            place = folder / path
        shards.append(place if isinstance(place, Path) else RemoteShard(place, entry["bytes"], entry["sha256"]))
    return shards


def may_name(folder: Path | Remote, path: str) -> bool:
    """An index on the user's own disk may name shards anywhere. A remote one has its own bucket, and the hub."""
    if not is_url(path):
        return isinstance(folder, Path) or not posixpath.isabs(path)
    return isinstance(folder, Path) or f"{path}/".startswith((f"{folder.bucket.name}/", "hf://"))
