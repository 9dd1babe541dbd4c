"""Mutual information between the predictions for several views, and clustering by it alone."""

import itertools
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fastssl.batch import Batch, Loss, Output, Views
from fastssl.distributed import all_mean
from fastssl.errors import UserError
from fastssl.methods.base import TINY, Method, Task
from fastssl.networks import Network, Student, Teacher
from fastssl.networks.interface import classifier_of

JUDGED_STEPS = 50  # about how many of the latest steps a sub-head is judged on


def mutual_information(logits: list[Tensor], balance: float = 1) -> Tensor:
    """The mean over all pairs of views: T-MI for three views, and IIC's objective for two.

    Views of shape (heads, rows, classes) give one value a head. A `balance` over 1 rewards even classes more.
    """
    probs = [view.softmax(dim=-1) for view in logits]
    joint = all_mean(torch.stack([p.mT @ q for p, q in itertools.combinations(probs, 2)]))
    joint = (joint + joint.mT) / (2 * probs[0].shape[-2])
    # I = H(X) + H(Y) - H(X, Y), and the two marginals are the same.
    return (2 * balance * _entropy(joint.sum(dim=-1)) - _entropy(joint.flatten(-2))).mean(dim=0)


def _entropy(probs: Tensor) -> Tensor:
    return -(probs * (probs + TINY).log()).sum(dim=-1)


class TMI(Method):
    """Clustering without labels. They serve only to name the clusters."""

    class Config(Method.Config):
        heads: PositiveInt = 1  # each finds clusters of its own, and the one with the lowest loss is kept
        repeats: Annotated[int, Field(ge=1, le=16)] = 1  # strong views of each image
        balance: PositiveFloat = 1  # IIC's λ

    config: Config
    objectives: Tensor
    views = Views(labeled=(), unlabeled=("plain", "weak", "strong"))
    clusters = True
    # Near uniform predictions the gradient all but vanishes, and SGD never leaves them.
    defaults = {"optimizer": "adamw", "lr": 0.003}

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        heads, repeats = self.config.heads, self.config.repeats
        self.views = self.views._replace(unlabeled=self.views.unlabeled + self.views.unlabeled[-1:] * (repeats - 1))
        # The network's classifier is the first head.
        self.sub_heads = nn.ModuleList(nn.Linear(task.features, task.classes) for _ in range(heads - 1))
        self.register_buffer("objectives", torch.zeros(heads), persistent=heads > 1)

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        if self.sub_heads and not student.ends_in_classifier:
            raise UserError("Sub-heads need a model that ends in one linear layer. Set method.heads=1.")
        repeats = self.config.repeats
        logits = [self.of_each_head(output) for output in student.together(*batch.unlabeled)]
        firsts, strong = [view.repeat(1, repeats, 1) for view in logits[:-repeats]], torch.cat(logits[-repeats:], dim=1)
        objectives = mutual_information([*firsts, strong], self.config.balance)
        self.objectives.lerp_(objectives.detach(), 1 / JUDGED_STEPS)
        with torch.no_grad():
            information = mutual_information([*firsts, strong]).mean()
        return Loss(torch.zeros_like(information), -objectives.mean(), statistics={"mutual_information": information})

    def of_each_head(self, output: Output) -> Tensor:
        return torch.stack([output.logits, *(head(output.features) for head in self.sub_heads)])

    def finish(self, network: Network, heads: nn.Module) -> None:
        if self.sub_heads and (best := int(self.objectives.argmax())):
            classifier_of(network).load_state_dict(heads.get_submodule(f"sub_heads.{best - 1}").state_dict())


class IIC(TMI):
    views = Views(labeled=(), unlabeled=("plain", "strong"))
