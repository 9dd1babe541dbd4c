"""A folder of images as data: today's labels over the pixels in the cache."""

import itertools
from collections.abc import Iterator

import numpy as np

from fastssl.pipelines.depth import Scale
from fastssl.pipelines.sources.source import Source
from fastssl.pipelines.store.converter import SHARD_SAMPLES
from fastssl.pipelines.store.format import EVALUATION_SPLITS, SPLITS
from fastssl.pipelines.store.groups import copies_of_evaluation, group_keys
from fastssl.pipelines.store.pixels import Pixels
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.writer import describe, refuse_if_empty, shuffled
from fastssl.runtime.console import Progress


class FolderData(PackedData):
    """What `pack` would write, with its index in memory, so that an edit of the labels writes nothing."""

    def __init__(self, source: Source, pixels: Pixels, scale: Scale) -> None:
        scale = {**pixels.measure(source), **scale}
        found, unusable = pixels.add(source, scale)
        refuse_if_empty(source, len(found), source.rejects + unusable)
        items = [item for split in SPLITS for item in shuffled(source, split) if item.name in found]
        rows, splits = [found[item.name] for item in items], np.array([item.split for item in items])
        index, content = pixels.rows[rows], pixels.content[rows]
        index["label"] = [item.label for item in items]
        content["group"] = group_keys(content["digest"], pixels.links)
        names, evaluated = [item.name for item in items], int(np.isin(splits, EVALUATION_SPLITS).sum())
        is_copy, copies = copies_of_evaluation(content["group"], evaluated, names)
        order = np.argsort(is_copy, kind="stable")
        counts = {split: int((splits[~is_copy] == split).sum()) for split in SPLITS}

        self.folder, self.blocks = pixels.entry, {}
        self._names = [names[row] for row in order]
        self._rejects = sorted(source.rejects + unusable + copies)
        self._take(describe(source, counts, index[order], scale), pixels.shards, index[order], content[order])

    def shard_starts(self) -> np.ndarray:
        """Runs of a shard's length: the order of the ids must not depend on what the cache held before."""
        return np.append(np.arange(0, len(self.index), SHARD_SAMPLES), len(self.index))

    def paths(self) -> Iterator[str]:
        return itertools.islice(self._names, len(self.index))

    def rejects(self) -> list[dict[str, str]]:
        return [reject._asdict() for reject in self._rejects]

    def verify(self) -> None:
        with Progress("Verifying", len(self.index)) as progress:
            for sample in range(len(self.index)):
                self.read_one(sample)
                progress.advance()
