"""IOMatch (Li et al., 2023), for a pool that also holds images of other classes."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fastssl.batch import Batch, Loss, Output, Views
from fastssl.methods.base import PROJECTED, Task, masked_cross_entropy, one_hot, projection, uniform
from fastssl.methods.gates import Alignment, GateConfig
from fastssl.methods.pacing import is_short, start_step, step_at
from fastssl.methods.thresholded import Gated, passes
from fastssl.networks import Student, Teacher
from fastssl.settings import Share


class IOMatch(Gated):
    """The classifier learns from inliers alone. An open head, with a class for all outliers, learns from both."""

    class Config(GateConfig):
        weight: NonNegativeFloat = 1
        binary_weight: NonNegativeFloat = 1
        open_weight: NonNegativeFloat = 1
        open_threshold: Share = 0.5
        momentum: Share = 0.999
        start: Share | None = None  # of the open head's loss

    config: Config
    views = Views(unlabeled=("weak", "strong"))

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.start = start_step(task, self.config.start, published=1024, latest=0.1)
        self.align = Alignment(uniform(task.classes), self.config.momentum, is_short(task))
        self.project = projection(task.features)
        self.in_or_out = nn.Linear(PROJECTED, task.classes, bias=False)
        self.open_head = nn.Linear(PROJECTED, task.classes + 1)

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        config, started = self.config, step_at(self.task, progress) >= self.start
        labeled, weak, strong = passes(self.task, batch, student)
        with torch.no_grad():
            closed_target = self.align(weak.logits.softmax(dim=1))
            inside = closed_target * self.in_or_out(self.project(weak.features)).sigmoid()
            outside = 1 - inside.sum(dim=1)
            open_target = torch.cat([inside, outside[:, None]], dim=1)

        mask = self.gate(closed_target, batch.ids) * (outside < 0.5)
        inlier_loss = masked_cross_entropy(strong.logits, closed_target, mask)
        clear = open_target.amax(dim=1) >= config.open_threshold
        open_loss = masked_cross_entropy(self.open_head(self.project(strong.features)), open_target, clear)
        binary_loss = self.binary_loss(labeled.features, batch.labels)
        return Loss(
            F.cross_entropy(labeled.logits, batch.labels) + config.binary_weight * binary_loss,
            config.weight * inlier_loss + config.open_weight * started * open_loss,
            closed_target.argmax(dim=1),
            mask,
            {"binary_loss": binary_loss, "open_loss": open_loss, "outlier_share": outside.mean()},
        )

    def binary_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """An image is inside its own class, and outside the one of the others that it is most like."""
        logits, own = self.in_or_out(self.project(features)), one_hot(labels, self.task.classes)
        return ((F.softplus(-logits) * own).sum(dim=1) + (F.softplus(logits) * (1 - own)).amax(dim=1)).mean()

    def outlier_scores(self, output: Output, heads: nn.Module) -> Tensor:
        project, open_head = heads.get_submodule("project"), heads.get_submodule("open_head")
        return open_head(project(output.features)).softmax(dim=1)[:, -1]
