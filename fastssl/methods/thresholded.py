"""Methods that train on gated pseudo-labels: FixMatch, UDA, Pseudo-Label, their curriculum forms and successors."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from fastssl.batch import Batch, Loss, Output, Views
from fastssl.distributed import all_mean
from fastssl.methods.base import TINY, Method, Task, masked_cross_entropy, one_hot, ramp, sum_to_one
from fastssl.methods.gates import Gate, GateConfig, Popularity, SelfAdaptiveThreshold, TruncatedGaussian, threshold_gate
from fastssl.methods.pacing import is_short, ramp_share
from fastssl.methods.templates import SIMILARITY, QueueConfig, Templates
from fastssl.networks import Student, Teacher
from fastssl.settings import Share

Term = tuple[Tensor, dict[str, Tensor]]  # a weighted loss, and statistics of it


def passes(task: Task, batch: Batch, student: Student, joint: bool | None = None) -> list[Output]:
    """For the labeled, the weak and the strong view. What shares a pass shares BatchNorm's statistics."""
    (labeled,), (weak, strong) = batch.labeled, batch.unlabeled
    if joint:
        return student.together(labeled, weak, strong)
    guess = student.guess(weak)
    if joint is None and is_short(task):  # too short to learn to live with the strong views' statistics
        return [student(labeled), guess, student(strong, update_stats=False)]
    on_labeled, on_strong = student.together(labeled, strong)
    return [on_labeled, guess, on_strong]


class Gated(Method):
    def __init__(self, task: Task, config: Method.Config | None = None) -> None:
        super().__init__(task, config)
        self.gate = self.make_gate()

    def make_gate(self) -> Gate:
        assert isinstance(self.config, GateConfig), "without a threshold, a method makes its own gate"
        return threshold_gate(self.task, self.config)

    def thresholds(self) -> Tensor | None:
        return self.gate.thresholds()


class WeakToStrong(Gated):
    """The weak view's guess, where the gate lets it through, is the target for the strong view."""

    class Config(Method.Config):
        weight: NonNegativeFloat = 1
        joint: bool | None = None  # true is the reference's single pass
        debias: NonNegativeFloat = 0

    config: Config
    views = Views(unlabeled=("weak", "strong"))

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.popularity = Popularity(task) if self.config.debias else None

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        labeled, weak, strong = passes(self.task, batch, student, self.config.joint)
        if self.popularity is not None:
            # A class that is losing its images wins pseudo-labels more easily, and must win the loss by more.
            bias = self.config.debias * self.popularity(weak.logits.detach().softmax(dim=1))
            weak, strong = weak._replace(logits=weak.logits - bias), strong._replace(logits=strong.logits + bias)
        pseudo_labels, mask = self.pseudo_label(batch, weak, labeled)
        unlabeled, statistics = self.unlabeled_loss(weak.logits.detach(), strong.logits, pseudo_labels, mask)
        return Loss(F.cross_entropy(labeled.logits, batch.labels), unlabeled, pseudo_labels, mask, statistics)

    def pseudo_label(self, batch: Batch, weak: Output, labeled: Output) -> tuple[Tensor, Tensor]:
        """Each row's class, and how much it counts."""
        probs = weak.logits.detach().softmax(dim=1)
        return probs.argmax(dim=1), self.gate(probs, batch.ids)

    def unlabeled_loss(self, weak: Tensor, strong: Tensor, pseudo_labels: Tensor, mask: Tensor) -> Term:
        return self.config.weight * masked_cross_entropy(strong, pseudo_labels, mask), {}


class FixMatch(WeakToStrong):
    class Config(QueueConfig, GateConfig, WeakToStrong.Config):
        source: Literal["classifier", "templates"] = "classifier"

        @model_validator(mode="before")
        @classmethod
        def _for_templates(cls, given: dict[str, Any]) -> dict[str, Any]:
            """The threshold is on a cosine, and BatchNorm must treat templates and queries alike."""
            return {"threshold": SIMILARITY, "joint": True} | given if given.get("source") == "templates" else given

    config: Config

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.templates = Templates(task, self.config) if self.config.source == "templates" else None

    def pseudo_label(self, batch: Batch, weak: Output, labeled: Output) -> tuple[Tensor, Tensor]:
        if self.templates is None:
            return super().pseudo_label(batch, weak, labeled)
        self.templates.push(labeled.features, batch.labels)
        similarities, matched = self.templates(weak.features)
        return similarities.argmax(dim=1), self.gate(similarities, batch.ids) * matched


