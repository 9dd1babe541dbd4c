"""Scoring a network, with each rank taking its share of the images."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastssl.distributed import world_size
from fastssl.errors import UserError
from fastssl.networks.interface import Network, final_layers
from fastssl.runs.certainty import certainty
from fastssl.runtime.process import true_float32


def score(network: Network, batches: Iterable[Tensor], labels: Tensor, classes: list[str]) -> dict[str, Any]:
    """Accuracies in percent, computed in float32."""
    best = likeliest(network, batches, min(5, len(classes)))
    return _scores(_summed(_counts(best, labels, len(classes)), network), classes)


def score_logits(logits: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    """The same, where one process has all the logits."""
    return _scores(_counts(logits.topk(min(5, len(classes))).indices.cpu(), labels, len(classes)), classes)


def _counts(best: Tensor, labels: Tensor, classes: int) -> Tensor:
    hits = best == labels[:, None]
    outcomes = torch.stack([torch.ones_like(labels), hits[:, 0].long(), hits.sum(dim=1)])
    return labels.new_zeros(3, classes).index_add_(1, labels, outcomes)


def _scores(counts: Tensor, classes: list[str]) -> dict[str, Any]:
    seen, first, among_five = counts.tolist()
    per_class = {name: 100 * right / count for name, right, count in zip(classes, first, seen) if count}
    scores = {
        "top1": 100 * sum(first) / sum(seen),
        "top5": 100 * sum(among_five) / sum(seen),
        "balanced": sum(per_class.values()) / len(per_class),
    }
    return scores | certainty(scores, seen, classes) | {"per_class": per_class}


@torch.no_grad()
def name_clusters(network: Network, batches: Iterable[Tensor], labels: Tensor, classes: int) -> None:
    """Reorder the head so that output k is the cluster that best matches class k on these labeled images."""
    from scipy.optimize import linear_sum_assignment

    pairs = (labels, likeliest(network, batches, 1)[:, 0])
    counts = labels.new_zeros(classes, classes).index_put_(pairs, torch.ones_like(labels), accumulate=True)
    _, clusters = linear_sum_assignment(_summed(counts, network).numpy(), maximize=True)
    for layer in final_layers(network, classes):
        for parameter in layer.parameters():
            parameter.copy_(parameter[clusters])


def likeliest(network: Network, batches: Iterable[Tensor], count: int) -> Tensor:
    """Each image's likeliest classes. If one rank cannot read its images, all raise, and none is left waiting."""
    found, fault = [], None
    try:
        with torch.no_grad(), true_float32():
            found = [network(images).topk(count).indices for images in batches]
    except UserError as error:
        fault = error
    if _summed(torch.tensor(int(fault is not None)), network):
        raise fault or UserError("Another rank cannot read its data.")
    return torch.cat(found).cpu() if found else torch.empty(0, count, dtype=torch.int64)


def _summed(counts: Tensor, network: Network) -> Tensor:
    if world_size() == 1:
        return counts
    torch.distributed.all_reduce(counts := counts.to(next(network.parameters()).device))
    return counts.cpu()
