"""Label spreading (Zhou et al., 2004), and the head that is fitted to what it finds."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastssl.features.graph import CHUNK_VALUES, Graph
from fastssl.features.head import Head, discriminant

MOST_PASSED = 0.98  # of a label, at each hop
ITERATIONS = 25  # of conjugate gradients, which leave about 1% of the error at MOST_PASSED
LABEL_WEIGHT = 5  # of a given label, where a guess has 1 on average
FOLDS = 5
TINY = 1e-30


class Labels(NamedTuple):
    places: Tensor  # in the pool
    values: Tensor
    classes: int

    def rows(self, which: Tensor) -> "Labels":
        return Labels(self.places[which], self.values[which], self.classes)


class Spread(NamedTuple):
    guesses: Tensor
    reach: Tensor  # how much of that class's labels arrives at the image
    margin: Tensor  # its lead over the next class, from 0 to 1


def spread(graph: Graph, labels: Labels) -> Spread:
    """Each class spreads the same total, however many labels it has. No class is made to win a share of the pool."""
    size = len(graph.root_degrees)
    passed = min(MOST_PASSED, 1 - len(labels.places) / size)  # where labels lie close, none needs to go far
    best, guesses = graph.root_degrees.new_zeros(size, 2), labels.values[:1].repeat(size)
    for classes in labels.values.unique().split(max(1, CHUNK_VALUES // size)):
        sources = best.new_zeros(size, len(classes))
        sources[labels.places] = (labels.values[:, None] == classes).float()
        arrived = _settled(graph, sources, passed)
        arrived /= arrived.sum(dim=0).clamp(min=TINY)
        most, column = arrived.max(dim=1)
        guesses = torch.where(most > best[:, 0], classes[column], guesses)
        best = torch.cat([best, arrived], dim=1).topk(2).values
    guesses[labels.places] = labels.values
    first, second = best.T
    return Spread(guesses, first / graph.root_degrees, (first - second) / first.clamp(min=TINY))


def _settled(graph: Graph, sources: Tensor, passed: float) -> Tensor:
    """The u of u = passed · graph @ u + sources, each column by conjugate gradients."""
    solution, residual, direction = torch.zeros_like(sources), sources.clone(), sources.clone()
    error = residual.square().sum(dim=0)
    for _ in range(ITERATIONS):
        image = (graph @ direction).mul_(-passed).add_(direction)
        length = error / (direction * image).sum(dim=0).clamp(min=TINY)
        solution.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        before, error = error, residual.square().sum(dim=0)
        direction.mul_(error / before.clamp(min=TINY)).add_(residual)
    return solution.clamp_(min=0)


def fit_head(features: Tensor, labels: Labels, found: Spread | None, known: Tensor) -> Head:
    """To the labels and, as far as each is to be trusted, to the guesses for the `known` images."""
    if found is None:
        return discriminant(
            features[labels.places], labels.values, features.new_ones(len(labels.values)), labels.classes
        )
    weights = found.reach.sqrt() * found.margin * known
    weights[labels.places] = 0
    weights *= (len(features) - len(labels.places)) / weights.sum().clamp(min=TINY)
    weights[labels.places] = LABEL_WEIGHT
    return discriminant(features, found.guesses, weights, labels.classes)


def out_of_fold(features: Tensor, graph: Graph | None, labels: Labels, known: Tensor) -> tuple[Tensor, Tensor]:
    """Which labels can be tested, and their logits from a head that has not seen them. A class's only label cannot."""
    shuffled = torch.randperm(len(labels.values), generator=torch.Generator().manual_seed(0)).to(features.device)
    folds = shuffled[labels.values[shuffled].argsort(stable=True)].argsort() % FOLDS
    tested = labels.values.bincount()[labels.values] > 1
    logits = features.new_zeros(len(folds), labels.classes)
    for fold in folds[tested].unique():
        held = tested & (folds == fold)
        rest = labels.rows(~held)
        unseen = known.index_fill(0, labels.places[held], False)  # or its own guess would vouch for each
        head = fit_head(features, rest, spread(graph, rest) if graph else None, unseen)
        logits[held] = head(features[labels.places[held]])
    return tested, logits[tested]
