"""USADTM's deformable template matching."""

from typing import NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from fastssl.distributed import all_mean, gather
from fastssl.methods.base import Method, Task, last_of_each

SIMILARITY = 0.85


class QueueConfig(Method.Config):
    queue_length: PositiveInt = 5  # times the labels a class
    queue_megabytes: PositiveFloat = 1024  # a cap on all the queues together
    relative: bool = False  # scale the cosines up to those of the network that the threshold was tuned on


class Match(NamedTuple):
    similarities: Tensor  # (n, classes) cosines, in [0, 1]; all zero in a row that is not matched
    matched: Tensor  # (n,) whether the nearest template by cosine is also the nearest by distance


class Templates(nn.Module):
    """A queue of labeled features for each class. Its mean, the template, comes from a running sum."""

    queues: Tensor
    sums: Tensor
    pushed: Tensor

    def __init__(self, task: Task, config: QueueConfig) -> None:
        super().__init__()
        affordable = int(config.queue_megabytes * 2**20 / (4 * task.classes * task.features))
        self.length = max(1, min(config.queue_length * task.labels_per_class, affordable))
        self.relative, self.spare = config.relative, task.classes * self.length
        self.register_buffer("queues", torch.zeros(self.spare + 1, task.features))
        self.register_buffer("sums", torch.zeros(task.classes, task.features))
        self.register_buffer("pushed", torch.zeros(task.classes, dtype=torch.int64))

    @torch.no_grad()
    def push(self, features: Tensor, labels: Tensor) -> None:
        features, labels = gather(features, labels)
        earlier_in_class = (labels[:, None] == labels).tril(-1).sum(dim=1)
        slots = labels * self.length + (self.pushed[labels] + earlier_in_class) % self.length
        slots = last_of_each(slots, slots >= 0, self.spare)  # a batch may bring more of a class than its queue holds
        features = features * (slots != self.spare)[:, None]
        self.sums.index_add_(0, labels, features - self.queues[slots])
        self.queues[slots] = features
        self.pushed.index_add_(0, labels, torch.ones_like(labels))

    @torch.no_grad()
    def forward(self, features: Tensor) -> Match:
        filled = self.pushed.clamp(1, self.length)
        dots, norms = features @ self.sums.T / filled, self.sums.norm(dim=1) / filled
        empty = self.pushed == 0
        cosines = (dots / (features.norm(dim=1, keepdim=True) * norms).clamp(min=1e-12)).masked_fill(empty, -1)
        distances = (norms**2 - 2 * dots).masked_fill(empty, torch.inf)  # squared, less the feature's own norm
        best, nearest = cosines.max(dim=1)
        matched = (nearest == distances.argmin(dim=1)) & (best >= 0)
        if self.relative:
            cosines = (cosines * (SIMILARITY / all_mean(best.mean()).clamp(1e-3, SIMILARITY))).clamp(max=1)
        return Match(cosines.clamp(min=0) * matched[:, None], matched)
