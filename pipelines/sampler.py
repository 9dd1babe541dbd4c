"""Randomness as a pure function of (seed, stream, step): nothing here has state to save."""

from collections.abc import Iterator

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


class WindowedOrder(Order):
    """Each pass shuffles the shards, then mixes `window` of them at a time. Shard i is starts[i]:starts[i + 1]."""

    def __init__(self, starts: np.ndarray, window: int, seed: int, stream: int) -> None:
        super().__init__(int(starts[-1]), seed, stream)
        self._starts, self._window = starts, window

    def at(self, positions: np.ndarray) -> np.ndarray:
        ids = np.empty_like(positions)
        for rows, first, shards in self._windows(positions):
            ends = np.cumsum(self._starts[shards + 1] - self._starts[shards])
            places = permute(positions[rows] - first, int(ends[-1]), self._keys(np.array([first])))
            which = np.searchsorted(ends, places, side="right")
            ids[rows] = self._starts[shards[which] + 1] - (ends[which] - places)
        return ids

    def shards_from(self, position: int) -> list[int]:
        """The shards of this position's window, then those of the next."""
        _, first, shards = next(self._windows(np.array([position])))
        following = first + (self._starts[shards + 1] - self._starts[shards]).sum()
        return shards.tolist() + next(self._windows(np.array([following])))[2].tolist()

    def _windows(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
        """For each window that holds some of the positions: which ones, its first position, and its shards."""
        sizes = np.diff(self._starts)
        for epoch in np.unique(positions // self.size):
            shards = np.random.default_rng(self._keys(np.array([epoch]))).permutation(np.flatnonzero(sizes))
            firsts = epoch * self.size + np.append(0, np.cumsum(sizes[shards]))[: -1 : self._window]
            windows = np.where(positions // self.size == epoch, np.searchsorted(firsts, positions, "right") - 1, -1)
            for window in np.unique(windows[windows >= 0]):
                yield windows == window, int(firsts[window]), shards[window * self._window :][: self._window]


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)
