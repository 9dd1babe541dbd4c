"""How well a model tells the classes that it knows from all others."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fastssl.distributed import world_size
from fastssl.runtime.process import true_float32


def outlier_auroc(score: Callable[[Tensor], Tensor], known: Iterable[Tensor], others: Iterable[Tensor]) -> float:
    """The chance, in percent, that an outlier scores above an image of a known class. Each rank gives its share."""
    ordered, outliers = _scores(score, known).sort().values, _scores(score, others)
    below, not_above = (torch.searchsorted(ordered, outliers, right=right) for right in (False, True))
    return 100 * (below + not_above).double().mean().item() / (2 * len(ordered))  # a tie counts half


def _scores(score: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> Tensor:
    with torch.no_grad(), true_float32():
        mine = [value for images in batches for value in score(images).tolist()]
    everyone = [mine] * world_size()
    if world_size() > 1:
        torch.distributed.all_gather_object(everyone, mine)
    return torch.tensor([value for share in everyone for value in share])
