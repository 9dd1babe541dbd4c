"""A linear head, in closed form."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS = 2**14  # at a time, so that no second copy of the features is made
SHRINKAGE = 0.3  # of the covariance, towards a sphere
NEVER = -1e4  # the bias of a class that has no image


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def divided_by(self, temperature: float) -> "Head":
        return Head(self.weight / temperature, self.bias / temperature)


class Scatter(NamedTuple):
    present: Tensor  # whether each class has an image
    means: Tensor
    covariance: Tensor  # about those means, shared by all classes, and shrunk


def scatter(features: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Scatter:
    chunks, width = list(zip(features.split(ROWS), labels.split(ROWS), weights.split(ROWS))), features.shape[1]
    totals = weights.new_zeros(classes).index_add_(0, labels, weights)
    means, covariance = features.new_zeros(classes, width), features.new_zeros(width, width)
    for rows, label, weight in chunks:
        means.index_add_(0, label, rows * (weight / totals[label].clamp(min=1e-30))[:, None])
    for rows, label, weight in chunks:
        residuals = (rows - means[label]) * (weight / totals.sum()).sqrt()[:, None]
        covariance.addmm_(residuals.T, residuals)
    # With one image a class there is no scatter, and the spread of the means gives the scale.
    variance = covariance.trace() / width + 1e-3 * means[totals > 0].var(dim=0, correction=0).mean() + 1e-12
    return Scatter(totals > 0, means, covariance.lerp(variance * torch.eye(width, device=means.device), SHRINKAGE))


def discriminant(features: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Head:
    """Fisher's linear discriminant. It has no prior, so a rare class is not drowned by a common one."""
    present, means, covariance = scatter(features, labels, weights, classes)
    centre = means[present].mean(dim=0)
    weight = torch.linalg.solve(covariance, (means - centre).T).T * present[:, None]
    return Head(weight, torch.where(present, -(weight * (means + centre)).sum(dim=1) / 2, NEVER))
