"""Scoring a network on a run's evaluation split."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastssl.distributed import my_share
from fastssl.networks import Network
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.renderer import Renderer
from fastssl.tools.assembly.setup import Setup
from fastssl.training.outliers import outlier_auroc
from fastssl.training.scoring import name_clusters, score

NAMING_A_CLASS = 200  # labeled images that are enough to name a cluster


class Scorer:
    def __init__(self, setup: Setup, choice: EngineChoice, outlier_scores: Callable[[Network, Tensor], Tensor]) -> None:
        self.setup, self.data, self.outlier_scores = setup, setup.data, outlier_scores
        self.engine = choice.make(setup.settings.policy())
        self.ids = my_share(setup.selection.evaluation)
        self.renderer = Renderer(self.data, self.engine, setup.machine.device, keep=self.ids)
        self.latest: Network | None = None  # that it was given

    def __call__(self, network: Network) -> dict[str, Any]:
        """Empty where there is no evaluation split. A clustering network's head is first put in the classes' order."""
        self.latest = network
        selection, classes = self.setup.selection, self.data.classes
        if self.setup.method.clusters and len(selection.labeled):
            stride = max(1, len(selection.labeled) // (NAMING_A_CLASS * len(classes)))
            ids = my_share(selection.pool[selection.labeled[::stride]])
            name_clusters(network, self._views(ids, "Naming the clusters"), self._labels(ids), len(classes))
        if not selection.split:
            return {}
        scores = score(network, self.renderer.plain_views(self.ids, "Scoring"), self._labels(self.ids), classes)
        if len(selection.outliers):
            known = self.renderer.plain_views(self.ids, "Scoring")
            others = self._views(my_share(selection.outliers), "Scoring the outliers")
            scores["outlier_auroc"] = outlier_auroc(partial(self.outlier_scores, network), known, others)
        return scores

    def _views(self, ids: np.ndarray, label: str) -> Iterator[Tensor]:
        return Renderer(self.data, self.engine, self.renderer.device).plain_views(ids, label)

    def _labels(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.data.labels[ids]).long()
