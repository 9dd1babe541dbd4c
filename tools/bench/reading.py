"""Encoded images a second, shuffled, from where they lie: fastssl's reading, and its peers'."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import timedelta
from operator import itemgetter
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from fastssl.batch import Stage, Views
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.store.blocks import download
from fastssl.pipelines.store.bucket import CLOUDS
from fastssl.pipelines.store.store import SHARDS_AT_ONCE, RemoteShard
from fastssl.tools.assembly.build import build_engine, build_loader
from fastssl.tools.assembly.setup import Setup

Counts = Iterator[int]  # of the images in each batch of one pass
TITLES = {
    "cold": "fastssl, empty cache",
    "warm": "fastssl, full cache",
    "download": "a parallel download of the shards",
    "webdataset": "webdataset",
    "litdata": "litData",
}
WORKERS = {"webdataset": (0, 2, 4, 8), "litdata": (0, 2, 4, 8)}
BATCH, SHUFFLE_BUFFER = 128, 1000


def time_reading(set_up: Callable[[], Setup], part: str, seconds: float, workers: int, litdata: str) -> dict[str, Any]:
    """From the first request to the end of one pass over the pool, or of the time."""
    wanted = math.inf
    if part == "litdata":  # with no setup: its workers hang if they are forked after obstore was used
        counts = _litdata(litdata, workers)
    elif part == "webdataset":
        counts = _webdataset(set_up(), workers)
    elif part == "download":
        counts = _download(set_up())
    else:
        wanted = len((setup := set_up()).selection.pool)
        if part == "warm":
            wanted, _ = _timed(_ours(setup), wanted, seconds)
        counts = _ours(setup)
    images, elapsed = _timed(counts, wanted, seconds)
    return {"images_per_second": images / elapsed, "images": images, "workers": workers}


def _timed(counts: Counts, wanted: float, seconds: float) -> tuple[int, float]:
    start, images = time.perf_counter(), 0
    for count in counts:
        images += count
        if images >= wanted or time.perf_counter() - start > seconds:
            break
    return images, time.perf_counter() - start


def _ours(setup: Setup) -> Counts:
    """With the checksums, and the plans for a weak and a strong view."""
    loader = build_loader(setup, build_engine(setup))
    with closing(loader.chunks(0, Stage(loader.steps, Views((), ("weak", "strong"))))) as chunks:
        for chunk in chunks:
            yield len(chunk.unlabeled.places)


def _pool_shards(setup: Setup) -> dict[RemoteShard, int]:
    """Each with its number of images."""
    numbers, entries = set(setup.data.index["shard"][setup.selection.pool].tolist()), setup.data.manifest["shards"]
    shards = {setup.data.shards[number]: entries[number]["samples"] for number in sorted(numbers)}
    return {shard: count for shard, count in shards.items() if isinstance(shard, RemoteShard)}


def _download(setup: Setup) -> Counts:
    shards = _pool_shards(setup)
    with tempfile.TemporaryDirectory() as scratch:

        def fetch(shard: RemoteShard) -> int:
            download(shard.source, shard.size, Path(scratch, shard.sha256))
            return shards[shard]

        yield from prefetched(fetch, shards, SHARDS_AT_ONCE, SHARDS_AT_ONCE)


def _webdataset(setup: Setup, workers: int) -> Counts:
    import obstore
    import webdataset

    def address(shard: RemoteShard) -> str:
        bucket, key = shard.source.bucket, shard.source.key
        return obstore.sign(bucket.reader, "GET", key, timedelta(hours=1)) if bucket.scheme in CLOUDS else str(shard)

    urls = list(map(address, _pool_shards(setup)))
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls), empty_check=False).shuffle(SHUFFLE_BUFFER)
    images = samples.to_tuple("jpg;jpeg;png;webp").map(itemgetter(0))
    return _counted(DataLoader(images, BATCH, num_workers=workers, collate_fn=list))


def _litdata(url: str, workers: int) -> Counts:
    import litdata

    # It has no setting for an endpoint without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    images = litdata.StreamingDataset(url, cache_dir=os.environ["FASTSSL_CACHE"] + "/litdata", shuffle=True)
    return _counted(litdata.StreamingDataLoader(images, batch_size=BATCH, num_workers=workers, collate_fn=list))


def _counted(batches: Iterable[list[bytes]]) -> Counts:
    yield from map(len, batches)
