"""What passes between the loader, the trainer and a method."""

from collections.abc import Callable, Generator, Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

View = Literal["plain", "weak", "strong"]


class Views(NamedTuple):
    """The views that a method needs of each image, in the order that it gets them."""

    labeled: tuple[View, ...] = ("weak",)
    unlabeled: tuple[View, ...] = ()


class Batch(NamedTuple):
    labeled: tuple[Tensor, ...]  # one (B, 3, H, W) tensor a view
    labels: Tensor
    unlabeled: tuple[Tensor, ...]  # one (μB, 3, H, W) tensor a view
    ids: Tensor  # each unlabeled image's place in the pool
    labeled_ids: Tensor  # and each labeled one's
    probe: tuple[Tensor, ...] = ()  # for CTAugment: a view of the labeled images, and the bins that it tries


class Stage(NamedTuple):
    """What a method asks of the loader, up to a step. The loader never reads ahead across stages."""

    until: int
    views: Views
    recruits: Tensor | None = None  # (id, label) rows that join the labeled stream
    bin_weights: Callable[[int], np.ndarray] | None = None  # CTAugment's, for each period


class Batches(Protocol):
    def __call__(self, start: int, stage: Stage) -> Generator[tuple[Batch, Tensor], None, None]:
        """Each step's batch and, for the metrics alone, its hidden labels (-1 where there is none)."""


class Output(NamedTuple):
    logits: Tensor
    features: Tensor


class Loss(NamedTuple):
    """The two weighted terms, and what the metrics show beside them."""

    labeled: Tensor
    unlabeled: Tensor | None = None
    pseudo_labels: Tensor | None = None
    mask: Tensor | None = None
    statistics: Mapping[str, Tensor] | None = None  # scalars, such as a single term; logged as `method.NAME`
    recruited: Tensor | None = None  # the class under which each unlabeled row is in the labeled stream, or -1

    @property
    def total(self) -> Tensor:
        return self.labeled if self.unlabeled is None else self.labeled + self.unlabeled
