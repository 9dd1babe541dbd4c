"""Evaluation views: each image once, in order."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fastssl.pipelines.engines import Engine, EngineName, make_engine
from fastssl.pipelines.policy import Policy
from fastssl.pipelines.prefetch import ahead
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.hardware import synchronize, to_device


def scoring_engine(name: EngineName, policy: Policy, device: torch.device, hold: np.ndarray | None = None) -> Engine:
    """On a CPU the torch engine resamples as Pillow does, so scores and predictions match an export's."""
    return make_engine("torch" if name == "auto" and device.type == "cpu" else name, policy, device, hold)


def plain_batch_size(engine: Engine) -> int:
    """On a CPU, a batch whose activations stay in the cache is the fastest."""
    pixels = 2**23 if engine.device.type == "cuda" else 2**18
    return min(1024, max(8, pixels // engine.policy.size**2))


def plain_view(engine: Engine, ids: np.ndarray, encoded: Mapping[int, bytes], sizes: np.ndarray) -> Tensor:
    (images,) = engine.render(ids, encoded, [engine.policy.plan("plain", sizes)])
    return images


def plain_batches(
    engine: Engine, data: PackedData, ids: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[Tensor, Tensor]]:
    size = plain_batch_size(engine)
    spans = [slice(start, start + size) for start in range(0, len(ids), size)]
    for span, encoded in zip(spans, ahead(lambda span: data.read(engine.missing(ids[span])), spans, threads=2)):
        images = plain_view(engine, ids[span], encoded, data.sizes(ids[span]))
        yield images, to_device(torch.from_numpy(labels[span].astype(np.int64)), engine.device)
        synchronize(engine.device)  # DALI may reuse the memory as soon as it is let go
