"""Decode a source's images, in parallel, and store them in shards."""

import io
import math
import tarfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from fastssl.pipelines.depth import Extent
from fastssl.pipelines.images import BadImage, Conversion, extent_of, read_file, standardise
from fastssl.pipelines.sources.source import Item, Reject, Source, Surveyed
from fastssl.pipelines.store.format import CONTENT_ROW, NO_LABEL, ROW, rows_for
from fastssl.pipelines.store.store import Shard
from fastssl.runtime.console import Progress
from fastssl.runtime.files import sha256, sync, writing

SHARD_BYTES, SHARD_SAMPLES = 2**28, 10_000
POOL_WORTHY = 2**24  # with less work than this, starting processes takes longer than the job


class Part(NamedTuple):
    """Images that lie in one tar file."""

    path: Shard
    sha256: str
    rows: np.ndarray
    content: np.ndarray
    names: list[str]

    def only(self, which: np.ndarray) -> "Part":
        names = [name for name, wanted in zip(self.names, which) if wanted]
        return self._replace(rows=self.rows[which], content=self.content[which], names=names)


class Job(NamedTuple):
    """One worker's share: it writes at most one shard."""

    items: list[Item]
    target: Path
    root: str
    in_place: bool
    conversion: Conversion


class ShardWriter:
    def __init__(self, path: Path, stem: str) -> None:
        self._tar, self._stem, self._count = tarfile.TarFile(path, "w", format=tarfile.USTAR_FORMAT), stem, 0
        self.path = path

    def add(self, data: bytes, extension: str, label: int) -> int:
        """Returns where the image's bytes start."""
        key = f"{self._stem}-{self._count:06d}"  # dots and long names in keys break readers
        offset = self._tar.offset + tarfile.BLOCKSIZE
        self._add_member(f"{key}.{extension}", data)
        if label != NO_LABEL:
            self._add_member(f"{key}.cls", b"%d" % label)
        self._count += 1
        return offset

    def close(self) -> None:
        self._tar.close()
        if self._count:
            sync(self.path)
        else:
            self.path.unlink()

    def _add_member(self, name: str, data: bytes) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        self._tar.addfile(member, io.BytesIO(data))


def measure(source: Source, items: list[Item]) -> list[Extent | None]:
    """The range of each item's values, where it has more than 8 bits."""
    items = [item for item in items if item.file not in source.surveyed]
    batches = [items[start : start + 256] for start in range(0, len(items), 256)]
    extents = Parallel(_workers(items))(delayed(_measure)(source.root, batch) for batch in batches)
    return [extent for batch in extents for extent in batch]


def convert(source: Source, items: list[Item], prefix: Path, conversion: Conversion) -> tuple[list[Part], list[Reject]]:
    """Store the items in their order, in shards whose paths start with `prefix`."""
    groups = list(_groups(items, source.in_place))
    jobs = (
        Job(group, Path(f"{prefix}-{number:06d}.tar"), source.root, source.in_place and not source.surveyed, conversion)
        for number, group in enumerate(groups)
        if group[0].file not in source.surveyed
    )
    parts: list[Part] = []
    rejects: list[Reject] = []
    workers = _workers([item for item in items if item.file not in source.surveyed])
    results = Parallel(workers, return_as="generator", batch_size=1)(map(delayed(_run), jobs))
    # Closing the results ends the workers, if we leave early.
    with Progress("Packing", len(items), any_rank=True) as progress, closing(results):
        for group in groups:
            survey = source.surveyed.get(group[0].file or "")
            done, left_out = ([_surveyed_part(survey, group)], []) if survey else next(results)
            parts += done
            rejects += left_out
            progress.advance(len(group))
        next(results, None)  # which lets the workers end as usual
    return parts, rejects


def _workers(items: list[Item]) -> int:
    return -1 if _work(items) > POOL_WORTHY else 1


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
        for group in np.array_split(np.arange(len(items)), min(len(items), math.ceil(count))):
            yield items[group[0] : group[-1] + 1]


def _measure(root: str, items: list[Item]) -> list[Extent | None]:
    return [extent_of(*item.location(root)) for item in items]


def _run(job: Job) -> tuple[list[Part], list[Reject]]:
    written: list[tuple] = []
    kept: list[tuple] = []
    rejects = []
    with writing(job.target), closing(ShardWriter(job.target, job.target.stem)) as shard:
        for item in job.items:
            try:
                data = read_file(*item.location(job.root))
                image = standardise(data, job.conversion)
            except BadImage as error:
                rejects.append(Reject(item.name, str(error)))
                continue
            if job.in_place and image.data is data:
                offset, samples = item.offset, kept
            else:
                offset, samples = shard.add(image.data, image.extension, item.label), written
            samples.append((*rows_for(data, image, offset, item.label), item.name))
    found = [(Path(str(job.items[0].file)), kept), (job.target, written)]
    return [_part(path, samples) for path, samples in found if samples], rejects


def _part(path: Path, samples: list[tuple]) -> Part:
    rows, content, names = map(list, zip(*samples))
    return Part(path, sha256(path), np.array(rows, ROW), np.array(content, CONTENT_ROW), names)


def _surveyed_part(survey: Surveyed, items: list[Item]) -> Part:
    rows = survey.rows.copy()
    rows["label"] = [item.label for item in items]
    return Part(survey.shard, survey.shard.sha256, rows, survey.content, [item.name for item in items])
