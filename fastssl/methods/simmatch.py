"""SimMatch (Zheng et al., 2022)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fastssl.batch import Batch, Loss, Views
from fastssl.distributed import gather
from fastssl.methods.base import PROJECTED, Task, last_of_each, masked_cross_entropy, projection, sum_to_one, uniform
from fastssl.methods.gates import Alignment, GateConfig
from fastssl.methods.pacing import is_short, start_step, step_at
from fastssl.methods.thresholded import Gated, passes
from fastssl.networks import Student, Teacher
from fastssl.settings import Share


class SimMatch(Gated):
    """Two views agree on their class and on which labeled images they are like, and each guess corrects the other."""

    class Config(GateConfig):
        weight: NonNegativeFloat = 1
        instance_weight: NonNegativeFloat = 1
        temperature: PositiveFloat = 0.1
        smoothing: Share = 0.1  # the neighbours' share in the class target
        momentum: Share = 0.999
        bank_momentum: Share = 0.7
        start: Share | None = None  # of all that uses the bank

    config: Config
    views = Views(unlabeled=("weak", "strong"))
    bank: Tensor
    bank_ids: Tensor
    bank_labels: Tensor

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.start = start_step(task, self.config.start, published=1024, latest=0.1)
        self.align = Alignment(uniform(task.classes), self.config.momentum, is_short(task))
        self.project = projection(task.features)
        ids, order = task.labeled.sort()
        self.register_buffer("bank", torch.zeros(len(ids) + 1, PROJECTED))  # the last slot is the spare
        self.register_buffer("bank_ids", ids, persistent=False)
        self.register_buffer("bank_labels", task.labels[order], persistent=False)

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        config, started = self.config, step_at(self.task, progress) >= self.start
        labeled, weak, strong = passes(self.task, batch, student)
        keys = self.bank[:-1].T / config.temperature
        with torch.no_grad():
            semantic = self.align(weak.logits.softmax(dim=1))
            instance = (self.embed(weak.features) @ keys).softmax(dim=1)
            instance_target = sum_to_one(instance * semantic[:, self.bank_labels])
            by_class = torch.zeros_like(semantic).index_add_(1, self.bank_labels, instance)
            class_target = semantic.lerp(by_class, config.smoothing * started)
            self.remember(self.embed(labeled.features), batch.labeled_ids)

        mask = self.gate(class_target, batch.ids)
        class_loss = masked_cross_entropy(strong.logits, class_target, mask)
        instance_loss = F.cross_entropy(self.embed(strong.features) @ keys, instance_target)
        return Loss(
            F.cross_entropy(labeled.logits, batch.labels),
            config.weight * class_loss + config.instance_weight * started * instance_loss,
            class_target.argmax(dim=1),
            mask,
            {"class_loss": class_loss, "instance_loss": instance_loss},
        )

    def embed(self, features: Tensor) -> Tensor:
        return F.normalize(self.project(features))

    def remember(self, embeddings: Tensor, ids: Tensor) -> None:
        embeddings, ids = gather(embeddings, ids)
        spare = len(self.bank_ids)
        slots = last_of_each(torch.searchsorted(self.bank_ids, ids), ids >= 0, spare)
        moved = F.normalize(embeddings.lerp(self.bank[slots], self.config.bank_momentum))
        self.bank[slots] = moved * (slots != spare)[:, None]