class FlexMatch(FixMatch):
    class Config(FixMatch.Config):
        curriculum: bool = True


class UDA(WeakToStrong):
    class Config(GateConfig, WeakToStrong.Config):
        threshold: Share = 0.8
        temperature: PositiveFloat = 0.4

    config: Config

    def unlabeled_loss(self, weak: Tensor, strong: Tensor, pseudo_labels: Tensor, mask: Tensor) -> Term:
        sharpened = (weak / self.config.temperature).softmax(dim=1)
        return self.config.weight * masked_cross_entropy(strong, sharpened, mask), {}


class FlexUDA(UDA):
    class Config(UDA.Config):
        curriculum: bool = True


class PseudoLabel(Gated):
    class Config(GateConfig):
        weight: NonNegativeFloat = 1
        ramp: Share | None = None

    config: Config
    views = Views(unlabeled=("weak",))
    defaults = {"unlabeled_ratio": 1}

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        labeled = student(batch.labeled[0]).logits
        weak = student(batch.unlabeled[0], update_stats=False).logits
        pseudo_labels, mask = weak.argmax(dim=1), self.gate(weak.detach().softmax(dim=1), batch.ids)
        weight = self.config.weight * ramp(progress, ramp_share(self.task, self.config.ramp))
        unlabeled = weight * masked_cross_entropy(weak, pseudo_labels, mask)
        return Loss(F.cross_entropy(labeled, batch.labels), unlabeled, pseudo_labels, mask)


class FlexPL(PseudoLabel):
    class Config(PseudoLabel.Config):
        curriculum: bool = True


class Adaptive(WeakToStrong):
    """The gate follows the network's own confidence, so many rows pass however little the network knows."""

    class Config(WeakToStrong.Config):
        momentum: Share = 0.999
        by_confidence: bool | None = None  # unset, it is on in a short run

    config: Config

    def unlabeled_loss(self, weak: Tensor, strong: Tensor, pseudo_labels: Tensor, mask: Tensor) -> Term:
        if is_short(self.task) if self.config.by_confidence is None else self.config.by_confidence:
            mask = mask * weak.softmax(dim=1).amax(dim=1)
        return super().unlabeled_loss(weak, strong, pseudo_labels, mask)


class FreeMatch(Adaptive):
    class Config(Adaptive.Config):
        fairness: NonNegativeFloat = 0.001

    config: Config
    gate: SelfAdaptiveThreshold

    def make_gate(self) -> Gate:
        return SelfAdaptiveThreshold(self.task.classes, self.config.momentum, is_short(self.task))

    def unlabeled_loss(self, weak: Tensor, strong: Tensor, pseudo_labels: Tensor, mask: Tensor) -> Term:
        _, softmax, histogram = self.gate.statistics()
        accepted = torch.stack([mask @ strong.softmax(dim=1), mask @ one_hot(strong.argmax(dim=1), self.task.classes)])
        batch_softmax, batch_histogram = all_mean(accepted)
        expected, seen = _ratio(softmax, histogram), _ratio(batch_softmax, batch_histogram)
        fairness = (expected * (seen + TINY).log()).sum() * (batch_histogram.sum() > 0)
        consistency, _ = super().unlabeled_loss(weak, strong, pseudo_labels, mask)
        return consistency + self.config.fairness * fairness, {"fairness": fairness}


def _ratio(softmax: Tensor, histogram: Tensor) -> Tensor:
    """Normalised, and zero for a class that was never predicted."""
    return sum_to_one(softmax * (histogram > 0) / histogram.clamp(min=TINY))


class SoftMatch(Adaptive):
    def make_gate(self) -> Gate:
        return TruncatedGaussian(self.task.classes, self.config.momentum, is_short(self.task))
