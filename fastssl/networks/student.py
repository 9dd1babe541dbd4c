"""The one way in which any network is called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.batch import Output
from fastssl.networks.interface import Network, classifier_of
from fastssl.runtime.hardware import AUTOCAST, Precision


class Student(nn.Module):
    """A network under mixed precision, with outputs in float32 for thresholds and mutual information."""

    def __init__(self, network: Network, precision: Precision = "fp32", ends_in_classifier: bool = False) -> None:
        """`ends_in_classifier` says that the logits are the classifier's output for the pooled features."""
        super().__init__()
        self.network, self.ends_in_classifier = network, ends_in_classifier
        self.dtype = AUTOCAST.get(precision)
        self.norms = tracking_norms(network)

    def forward(self, images: Tensor, update_stats: bool = True) -> Output:
        """`update_stats=False` leaves BatchNorm's running statistics alone."""
        autocast = torch.autocast(images.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False)
        with autocast, _untracked([] if update_stats else self.norms):
            maps = self.network.forward_features(images)
            if images.is_cpu and isinstance(maps, Tensor) and maps.dim() == 4 and maps.requires_grad:
                # Pooling hands back a channels-first gradient, which sends BatchNorm's backward pass down a slow path.
                # This view's gradient has the layout of its input.
                maps = maps.as_strided(maps.shape, maps.stride())
            if self.ends_in_classifier:
                features = self.network.forward_head(maps, pre_logits=True)
                logits = classifier_of(self.network)(features)
            else:
                logits = self.network.forward_head(maps)
                with _untracked(self.norms if update_stats else []):
                    features = self.network.forward_head(maps, pre_logits=True)
        return Output(logits.float(), features.float())

    @torch.no_grad()
    def guess(self, images: Tensor, update_stats: bool = True) -> Output:
        """A pass without gradient."""
        return self(images, update_stats)

    def together(self, *views: Tensor) -> list[Output]:
        """Several views in one pass, so that they share BatchNorm's batch statistics."""
        sizes = [len(view) for view in views]
        logits, features = self(torch.cat(views))
        return [Output(*parts) for parts in zip(logits.split(sizes), features.split(sizes))]


class Teacher(Student):
    """The EMA of the network and, in `heads`, of the method's own layers. Only averaging changes it."""

    def __init__(
        self,
        network: Network,
        precision: Precision = "fp32",
        ends_in_classifier: bool = False,
        heads: nn.Module | None = None,
    ) -> None:
        super().__init__(network, precision, ends_in_classifier)
        self.heads = nn.Module() if heads is None else heads
        for norm in tracking_norms(self.heads):
            norm.track_running_stats = False

    def forward(self, images: Tensor, update_stats: bool = False) -> Output:
        return super().forward(images, update_stats=False)


def tracking_norms(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]


@contextmanager
def _untracked(norms: list[Any]) -> Iterator[None]:
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
