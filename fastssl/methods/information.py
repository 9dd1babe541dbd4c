"""Mutual information between the predictions for several views, and clustering by it alone."""

import itertools

import torch
from torch import Tensor

from fastssl.batch import Batch, Loss, Views
from fastssl.distributed import all_mean
from fastssl.methods.base import TINY, Method
from fastssl.networks import Student, Teacher


def mutual_information(logits: list[Tensor]) -> Tensor:
    """The mean over all pairs of views: T-MI for three views, and IIC's objective for two."""
    probs = [view.softmax(dim=1) for view in logits]
    joint = all_mean(torch.stack([p.T @ q for p, q in itertools.combinations(probs, 2)]))
    joint = (joint + joint.mT) / (2 * len(probs[0]))
    # I = H(X) + H(Y) - H(X, Y), and the two marginals are the same.
    return (2 * _entropy(joint.sum(dim=2)) - _entropy(joint)) / len(joint)


def _entropy(probs: Tensor) -> Tensor:
    return -(probs * (probs + TINY).log()).sum()


class TMI(Method):
    """Clustering without labels. They serve only to name the clusters."""

    views = Views(labeled=(), unlabeled=("plain", "weak", "strong"))
    clusters = True
    # Near uniform predictions the gradient all but vanishes, and SGD never leaves them.
    defaults = {"optimizer": "adamw", "lr": 0.003}

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        information = mutual_information([output.logits for output in student.together(*batch.unlabeled)])
        return Loss(torch.zeros_like(information), -information, statistics={"mutual_information": information})


class IIC(TMI):
    views = Views(labeled=(), unlabeled=("plain", "strong"))
