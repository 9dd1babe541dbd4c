"""Copy a packed folder into a bucket. The manifest goes last, so that nobody opens half of it."""

import json
from pathlib import Path

from fastssl.errors import UserError
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.store.bucket import CLOUDS, Remote
from fastssl.pipelines.store.format import CONTENT, INDEX, MANIFEST, PATHS, REJECTS
from fastssl.pipelines.store.manifest import read_manifest, shards_of
from fastssl.runtime.console import Progress

UNFINISHED = "unfinished-pack"  # marks a prefix whose objects a later pack may replace
FILES_AT_ONCE = 4


def refuse_to_upload(out: Remote) -> None:
    if out.bucket.scheme not in CLOUDS:
        raise UserError(f"{out} can only be read. Pack into a folder, or into s3://, gs:// or az://.")
    if (there := out.list()) and (UNFINISHED not in there or MANIFEST in there):
        raise UserError(f"{out} already exists. Choose another name, or remove it first.")


def upload(folder: Path, out: Remote) -> None:
    manifest = read_manifest(folder)
    names = {folder / name: name for name in (INDEX, CONTENT, PATHS, REJECTS)}
    for number, (shard, entry) in enumerate(zip(shards_of(manifest, folder), manifest["shards"])):
        if isinstance(shard, Path):  # a shard that was indexed on this disk goes along
            entry["path"] = names.setdefault(shard, shard.name if shard.parent == folder else f"shard-{number:06d}.tar")
    shards_of(manifest, out)  # which refuses what it could not name from there
    refuse_to_upload(out)
    (out / UNFINISHED).write(b"fastssl pack is writing here.\n")
    with Progress("Uploading", len(names), "files") as progress:
        for _ in prefetched(lambda file: (out / names[file]).write(file), names, FILES_AT_ONCE, FILES_AT_ONCE):
            progress.advance()
    (out / MANIFEST).write(json.dumps(manifest, indent=1).encode() + b"\n")
    (out / UNFINISHED).delete()
