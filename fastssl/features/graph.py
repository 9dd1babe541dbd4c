"""The pool as a graph of nearest neighbours. No N × N matrix is ever held."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastssl.features.head import ROWS, SHRINKAGE

NEIGHBOURS, CLOSE_NEIGHBOURS = 10, 5
MOST_SAMPLED = 10_000
SHARPNESS = 4  # an edge to the farthest neighbour weighs exp(-SHARPNESS)
CHUNK_VALUES = 2**25
EXACT_ON_CPU = 50_000  # images; beyond them, an index is worth its misses
PROBED_CELLS, SAMPLES_A_CELL = 8, 40


def directions(features: Tensor) -> Tensor:
    """Centred, and of unit length."""
    centred = features - features.mean(dim=0)
    return F.normalize(centred, out=centred)


def evened(points: Tensor) -> Tensor:
    """In place. Neighbours mostly share a class, so the directions in which they differ are made to count for less.

    That matters most on images unlike the backbone's, where its largest directions say little of the classes.
    """
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    sample = points[order[:MOST_SAMPLED].to(points.device)]
    _, nearest = exact_neighbours(sample, min(CLOSE_NEIGHBOURS, len(sample) - 1))
    covariance = sum(
        (gaps.T @ gaps for gaps in (sample - sample[column] for column in nearest.T)), points.new_zeros(())
    )
    variances, axes = (part.to(points.device) for part in torch.linalg.eigh(covariance.cpu()))
    # With few images for so many dimensions the estimate is mostly noise, and is all but dropped.
    floor = (SHRINKAGE + points.shape[1] / len(sample)) * variances.mean() + 1e-12
    whitening = axes * (variances + floor).rsqrt()
    for rows in points.split(ROWS):
        rows.copy_(F.normalize(rows @ whitening))
    return points


class Graph:
    """The symmetric matrix D^-½ W D^-½, row by row."""

    def __init__(self, features: Tensor) -> None:
        points = evened(directions(features))
        search = indexed_neighbours if points.is_cpu and len(points) > EXACT_ON_CPU else exact_neighbours
        cosines, targets = search(points, min(NEIGHBOURS, len(points) - 1))
        distances = (1 - cosines).clamp(min=1e-6)
        weights = torch.exp(-SHARPNESS * distances / distances[:, -1:]).flatten().repeat(2)
        sources = torch.arange(len(points), device=points.device).repeat_interleave(targets.shape[1])
        rows, order = torch.cat([sources, targets.flatten()]).sort(stable=True)
        self._columns = torch.cat([targets.flatten(), sources])[order]
        self._starts = torch.searchsorted(rows, torch.arange(len(points), device=points.device))
        self._weights = weights[order]
        self.root_degrees = (self @ points.new_ones(len(points), 1))[:, 0].sqrt()
        self._weights /= self.root_degrees[rows] * self.root_degrees[self._columns]

    def __matmul__(self, values: Tensor) -> Tensor:
        # A sparse product that every device has.
        return F.embedding_bag(self._columns, values, self._starts, mode="sum", per_sample_weights=self._weights)


def exact_neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and the places of each point's nearest others, the nearest first."""
    rows, found = max(1, CHUNK_VALUES // len(points)), []
    for start in range(0, len(points), rows):
        cosines = points[start : start + rows] @ points.T
        cosines.diagonal(start).fill_(-math.inf)
        found.append(cosines.topk(count))
    return torch.cat([best.values for best in found]), torch.cat([best.indices for best in found])


def indexed_neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The same, but sought only in the few cells of an inverted file that lie nearest."""
    import faiss

    cells = 2 * math.isqrt(len(points))
    index = faiss.index_factory(points.shape[1], f"IVF{cells},SQ8", faiss.METRIC_INNER_PRODUCT)
    faiss.extract_index_ivf(index).nprobe = PROBED_CELLS
    sample = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[: SAMPLES_A_CELL * cells]
    index.train(points[sample].numpy())
    index.add(points.numpy())
    cosines, places = map(torch.from_numpy, index.search(points.numpy(), count + 1))
    own = torch.arange(len(points))[:, None]
    # A point is not its own neighbour, and where the cells hold too few others, it has an edge to itself.
    best = cosines.masked_fill((places == own) | (places < 0), -1).topk(count)
    return best.values, torch.where(places < 0, own, places).gather(1, best.indices)
