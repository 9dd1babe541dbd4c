"""Methods that ask for the same prediction under noise."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fastssl.batch import Batch, Loss, Views
from fastssl.methods.base import Method, ramp
from fastssl.networks import Student
from fastssl.settings import Settings, Share


class PiModel(Method):
    class Config(Settings):
        weight: NonNegativeFloat = 10
        ramp: Share = 0.4

    views = Views(unlabeled=("weak", "weak"))
    defaults = {"unlabeled_ratio": 1}

    def forward(self, batch: Batch, student: Student, teacher: Student, progress: Tensor) -> Loss:
        first, second = batch.unlabeled
        labeled = student(batch.labeled[0]).logits
        target = self.guide(student, teacher).guess(first, update_stats=False).logits.softmax(dim=1)
        difference = F.mse_loss(student(second, update_stats=False).logits.softmax(dim=1), target)
        return Loss(
            F.cross_entropy(labeled, batch.labels), self.config.weight * ramp(progress, self.config.ramp) * difference
        )

    def guide(self, student: Student, teacher: Student) -> Student:
        return student


class MeanTeacher(PiModel):
    class Config(PiModel.Config):
        weight: NonNegativeFloat = 50

    def guide(self, student: Student, teacher: Student) -> Student:
        return teacher


class VAT(Method):
    """Virtual adversarial training, with entropy minimisation."""

    class Config(Settings):
        weight: NonNegativeFloat = 1
        ramp: Share = 0.4
        radius: PositiveFloat = 6
        entropy: NonNegativeFloat = 0.06
        probe: PositiveFloat = 0.02  # the power iteration's noise in each pixel; the paper's would round to 0 in bf16

    views = Views(unlabeled=("weak",))
    defaults = {"unlabeled_ratio": 1}

    def forward(self, batch: Batch, student: Student, teacher: Student, progress: Tensor) -> Loss:
        (images,) = batch.unlabeled
        labeled = student(batch.labeled[0]).logits
        clean = student(images, update_stats=False).logits.log_softmax(dim=1)
        target = clean.detach()

        def divergence(change: Tensor) -> Tensor:
            changed = student(images + change, update_stats=False).logits.log_softmax(dim=1)
            return F.kl_div(changed, target, log_target=True, reduction="batchmean")

        with torch.no_grad():
            slope = torch.func.grad(divergence)(self.config.probe * torch.randn_like(images))
            worst = self.config.radius * F.normalize(slope, dim=(1, 2, 3), eps=1e-20)  # type: ignore[arg-type]
        adversarial = self.config.weight * ramp(progress, self.config.ramp) * divergence(worst)
        entropy = -(clean.exp() * clean).sum(dim=1).mean()
        return Loss(F.cross_entropy(labeled, batch.labels), adversarial + self.config.entropy * entropy)
