"""Groups of stored images that are copies of one picture."""

from collections.abc import Callable, Sequence

import numpy as np

from fastssl.pipelines.copies import candidates, is_copy
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.sources.source import Reject
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.console import Progress

COMPARED_AT_ONCE = 8  # pairs, which may lie in a bucket


def find_links(content: np.ndarray, read: Callable[[int], bytes], new: np.ndarray | None = None) -> np.ndarray:
    """(n, 2) digests of different files that show one picture. Only pairs with a `new` row, if those are given."""
    digests, distinct = np.unique(content["digest"], return_index=True)
    asked = distinct if new is None else distinct[np.isin(digests, content["digest"][new])]
    return content["digest"][_confirmed(candidates(content["signature"], asked, distinct), read)]


def group_keys(digests: np.ndarray, links: np.ndarray) -> np.ndarray:
    """For each image, the smallest digest that links lead to."""
    links = links[np.isin(links, digests).all(axis=1)]
    if not len(links):
        return digests
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    known, places = np.unique(digests, return_inverse=True)
    graph = coo_array((np.ones(len(links)), tuple(known.searchsorted(links).T)), shape=(len(known), len(known)))
    components = connected_components(graph, directed=False)[1]
    smallest = known[np.unique(components, return_index=True)[1]]
    return smallest[components[places]]


def copies_of_evaluation(groups: np.ndarray, evaluated: int, names: Sequence[str]) -> tuple[np.ndarray, list[Reject]]:
    """Which of the later images are in a group with one of the first `evaluated`, and each one's reject."""
    is_copy = np.isin(groups, groups[:evaluated])
    is_copy[:evaluated] = False
    originals = dict(zip(groups[:evaluated].tolist(), names))
    reasons = {
        row: f"a copy of the evaluation image {originals[int(groups[row])]}" for row in np.flatnonzero(is_copy).tolist()
    }
    return is_copy, [Reject(names[row], reason) for row, reason in reasons.items()]


def copies_between(data: PackedData, ids: np.ndarray, other: PackedData, other_ids: np.ndarray) -> np.ndarray:
    """Those of `ids` that show the same picture as one of another data set's `other_ids`."""
    if data.signatures is None or other.signatures is None:
        return ids[:0]

    def read(row: int) -> bytes:
        return data.read_one(ids[row]) if row < len(ids) else other.read_one(other_ids[row - len(ids)])

    signatures = np.concatenate([data.signatures[ids], other.signatures[other_ids]])
    pairs = candidates(signatures, np.arange(len(ids)), np.arange(len(ids), len(signatures)))
    return ids[np.unique(_confirmed(pairs, read)[:, 0])]


def _confirmed(pairs: np.ndarray, read: Callable[[int], bytes]) -> np.ndarray:
    def compare(pair: list[int]) -> bool:
        return is_copy(*map(read, pair))

    verdicts = np.zeros(len(pairs), bool)
    with Progress("Comparing look-alikes", len(pairs), "pairs", any_rank=True) as progress:
        for number, verdict in enumerate(prefetched(compare, pairs.tolist(), COMPARED_AT_ONCE, COMPARED_AT_ONCE)):
            verdicts[number] = verdict
            progress.advance()
    return pairs[verdicts]
