"""How far an image lies from the known classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastssl.features.head import ROWS, scatter

AXES = 256  # of the classes' scatter that are whitened; all of them would outweigh a small network
MOST_IMAGES, MOST_DECLINED = 20_000, 256
FOLDS = 4
INSIDE = 0.99  # of the images that surely belong, the share within the limit
FAR = 2.0  # the distance of an image that is nearer to a declined one than to any class


class Boundary(nn.Module):
    """One minus the cosine with the nearest class's mean, after whitening, in units of the limit: over 1 is unknown."""

    axes: Tensor
    shrink: Tensor
    means: Tensor
    declined: Tensor
    limit: Tensor

    def __init__(self, axes: Tensor, shrink: Tensor, means: Tensor, declined: Tensor, limit: Tensor) -> None:
        """`declined` holds the features of images that are known to be of no class."""
        super().__init__()
        for name, value in {
            "axes": axes,
            "shrink": shrink,
            "means": means,
            "declined": declined,
            "limit": limit,
        }.items():
            self.register_buffer(name, value)

    def forward(self, features: Tensor) -> Tensor:
        points = self._whitened(features)
        nearest = (points @ self._whitened(self.means).T).amax(dim=1)
        distances = (1 - nearest) / self.limit
        if not len(self.declined):
            return distances
        is_declined = (points @ self._whitened(self.declined).T).amax(dim=1) > nearest
        return torch.where(is_declined, distances.clamp(min=FAR), distances)

    def of_pool(self, features: Tensor) -> Tensor:
        return torch.cat([self(rows) for rows in features.split(ROWS)])

    def _whitened(self, features: Tensor) -> Tensor:
        return F.normalize(features - (features @ self.axes * self.shrink) @ self.axes.T)


def fit_boundary(features: Tensor, labels: Tensor, core: Tensor, witnesses: Tensor, declined: Tensor) -> Boundary:
    """The `core` images give the classes their shape, and the `witnesses`, which surely belong, set the limit.

    Each witness is measured against classes that were fitted without it, as a new image will be.
    """
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0)).to(features.device)
    sample = order[(core | witnesses)[order]][:MOST_IMAGES]
    folds, distances = labels[sample].argsort(stable=True).argsort() % FOLDS, []
    for fold in range(FOLDS):
        fitted, measured = sample[core[sample] & (folds != fold)], sample[witnesses[sample] & (folds == fold)]
        if len(fitted):
            distances.append(shaped(features[fitted], labels[fitted])(features[measured]))
    seen = torch.cat(distances)
    boundary = shaped(features, labels, core)
    boundary.declined = declined[:MOST_DECLINED]
    # The largest of a few distances understates the largest to come.
    boundary.limit = seen.quantile(INSIDE).clamp(min=1e-6) * (1 + 2 / len(seen))
    return boundary


def shaped(features: Tensor, labels: Tensor, core: Tensor | None = None) -> Boundary:
    """With a limit of 1."""
    weights = features.new_ones(len(labels)) if core is None else core.float()
    present, means, covariance = scatter(features, labels, weights, int(labels.max()) + 1)
    variances, axes = (part.to(features.device) for part in torch.linalg.eigh(covariance.cpu()))
    variances, axes = variances[-AXES:], axes[:, -AXES:]
    return Boundary(axes, 1 - (variances[0] / variances).sqrt(), means[present], means[:0], means.new_ones(()))
