"""The order of the unlabeled stream, and which shards to have at hand for it."""

import math
from collections import Counter
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from fastssl.errors import UserError
from fastssl.pipelines.sampler import Order, Window, WindowedOrder
from fastssl.pipelines.store import cache
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.store import RemoteShard, Warming
from fastssl.runtime.hardware import nodes
from fastssl.settings import Settings

STREAM = 1
WINDOW = 8
# A remote pool up to this size is fetched whole before the first step, and shuffled as a local one is.
WHOLE_BYTES, WHOLE_SHARDS = 2**30, 64


class ShuffleConfig(Settings):
    shuffle_window: NonNegativeInt | Literal["auto"] = "auto"  # shards mixed at a time; 0 mixes them all
    shuffle_lanes: PositiveInt | Literal["auto"] = "auto"  # parts of a batch that draw from different shards


def shuffle_for(config: ShuffleConfig, data: PackedData, pool: np.ndarray) -> dict[str, int]:
    """The values for those settings that are `auto`."""
    found = {"shuffle_window": 0, "shuffle_lanes": 1}
    if data.store.is_remote:
        sizes = _remote_sizes(data, np.unique(data.index["shard"][pool]))
        is_small = sum(sizes) <= WHOLE_BYTES and len(sizes) <= WHOLE_SHARDS
        found = {"shuffle_window": 0 if is_small else WINDOW, "shuffle_lanes": nodes()}
    return {key: value for key, value in found.items() if getattr(config, key) == "auto"}


class Pool:
    def __init__(
        self, data: PackedData, ids: np.ndarray, config: ShuffleConfig, seed: int, batch: int, parts: int
    ) -> None:
        """`batch` is the full unlabeled batch, which a step takes in `parts`."""
        self.data, self.batch, self.parts = data, batch, parts
        window = 0 if config.shuffle_window == "auto" else config.shuffle_window
        self.lanes = 1 if config.shuffle_lanes == "auto" else config.shuffle_lanes
        if self.lanes > len(ids):
            raise UserError(f"shuffle_lanes={self.lanes} is more than the pool has images.")
        starts = np.unique(np.searchsorted(ids, data.shard_starts()))
        self._numbers = data.index["shard"][ids[starts[:-1]]]
        self.is_whole = not window and self.lanes == 1
        self._window = window or len(starts)
        self._lanes = [WindowedOrder(starts, self._window, seed, STREAM, n, self.lanes) for n in range(self.lanes)]
        self._orders: list[Order] = [Order(len(ids), seed, STREAM)] if self.is_whole else [*self._lanes]
        self.window_length = min(len(ids) // self.lanes, self._window * len(ids) // len(self._numbers))
        # A shard may be listed again for a few of its images, which are not worth fetching it whole.
        counts, per_shard = np.diff(starts), Counter[object]()
        for number, count in zip(self._numbers, counts):
            per_shard[data.shards[number]] += count
        self._is_worth = 2 * counts >= np.array([per_shard[data.shards[number]] for number in self._numbers])

    def places(self, steps: range, rows: np.ndarray, batch: int) -> np.ndarray:
        """For these rows of a batch of this size, in each step."""
        lanes, positions = self._positions(steps, rows, batch)
        places = np.empty_like(positions)
        for lane in np.unique(lanes):
            places[lanes == lane] = self._orders[lane].at(positions[lanes == lane])
        return places

    def warm(self, steps: range, rows: np.ndarray, batch: int) -> list[Warming]:
        """The shards that those rows come from, and then each lane's next window."""
        if self.is_whole:
            return self.data.store.warm(self._numbers[self._is_worth].tolist() if self.data.store.is_remote else ())
        lanes, positions = self._positions(steps, rows, batch)
        wanted: list[Window] = []
        for lane in np.unique(lanes):
            own = positions[lanes == lane]
            wanted += self._lanes[lane].windows(int(own.min()), int(own.max()), more=1)
        shards = np.concatenate([window.shards for window in sorted(wanted, key=lambda window: window.first)])
        return self.data.store.warm(self._numbers[shards[self._is_worth[shards]]].tolist())

    def refuse_a_small_cache(self, scattered: int) -> None:
        """`scattered` is the bytes of the images that are kept beside the windows."""
        at_once = 2 * self._window * math.ceil(self.lanes / nodes())
        windows = sum(sorted(_remote_sizes(self.data, self._numbers), reverse=True)[:at_once])
        needed = windows + scattered + sum(block.path.stat().st_size for block in self.data.blocks.values())
        if needed > cache.limit():
            raise UserError(
                f"This run needs {needed / 1e9:.3g} GB of cache, {windows / 1e9:.3g} of them for shards, and "
                f"{cache.LIMIT_VARIABLE} is {cache.limit() / 1e9:.3g}. Raise that, or mix fewer shards: shuffle_window."
            )

    def _positions(self, steps: range, rows: np.ndarray, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's lane, and its position there. A lane's rows lie together in each part, as a node's do."""
        shape = (self.parts, self.lanes, batch // (self.parts * self.lanes))
        part, lane, place = np.unravel_index(rows, shape)
        positions = np.array(steps)[:, None] * (self.batch // self.lanes) + part * shape[2] + place
        return np.tile(lane, len(steps)), positions.ravel()


def _remote_sizes(data: PackedData, numbers: np.ndarray) -> list[int]:
    return [shard.size for shard in {data.shards[number] for number in numbers} if isinstance(shard, RemoteShard)]
