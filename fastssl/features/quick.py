"""From the pool's features and a few labels to a calibrated head, and to the images that belong to no class."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastssl.features.boundary import Boundary, fit_boundary, shaped
from fastssl.features.calibration import fit_temperature, smoothed, sure_from
from fastssl.features.graph import Graph
from fastssl.features.head import ROWS, Head
from fastssl.features.propagation import Labels, Spread, fit_head, out_of_fold, spread
from fastssl.features.triage import Triage

FIRST_CORE, CORE, WITNESSES = 0.8, 0.85, 0.5  # shares of the images
ISLAND = 0.1  # of the median reach; below it, the labels have said nothing about an image
UNTESTED_ACCURACY = 0.7  # assumed where no class has a second label to test


class Quick(NamedTuple):
    head: Head  # calibrated
    triage: Triage
    guesses: Tensor  # for each image of the pool
    confidences: Tensor
    known: Tensor  # whether it lies within the boundary
    tested: Tensor  # for each label, whether it has a row below
    held_out: Tensor  # probabilities, from a head that did not see the label

    def suspects(self, given: Tensor) -> Tensor:
        """The rows of `held_out` that disagree with these labels, the least likely beside the guess first."""
        probs, labels = self.held_out.cpu(), given[self.tested.cpu()]
        odds = probs.gather(1, labels[:, None])[:, 0] / probs.amax(dim=1)
        return odds.argsort(stable=True)[: int((odds < 1).sum())]


def fit_quick(features: Tensor, labels: Labels, declined: Tensor, labels_only: bool = False) -> Quick:
    """`declined` are the places of images that the user gave no class. With `labels_only`, no guess shapes the head."""
    graph = Graph(features)
    found = spread(graph, labels)
    boundary = _boundary(features, labels, found, declined)
    known = boundary.of_pool(features) <= 1
    known[labels.places] = True

    head = fit_head(features, labels, None if labels_only else found, known)
    tested, logits = out_of_fold(features, None if labels_only else graph, labels, known)
    if len(logits):
        temperature = fit_temperature(logits, smoothed(logits.argmax(dim=1) == labels.values[tested]))
    else:
        sample = head(features[:ROWS])
        temperature = fit_temperature(sample, torch.full_like(sample[:, 0], UNTESTED_ACCURACY))
    head = head.divided_by(temperature)

    best = [head(rows).softmax(dim=1).max(dim=1) for rows in features.split(ROWS)]
    guesses, confidences = torch.cat([one.indices for one in best]), torch.cat([one.values for one in best])
    triage = Triage(1, sure_from(confidences[known]), boundary)
    guesses[labels.places], confidences[labels.places] = labels.values, 1
    return Quick(head, triage, guesses, confidences, known, tested, (logits / temperature).softmax(dim=1))


def _boundary(features: Tensor, labels: Labels, found: Spread, declined: Tensor) -> Boundary:
    """The pool may hold strays, so only images that the labels reach well, and that lie near a class, may shape it."""
    given = torch.zeros_like(found.guesses, dtype=torch.bool).index_fill_(0, labels.places, True)
    usable = (found.reach > ISLAND * found.reach.median()).index_fill_(0, declined, False)
    first = shaped(features, found.guesses, given | (usable & best_of_each(found.reach, found.guesses, FIRST_CORE)))
    core = given | (usable & best_of_each(-first.of_pool(features), found.guesses, CORE))
    witnesses = given | (usable & best_of_each(found.reach, found.guesses, WITNESSES))
    return fit_boundary(features, found.guesses, core, witnesses, features[declined])


def best_of_each(merits: Tensor, labels: Tensor, share: float) -> Tensor:
    """Whether each row is among this share of its class with the highest merit."""
    order = merits.argsort(descending=True, stable=True)
    order = order[labels[order].argsort(stable=True)]
    counts = labels.bincount()
    turns = order.argsort() - (counts.cumsum(dim=0) - counts)[labels]
    return turns < share * counts[labels]
