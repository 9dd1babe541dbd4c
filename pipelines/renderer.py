"""From sample ids and plans to views on the device."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastssl.errors import UserError
from fastssl.pipelines.decoded import DecodedCache
from fastssl.pipelines.engines.base import Engine
from fastssl.pipelines.engines.batched import TorchEngine
from fastssl.pipelines.policy import Plan
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.console import Progress
from fastssl.runtime.hardware import to_device
from fastssl.settings import ImageSize, Sides


class Request(NamedTuple):
    """What `Renderer.fetch` has read."""

    ids: np.ndarray
    encoded: dict[int, bytes]
    plans: list[Plan]


class Renderer:
    """The store, an engine and, where it pays, a cache between the two."""

    def __init__(self, data: PackedData, engine: Engine, device: torch.device, keep: np.ndarray | None = None) -> None:
        """`keep` lists, in order, all ids that will be asked for, if they come again and their crops are fixed."""
        self.data, self.engine, self.device = data, engine, device
        self.cache = None
        size = engine.policy.sides
        if keep is not None and isinstance(engine, TorchEngine) and DecodedCache.fits(len(keep), size, engine.device):
            self.cache = DecodedCache(keep, size, engine.device)

    def fetch(self, ids: np.ndarray, plans: Sequence[Plan]) -> Request:
        """The part that waits for the disk. Any thread may call it."""
        return Request(ids, self.data.read(ids[self.cache.missing(ids)] if self.cache else ids), list(plans))

    def render(self, request: Request) -> list[Tensor]:
        """One tensor a plan."""
        try:
            return self._render(request)
        except RuntimeError as error:  # a decoder's error seldom names the image
            sizes = self.data.sizes(np.array(list(request.encoded), np.int64))
            if (sample := self.engine.undecodable(request.encoded, sizes)) is None:
                raise
            name = next(itertools.islice(self.data.paths(), sample, None))
            raise UserError(
                f"Cannot decode {name} of {self.data.manifest['source']}. Remove it, or pack again."
            ) from error

    def _render(self, request: Request) -> list[Tensor]:
        ids, encoded, plans = request
        if not plans:
            return []
        if self.cache and isinstance(self.engine, TorchEngine):
            if len(new := self.cache.missing(ids)):
                (crops,) = self.engine.cut([encoded[i] for i in ids[new].tolist()], [plans[0].crop.rows(new)])
                self.cache.put(ids[new], crops)
            crops = self.cache.get(ids)
            views = [self.engine.finish(crops, plan) for plan in plans]
        else:
            views = self.engine.render([encoded[i] for i in ids.tolist()], plans)
        return [to_device(view, self.device) for view in views]

    def plain_views(self, ids: np.ndarray, label: str) -> Iterator[Tensor]:
        """Each image once, in order, in batches. `label` names the work in reports of progress."""

        def fetch(batch: np.ndarray) -> Request:
            return self.fetch(batch, [self.engine.policy.plan("plain", self.data.sizes(batch))])

        size = scoring_batch_size(self.engine.policy.size, self.device)
        batches = (ids[start : start + size] for start in range(0, len(ids), size))
        threads = 8 if self.data.store.is_remote else 2  # each waits for an answer
        with Progress(label, len(ids)) as progress:
            for request in prefetched(fetch, batches, threads, threads):
                yield from self.render(request)
                progress.advance(len(request.ids))


def scoring_batch_size(image_size: ImageSize, device: torch.device) -> int:
    """On a CPU, a batch whose activations stay in the cache is the fastest."""
    pixels = 2**23 if device.type == "cuda" else 2**18
    return min(1024, max(8, pixels // Sides.of(image_size).pixels))
