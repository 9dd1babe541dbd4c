"""Methods that ask for the same prediction under noise."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fastssl.batch import Batch, Loss, Views
from fastssl.methods.base import TINY, Method, ramp
from fastssl.methods.pacing import ramp_share
from fastssl.networks import Student, Teacher
from fastssl.settings import Share

INNER_SCALE = 64  # VAT's largest gradient in a logit: far from both ends of fp16's range


class PiModel(Method):
    class Config(Method.Config):
        weight: NonNegativeFloat = 10
        ramp: Share | None = None

    config: Config
    views = Views(unlabeled=("weak", "weak"))
    defaults = {"unlabeled_ratio": 1}

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        first, second = batch.unlabeled
        labeled = student(batch.labeled[0]).logits
        target = self.guide(student, teacher).guess(first, update_stats=False).logits.softmax(dim=1)
        difference = F.mse_loss(student(second, update_stats=False).logits.softmax(dim=1), target)
        weight = self.config.weight * ramp(progress, ramp_share(self.task, self.config.ramp))
        statistics = {"squared_difference": difference}
        return Loss(F.cross_entropy(labeled, batch.labels), weight * difference, statistics=statistics)

    def guide(self, student: Student, teacher: Teacher) -> Student:
        return student


class MeanTeacher(PiModel):
    class Config(PiModel.Config):
        weight: NonNegativeFloat = 50

    def guide(self, student: Student, teacher: Teacher) -> Student:
        return teacher


class VAT(Method):
    """Virtual adversarial training, with entropy minimisation."""

    class Config(Method.Config):
        weight: NonNegativeFloat = 1
        ramp: Share | None = None
        radius: PositiveFloat = 6
        entropy: NonNegativeFloat = 0.06
        probe: PositiveFloat = 0.02  # the power iteration's noise in each pixel; the paper's would round to 0 in bf16

    config: Config
    views = Views(unlabeled=("weak",))
    defaults = {"unlabeled_ratio": 1}
    allows_sync_batchnorm = False  # torch.func cannot differentiate it

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        config, (images,) = self.config, batch.unlabeled
        labeled = student(batch.labeled[0]).logits
        clean = student(images, update_stats=False).logits.log_softmax(dim=1)
        target = clean.detach()

        worst = config.radius * self.worst_direction(student, images, target.exp())
        changed = student(images + worst, update_stats=False).logits.log_softmax(dim=1)
        divergence = F.kl_div(changed, target, log_target=True, reduction="batchmean")
        entropy = -(clean.exp() * clean).sum(dim=1).mean()
        unlabeled = (
            config.weight * ramp(progress, ramp_share(self.task, config.ramp)) * divergence + config.entropy * entropy
        )
        statistics = {"divergence": divergence, "entropy": entropy}
        return Loss(F.cross_entropy(labeled, batch.labels), unlabeled, statistics=statistics)

    @torch.no_grad()
    def worst_direction(self, student: Student, images: Tensor, probs: Tensor) -> Tensor:
        """One power iteration: the gradient of the divergence from `probs`, a little way from each image."""

        def scaled_divergence(change: Tensor) -> Tensor:
            logits = student(images + change, update_stats=False).logits
            slope = logits.detach().softmax(dim=1) - probs  # of the divergence, in the logits
            # No loss scaler sees this gradient, and fp16 would round it to zero. Only its direction matters.
            return (logits * (INNER_SCALE * slope / slope.abs().amax().clamp(min=TINY))).sum()

        gradient = torch.func.grad(scaled_divergence)(self.config.probe * torch.randn_like(images))
        finite = gradient.nan_to_num(posinf=0, neginf=0)
        return F.normalize(finite, dim=(1, 2, 3), eps=1e-20)  # type: ignore[arg-type]
