"""Embedding each image once."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fastssl.distributed import gather, my_share, on_main, rank, world_size
from fastssl.features.embedding import embed
from fastssl.networks import Network
from fastssl.networks.factory import Blueprint, survey
from fastssl.networks.inference import for_inference
from fastssl.networks.tapped import Tapped
from fastssl.pipelines.engines.base import Engine
from fastssl.pipelines.renderer import Renderer
from fastssl.pipelines.store.embeddings import EmbeddingCache
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.hardware import Precision

ROUND = 8  # batches between two writes, each of which waits for the device
READ_ROWS = 2**12


class Backbone:
    """A network that stays as it is, behind the cache of its features."""

    def __init__(
        self,
        network: Network,
        blueprint: Blueprint,
        engine: Engine,
        device: torch.device,
        precision: Precision,
        scale: object,
    ) -> None:
        """`network` is on the host. `scale` is that of the deep images, which decides how their files look."""
        self.blueprint, self.engine, self.device, self.precision = blueprint, engine, device, precision
        self.tapped = Tapped(network, blueprint.classes, precision, survey(network, blueprint).ends_in_classifier)
        self.network, self._scale = network.to(device).eval(), scale

    @cached_property
    def cache(self) -> EmbeddingCache:
        """Named by all that the features depend on. The head is no part of that, so every set of labels shares it."""
        policy = self.engine.policy
        view = (policy.sides, policy.augment.whole, policy.crop_share, policy.augment.interpolation)
        machine = (type(self.engine).__name__, self.precision)
        made_by = (self.blueprint.name, self.blueprint.arguments, view, policy.mean, policy.std, self._scale, machine)
        digest = hashlib.sha256(json.dumps(made_by, sort_keys=True, default=str).encode())
        head = {id(tensor) for layer in self.tapped.layers for tensor in layer.parameters()}
        for tensor in self.network.state_dict(keep_vars=True).values():
            if id(tensor) not in head:
                digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return EmbeddingCache("embeddings", digest.hexdigest())

    @cached_property
    def fast(self) -> Tapped:
        return for_inference(self.tapped, self.device, self.precision)

    def keys(self, digests: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """By each file's content. A shrunken copy counts as the file, unless it is smaller than the view."""
        sharpness = np.minimum(sizes.min(axis=1), max(self.engine.policy.sides))
        return (digests ^ sharpness.astype(np.uint64)).view(np.int64)

    def share_out(self, data: PackedData, ids: np.ndarray) -> None:
        """All ranks call this, and embed what rank 0's cache lacks."""
        keys = self.keys(data.digests[ids], data.sizes(ids))
        rows = on_main(lambda: self.cache.missing(keys))
        mine = my_share(np.pad(rows, (0, -len(rows) % world_size()), mode="edge"))
        for places, features in self._rounds(data, ids[mine]):
            done, features = gather(torch.from_numpy(mine[places]).to(self.device), features)
            if rank() == 0:
                self.cache.add(keys[done.cpu().numpy()], features.cpu().numpy())

    def batches(self, data: PackedData, ids: np.ndarray) -> Iterator[Tensor]:
        """The features in order, on the device. This process embeds what is missing, alone."""
        keys = self.keys(data.digests[ids], data.sizes(ids))
        rows = self.cache.missing(keys)
        for places, features in self._rounds(data, ids[rows]):
            self.cache.add(keys[rows[places]], features.cpu().numpy())
        for start in range(0, len(keys), READ_ROWS):
            yield torch.from_numpy(self.cache.read(keys[start : start + READ_ROWS])).to(self.device)

    def features(self, data: PackedData, ids: np.ndarray) -> Tensor:
        features = torch.empty(len(ids), sum(self.tapped.widths), device=self.device)
        for rows, batch in zip(features.split(READ_ROWS), self.batches(data, ids)):
            rows.copy_(batch)
        return features

    def of_files(self, encoded: Sequence[bytes], sizes: np.ndarray, digests: np.ndarray | None) -> Tensor:
        """Of one batch that is not packed. With no `digests`, as for images in memory, nothing is kept."""

        def computed(rows: np.ndarray) -> Tensor:
            views = self.engine.render([encoded[row] for row in rows], [self.engine.policy.plan("plain", sizes[rows])])
            return next(embed(self.fast, [views[0].to(self.device)])).features

        if digests is None:
            return computed(np.arange(len(encoded)))
        keys = self.keys(digests, sizes)
        if len(rows := self.cache.missing(keys)):
            self.cache.add(keys[rows], computed(rows).cpu().numpy())
        return torch.from_numpy(self.cache.read(keys)).to(self.device)

    def _rounds(self, data: PackedData, ids: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        if not len(ids):
            return
        outputs, done = embed(self.fast, Renderer(data, self.engine, self.device).plain_views(ids, "Embedding")), 0
        while batches := [output.features for output in itertools.islice(outputs, ROUND)]:
            features = torch.cat(batches)
            yield slice(done, done + len(features)), features
            done += len(features)
