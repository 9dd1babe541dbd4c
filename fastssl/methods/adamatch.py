"""AdaMatch (Berthelot et al., 2022), in its form for one domain."""

import torch
from torch import Tensor

from fastssl.batch import Batch, Output
from fastssl.distributed import all_mean
from fastssl.methods.base import Task, uniform
from fastssl.methods.gates import Alignment, Gate
from fastssl.methods.pacing import is_short
from fastssl.methods.thresholded import Adaptive
from fastssl.settings import Share


class RelativeThreshold(Gate):
    """A share of the labeled batch's mean confidence."""

    level: Tensor

    def __init__(self, classes: int, share: float) -> None:
        super().__init__()
        self.classes, self.share = classes, share
        self.register_buffer("level", torch.zeros(()))

    def follow(self, labeled: Tensor) -> None:
        self.level.copy_(self.share * all_mean(labeled.amax(dim=1).mean()))

    def forward(self, scores: Tensor, ids: Tensor) -> Tensor:
        return (scores.amax(dim=1) >= self.level).float()

    def thresholds(self) -> Tensor:
        return self.level.expand(self.classes)


class AdaMatch(Adaptive):
    """FixMatch, with the labeled predictions setting both the classes' shares and the threshold."""

    class Config(Adaptive.Config):
        threshold: Share = 0.95

    config: Config
    gate: RelativeThreshold

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.align = Alignment(uniform(task.classes), self.config.momentum, is_short(task))

    def make_gate(self) -> Gate:
        return RelativeThreshold(self.task.classes, self.config.threshold)

    def pseudo_label(self, batch: Batch, weak: Output, labeled: Output) -> tuple[Tensor, Tensor]:
        reference = labeled.logits.detach().softmax(dim=1)
        aligned = self.align(weak.logits.detach().softmax(dim=1), reference)
        self.gate.follow(reference)
        return aligned.argmax(dim=1), self.gate(aligned, batch.ids)
