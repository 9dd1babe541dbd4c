"""Confidence that means what it says."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURES = 49  # tried, from a hundredth of the logits' usual margin to ten times it
MOST_ROWS = 5000
ERROR_SHARE = 1 / 6  # of the error on all images, that is expected among the sure ones
SURE_RANGE = (0.8, 0.95)


def fit_temperature(logits: Tensor, right: Tensor) -> float:
    """The divisor that brings the top class's probability nearest to `right`, each row's chance of being right."""
    stride = math.ceil(len(logits) / MOST_ROWS)
    logits, right = logits[::stride], right[::stride]
    first, second = logits.topk(2).values.T
    tried = ((first - second).median().clamp(min=1e-6) * torch.logspace(-2, 1, TEMPERATURES).to(logits.device)).tolist()
    return min(
        tried, key=lambda value: F.binary_cross_entropy((logits / value).softmax(dim=1).amax(dim=1), right).item()
    )


def smoothed(hits: Tensor) -> Tensor:
    """Platt's targets: a few labels that were all guessed right do not prove certainty."""
    return torch.where(hits, (hits.sum() + 1) / (hits.sum() + 2), 1 / ((~hits).sum() + 2))


def sure_from(confidences: Tensor) -> float:
    """The least confidence at which an answer needs no review."""
    ordered = confidences.sort(descending=True).values
    errors = (1 - ordered).cumsum(dim=0) / torch.arange(1, len(ordered) + 1, device=ordered.device)
    last = int((errors <= ERROR_SHARE * errors[-1]).sum()) - 1
    return float(ordered[max(0, last)].clamp(*SURE_RANGE))
