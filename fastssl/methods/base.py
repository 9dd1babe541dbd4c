"""The one interface between the trainer and a method."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastssl.batch import Batch, Loss, Output, Stage, Views
from fastssl.networks import Network, Student, Teacher
from fastssl.settings import Settings, Sides

TINY = 1e-12
PROJECTED = 128  # the width of a projection head


@dataclass(frozen=True)
class Task:
    """What a method may know before training."""

    classes: int
    features: int
    pool_size: int
    labeled: Tensor  # places in the pool
    labels: Tensor
    steps: int
    unlabeled_batch: int  # over all ranks

    @property
    def labels_per_class(self) -> int:
        return -(-len(self.labels) // self.classes)

    @property
    def label_shares(self) -> Tensor:
        return sum_to_one(self.labels.bincount(minlength=self.classes).float())


class Method(nn.Module):
    """A loss. State goes in buffers of fixed shape, and `forward` reads nothing back to the host."""

    class Config(Settings):
        """The method's own settings, which users set under `method.`."""

    config: Config
    views = Views()
    defaults: ClassVar[dict[str, Any]] = {}  # for the run's settings; a recipe overrides them
    clusters: ClassVar[bool] = False  # its outputs are clusters, to be matched to classes before scoring
    allows_sync_batchnorm: ClassVar[bool] = True

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__()
        self.task = task
        self.config = config or self.Config()

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        """`teacher` is the EMA model, and `progress` a device scalar that runs from 0 to 1."""
        raise NotImplementedError

    def smallest_sides(self, sides: Sides) -> Sides:
        """Of what the network is shown, given views of these sides."""
        return sides

    def stage(self, step: int) -> Stage:
        """What to ask of the loader from `step` on. Called at the start, on resuming, and whenever a stage ends."""
        return Stage(self.task.steps, self.views)

    def end_stage(self, step: int) -> None:
        """Work on the host before `step`, where a stage ends. A run that resumes within a stage may call it too."""

    def thresholds(self) -> Tensor | None:
        """Each class's threshold, for the metrics."""
        return None

    def finish(self, network: Network, heads: nn.Module) -> None:
        """A last change to a copy of the EMA network, before it is scored or saved. `heads` are the teacher's."""

    def outlier_scores(self, output: Output, heads: nn.Module) -> Tensor:
        """Higher for an image of none of the classes. `heads` are the teacher's."""
        return 1 - output.logits.softmax(dim=1).amax(dim=1)


class Supervised(Method):
    """Labels only."""

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        return Loss(F.cross_entropy(student(batch.labeled[0]).logits, batch.labels))


def ramp(progress: Tensor, share: float) -> Tensor:
    """From 0 to 1 over the first share of the run."""
    return (progress / share).clamp(max=1) if share else torch.ones_like(progress)


def masked_cross_entropy(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """The mean is over all rows, not over the accepted ones."""
    return (F.cross_entropy(logits, targets, reduction="none") * mask).mean()


def projection(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, inputs), nn.ReLU(), nn.Linear(inputs, PROJECTED))


def sum_to_one(values: Tensor) -> Tensor:
    return values / values.sum(dim=-1, keepdim=True).clamp(min=TINY)


def uniform(classes: int) -> Tensor:
    return torch.full((classes,), 1 / classes)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """F.one_hot reads the labels back to check them."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def last_of_each(ids: Tensor, valid: Tensor, spare: int) -> Tensor:
    """`ids`, with all but the last valid occurrence of each replaced by `spare`.

    A write through the result is the same on every device, and needs no boolean indexing.
    """
    ordered, order = torch.where(valid, ids, spare).sort(stable=True)
    following = F.pad(ordered[1:], (0, 1), value=spare)
    return ordered.scatter(0, order, torch.where(ordered != following, ordered, spare))
