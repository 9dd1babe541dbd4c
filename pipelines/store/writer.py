"""Write a source as shuffled webdataset shards, with their index and manifest."""

import hashlib
import io
import json
import math
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed

from fastssl.errors import UserError
from fastssl.pipelines.images import BadImage, read_file, standardise
from fastssl.pipelines.sources.source import Item, Reject, Source
from fastssl.pipelines.store import shards
from fastssl.runtime.console import Progress
from fastssl.runtime.files import sha256, sync, write_atomic, write_json, writing

SHARD_BYTES, SHARD_SAMPLES = 2**28, 10_000
POOL_WORTHY = 2**24  # with less work than this, starting processes takes longer than the job


class Job(NamedTuple):
    """One worker's share: it writes at most one shard."""

    items: list[Item]
    target: Path
    root: str
    in_place: bool
    max_side: int | None
    forbidden: np.ndarray  # sorted digests of images to leave out


class Part(NamedTuple):
    """A finished shard."""

    entry: dict[str, Any]
    rows: np.ndarray
    names: list[str]
    digests: np.ndarray


def write(source: Source, folder: Path, max_sides: dict[str, int | None], keep_duplicates: bool) -> None:
    """Pack into an empty folder. `max_sides` limits the size of each split's images."""
    parts: list[Part] = []
    rejects = list(source.rejects)
    splits = {}
    evaluation = np.empty(0, np.uint64)
    workers = -1 if _work(source.items) > POOL_WORTHY else 1
    with Progress("Packing", len(source.items), any_rank=True) as progress:
        for split in shards.SPLITS:
            if split == "train" and parts and not (keep_duplicates or source.published):
                evaluation = np.unique(np.concatenate([part.digests for part in parts]))
            groups = _groups([item for item in source.items if item.split == split], source.in_place)
            jobs = (
                Job(items, folder / f"{split}-{n:06d}.tar", source.root, source.in_place, max_sides[split], evaluation)
                for n, items in enumerate(groups)
            )
            start = sum(len(part.rows) for part in parts)
            results = Parallel(workers, return_as="generator", batch_size=1)(map(delayed(_run), jobs))
            with closing(results):  # which ends the workers, if we leave early
                for done, left_out in results:
                    parts += done
                    rejects += left_out
                    progress.advance(sum(len(part.rows) for part in done) + len(left_out))
            splits[split] = {"start": start, "count": sum(len(part.rows) for part in parts) - start}
    if not parts:
        cause = f" {rejects[0].path}: {rejects[0].reason}." if rejects else ""
        raise UserError(f"No usable image in {source.origin}.{cause}")

    for number, part in enumerate(parts):
        part.rows["shard"] = number
    index = np.concatenate([part.rows for part in parts])
    saved = io.BytesIO()
    np.save(saved, index)
    write_atomic(folder / shards.INDEX, saved.getvalue())
    write_atomic(folder / shards.PATHS, "".join("".join(f"{json.dumps(n)}\n" for n in part.names) for part in parts))
    write_atomic(folder / shards.REJECTS, "".join(json.dumps(reject._asdict()) + "\n" for reject in sorted(rejects)))
    content = hashlib.sha256(json.dumps([source.classes, splits]).encode())
    content.update(index["crc32"].tobytes() + index["label"].tobytes())
    manifest = {
        "version": shards.VERSION,
        "source": source.origin,
        "classes": source.classes,
        "splits": splits,
        "fingerprint": content.hexdigest(),
        "index_sha256": sha256(folder / shards.INDEX),
        "paths_sha256": sha256(folder / shards.PATHS),
        "shards": [part.entry for part in parts],
    }
    write_json(folder / shards.MANIFEST, manifest)


def _work(items: list[Item]) -> int:
    return sum(item.size + 2048 for item in items)  # an image costs about 2 KB of decoding however small it is


def _groups(items: list[Item], in_place: bool) -> Iterator[list[Item]]:
    if in_place:
        by_file: dict[str | None, list[Item]] = {}
        for item in items:
            by_file.setdefault(item.file, []).append(item)
        yield from by_file.values()
    elif items:
        work = _work(items)
        # Middling sets get more shards than they need, to use every core. No count depends on the machine.
        count = max(work / SHARD_BYTES, len(items) / SHARD_SAMPLES, min(32, 2 * work / POOL_WORTHY))
        order = np.random.default_rng(0).permutation(len(items))
        for group in np.array_split(order, min(len(items), math.ceil(count))):
            yield [items[i] for i in group]


def _run(job: Job) -> tuple[list[Part], list[Reject]]:
    written: list[tuple] = []
    kept: list[tuple] = []
    rejects = []
    with writing(job.target):
        with tarfile.open(job.target, "w", format=tarfile.USTAR_FORMAT) as tar:
            for item in job.items:
                try:
                    data = read_file(item.file or f"{job.root}/{item.name}", item.offset, item.size)
                    digest = np.frombuffer(hashlib.sha256(data).digest(), np.uint64)[0]
                    if job.forbidden.searchsorted(digest) != job.forbidden.searchsorted(digest, "right"):
                        raise BadImage("the same bytes are in an evaluation split")
                    image = standardise(data, job.max_side, keep_webp=job.in_place)
                except BadImage as error:
                    rejects.append(Reject(item.name, str(error)))
                    continue
                if job.in_place and image.data is data:
                    offset, samples = item.offset, kept
                else:
                    key = f"{job.target.stem}-{len(written):06d}"  # dots and long names in keys break readers
                    offset, samples = _add(tar, f"{key}.{image.extension}", image.data), written
                    if item.label != shards.NO_LABEL:
                        _add(tar, f"{key}.cls", b"%d" % item.label)
                row = (0, offset, len(image.data), zlib.crc32(image.data), item.label, image.width, image.height)
                samples.append((row, item.name, digest))
        sync(job.target)
    parts = [_part(Path(str(job.items[0].file)), str(job.items[0].file), kept)] if kept else []
    if written:
        parts.append(_part(job.target, job.target.name, written))
    else:
        job.target.unlink()
    return parts, rejects


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> int:
    """Append a member, and return where its content starts."""
    offset = tar.offset + tarfile.BLOCKSIZE
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))
    return offset


def _part(path: Path, listed_as: str, samples: list[tuple]) -> Part:
    rows, names, digests = zip(*samples)
    entry = {"path": listed_as, "samples": len(rows), "bytes": path.stat().st_size, "sha256": sha256(path)}
    return Part(entry, np.array(list(rows), shards.ROW), list(names), np.array(digests, np.uint64))
