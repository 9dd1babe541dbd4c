"""Scoring a network on a run's evaluation split."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastssl.distributed import my_share
from fastssl.networks import Network
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.renderer import Renderer
from fastssl.tools.assembly.setup import Setup
from fastssl.training.scoring import name_clusters, score


class Scorer:
    def __init__(self, setup: Setup, choice: EngineChoice) -> None:
        self.setup, self.data = setup, setup.data
        self.engine = choice.make(setup.settings.policy())
        self.ids = my_share(setup.selection.evaluation)
        self.renderer = Renderer(self.data, self.engine, setup.machine.device, keep=self.ids)

    def __call__(self, network: Network) -> dict[str, Any]:
        """Empty where there is no evaluation split. A clustering network's head is first put in the classes' order."""
        selection, classes = self.setup.selection, self.data.classes
        if self.setup.method.clusters:
            ids = my_share(selection.pool[selection.labeled])
            views = Renderer(self.data, self.engine, self.renderer.device).plain_views(ids, "Naming the clusters")
            name_clusters(network, views, self._labels(ids), len(classes))
        if not selection.split:
            return {}
        return score(network, self.renderer.plain_views(self.ids, "Scoring"), self._labels(self.ids), classes)

    def _labels(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.data.labels[ids]).long()
