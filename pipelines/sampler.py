"""Randomness as a pure function of (seed, stream, step): nothing here has state to save."""

import itertools
from bisect import bisect
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_ROUNDS = 6


def uniforms(seed: int, stream: int, step: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.Generator(np.random.Philox(key=[seed, stream], counter=[0, 0, step, 0])).random(shape)


def permute(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a shuffle of range(size), one for each key, sends each place.

    A Feistel network with cycle walking, so time and memory do not depend on `size`.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    span = np.uint64(1 << half)
    values = places.astype(np.uint64)
    keys = np.broadcast_to(keys, values.shape)
    walking = np.arange(len(values))
    while len(walking):
        left, right = np.divmod(values[walking], span)
        key = keys[walking]
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(key + (right << 3) + turn) & (span - 1))
        values[walking] = left * span + right
        walking = walking[values[walking] >= size]
    return values.astype(np.int64)


class Order:
    """An endless run of shuffled passes over range(size)."""

    def __init__(self, size: int, seed: int, stream: int) -> None:
        self.size = size
        self._key = _mix(_mix(np.array([seed], np.uint64)) + stream)

    def at(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self.size)
        return permute(places, self.size, self._keys(epochs))

    def _keys(self, epochs: np.ndarray) -> np.ndarray:
        return _mix(self._key + epochs.astype(np.uint64))


class Window(NamedTuple):
    """Runs of ids that are mixed with each other."""

    first: int  # position
    salt: int
    shards: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class WindowedOrder(Order):
    """Each pass shuffles the shards, deals them to the lanes, and mixes `window` of a lane's at a time.

    Shard i is starts[i]:starts[i + 1]. The lanes get equal shares, so two of them may share a shard.
    """

    def __init__(self, starts: np.ndarray, window: int, seed: int, stream: int, lane: int = 0, lanes: int = 1) -> None:
        self._starts, self._window, self._total = starts, window, int(starts[-1])
        self._share = (self._total * lane // lanes, self._total * (lane + 1) // lanes)
        self._pass = lru_cache(2)(self._lay_out)
        super().__init__(self._share[1] - self._share[0], seed, stream)

    def at(self, positions: np.ndarray) -> np.ndarray:
        ids = np.empty_like(positions)
        for window in self.windows(int(positions.min()), int(positions.max())) if len(positions) else ():
            ends = np.cumsum(window.lengths)
            rows = (window.first <= positions) & (positions < window.first + ends[-1])
            places = permute(positions[rows] - window.first, int(ends[-1]), self._keys(np.array([window.salt])))
            which = np.searchsorted(ends, places, side="right")
            ids[rows] = (window.starts + window.lengths - ends)[which] + places
        return ids

    def windows(self, first: int, last: int, more: int = 0) -> Iterator[Window]:
        """Those that hold the positions from first to last, and `more` after them."""
        for epoch in itertools.count(first // self.size):
            windows = self._pass(epoch)
            for window in windows[max(0, bisect(windows, first, key=lambda window: window.first) - 1) :]:
                if window.first > last and (more := more - 1) < 0:
                    return
                yield window

    def _lay_out(self, epoch: int) -> list[Window]:
        sizes = np.diff(self._starts)
        shards = np.random.default_rng(self._keys(np.array([epoch]))).permutation(np.flatnonzero(sizes))
        ends = np.cumsum(sizes[shards])
        begins = ends - sizes[shards]
        low, high = begins.clip(*self._share), ends.clip(*self._share)
        mine = np.flatnonzero(high > low)
        return [
            Window(
                first=epoch * self.size + int(low[part[0]]) - self._share[0],
                salt=epoch * self._total + int(low[part[0]]),
                shards=shards[part],
                starts=self._starts[shards[part]] + low[part] - begins[part],
                lengths=high[part] - low[part],
            )
            for part in np.split(mine, range(self._window, len(mine), self._window))
        ]


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
