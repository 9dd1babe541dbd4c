"""Choosing what to label, by herding (Bae et al., 2024)."""

import torch
from torch import Tensor

from fastssl.features.graph import directions

SAMPLE = 10_000  # images that stand for a larger pool
BATCH = 256


def margins(probs: Tensor) -> Tensor:
    """The lead of each row's likeliest class over the next."""
    first, second = probs.topk(2).values.T
    return first - second


def herd(features: Tensor, count: int, taken: Tensor, free: Tensor, weights: Tensor | None = None) -> list[int]:
    """The places, among the `free` ones, that each add most to how well the `taken` ones cover the pool.

    An image is covered by exp(-d²) of its nearest taken one, and counts by its weight. Both are masks.
    """
    points = directions(features)
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0)).to(points.device)
    sample = order[free[order]][: max(SAMPLE, 5 * count)]
    pool, worth = points[sample], points.new_ones(len(sample)) if weights is None else weights[sample]

    def kernel(rows: Tensor) -> Tensor:
        return (rows @ pool.T).sub_(1).mul_(2).exp_()

    covered = torch.zeros_like(worth)
    for rows in points[taken].split(BATCH) if taken.any() else ():
        covered = covered.maximum(kernel(rows).amax(dim=0))
    # A gain only ever falls, so a stale one is an upper bound, and most need not be worked out again.
    gains, is_stale = torch.full_like(worth, torch.inf), torch.ones_like(worth, dtype=torch.bool)
    chosen: list[int] = []
    while len(chosen) < min(count, len(sample)):
        if is_stale[best := int(gains.argmax())]:
            rows = gains.masked_fill(~is_stale, -torch.inf).topk(min(BATCH // 4, int(is_stale.sum()))).indices
            gains[rows], is_stale[rows] = kernel(pool[rows]).sub_(covered).clamp_(min=0) @ worth, False
        else:
            chosen.append(best)
            covered = covered.maximum(kernel(pool[best]))
            gains[best] = -torch.inf
            is_stale = gains > -torch.inf
    return sample[chosen].tolist()
