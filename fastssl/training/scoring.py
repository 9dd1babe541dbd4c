"""Scoring a network, with each rank taking its share of the images."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastssl.distributed import world_size
from fastssl.networks import Network

Labeled = Iterable[tuple[Tensor, Tensor]]  # images and their labels


@torch.no_grad()
def score(network: Network, batches: Labeled, classes: list[str]) -> dict[str, Any]:
    """Accuracies in percent, computed in float32."""
    counts = _zeros(network, 3, len(classes))
    for images, labels in batches:
        hits = network(images).topk(min(5, len(classes))).indices == labels[:, None]
        counts.index_add_(1, labels, torch.stack([torch.ones_like(labels), hits[:, 0].long(), hits.sum(dim=1)]))
    seen, first, among_five = _summed(counts).tolist()
    per_class = {name: 100 * right / count for name, right, count in zip(classes, first, seen) if count}
    return {
        "top1": 100 * sum(first) / sum(seen),
        "top5": 100 * sum(among_five) / sum(seen),
        "balanced": sum(per_class.values()) / len(per_class),
        "samples": sum(seen),
        "per_class": per_class,
    }


@torch.no_grad()
def name_clusters(network: Network, batches: Labeled, classes: int) -> None:
    """Reorder the head so that output k is the cluster that best matches class k on these labeled images."""
    from scipy.optimize import linear_sum_assignment

    counts = _zeros(network, classes, classes)
    for images, labels in batches:
        counts.index_put_((labels, network(images).argmax(dim=1)), torch.ones_like(labels), accumulate=True)
    _, clusters = linear_sum_assignment(_summed(counts).cpu().numpy(), maximize=True)
    heads = network.get_classifier()
    for head in heads if isinstance(heads, tuple) else [heads]:
        for parameter in head.parameters():
            parameter.copy_(parameter[clusters])


def _zeros(network: Network, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int64, device=next(network.parameters()).device)


def _summed(counts: Tensor) -> Tensor:
    if world_size() > 1:
        torch.distributed.all_reduce(counts)
    return counts
