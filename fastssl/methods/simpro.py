"""SimPro (Du et al., 2024), for long-tailed labels and a pool whose classes have any shares."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from fastssl.batch import Batch, Loss, Stage, Views
from fastssl.distributed import all_mean, world_size
from fastssl.methods.base import TINY, Method, Task, masked_cross_entropy, one_hot, ramp, sum_to_one, uniform
from fastssl.methods.gates import FixedThreshold, Gate
from fastssl.methods.pacing import ramp_share
from fastssl.methods.thresholded import Gated, passes
from fastssl.networks import Student, Teacher
from fastssl.settings import Share

FEW_CLASSES = 10  # up to here the paper's settings for CIFAR-10 hold, and beyond it those for CIFAR-100
ROUND_STEPS = 500
# A short run has about this many rounds. In a shorter round the network cannot follow the priors, and they run away.
ROUNDS, SHORTEST_ROUND = 50, 40


class SimPro(Gated):
    """Learns the classes' shares, and adds their logs to the logits in training, so that the raw ones are balanced."""

    class Config(Method.Config):
        weight: NonNegativeFloat = 1
        threshold: Share | None = None
        adjustment: NonNegativeFloat | None = None  # c, the power of the priors
        momentum: Share = 0.9
        ramp: Share | None = None  # over which the labeled loss takes on its divisor
        round_steps: PositiveInt | None = None

    config: Config
    views = Views(unlabeled=("weak", "strong"))
    defaults = {"unlabeled_ratio": 2}
    priors: Tensor
    counts: Tensor

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        published = 2 if task.classes <= FEW_CLASSES else 1
        self.adjustment = published if self.config.adjustment is None else self.config.adjustment
        self.round_steps = self.config.round_steps or min(ROUND_STEPS, max(SHORTEST_ROUND, task.steps // ROUNDS))
        # Each has a row for the pool and a row for all images.
        self.register_buffer("priors", torch.stack([uniform(task.classes), task.label_shares]))
        self.register_buffer("counts", torch.zeros(2, task.classes))

    def make_gate(self) -> Gate:
        published = 0.95 if self.task.classes <= FEW_CLASSES else 0.2
        return FixedThreshold(self.task.classes, published if self.config.threshold is None else self.config.threshold)

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        for_pool, for_all = self.adjustment * self.priors.clamp(min=TINY).log()
        labeled, weak, strong = passes(self.task, batch, student)
        targets = (weak.logits + for_pool).softmax(dim=1)
        mask = self.gate(targets, batch.ids)
        accepted = mask @ targets
        everyone = accepted + one_hot(batch.labels, self.task.classes).sum(dim=0)
        self.counts += world_size() * all_mean(torch.stack([accepted, everyone]))

        # A labeled image comes round this much more often than one of the pool.
        oversampling = self.task.pool_size / len(self.task.labels) * len(batch.labels) / len(batch.ids)
        labeled_weight = 1 + (1 / oversampling - 1) * ramp(progress, ramp_share(self.task, self.config.ramp, 0))
        return Loss(
            labeled_weight * F.cross_entropy(labeled.logits + for_all, batch.labels),
            self.config.weight * masked_cross_entropy(strong.logits + for_all, targets, mask),
            targets.argmax(dim=1),
            mask,
            {"pool_imbalance": self.priors[0].max() / self.priors[0].min().clamp(min=TINY)},
        )

    def stage(self, step: int) -> Stage:
        return Stage(min(self.task.steps, (step // self.round_steps + 1) * self.round_steps), self.views)

    def end_stage(self, step: int) -> None:
        if step % self.round_steps == 0:
            seen = self.counts.sum(dim=1, keepdim=True) > 0
            self.priors.lerp_(sum_to_one(self.counts), (1 - self.config.momentum) * seen)
            self.counts.zero_()
