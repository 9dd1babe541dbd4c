"""Unsupervised Semantic Aggregation and Deformable Template Matching (Han et al., 2020)."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from fastssl.batch import Batch, Loss, Output, Stage, Views
from fastssl.distributed import all_mean
from fastssl.methods.bank import MemoryBank
from fastssl.methods.base import Task, masked_cross_entropy, ramp
from fastssl.methods.gates import GateConfig
from fastssl.methods.information import mutual_information
from fastssl.methods.pacing import is_short, ramp_share, start_step, step_at
from fastssl.methods.templates import SIMILARITY, QueueConfig, Templates
from fastssl.methods.thresholded import Gated
from fastssl.networks import Student, Teacher
from fastssl.settings import Share


class USADTM(Gated):
    class Config(QueueConfig, GateConfig):
        threshold: Share = SIMILARITY  # τ, on the cosine
        weight: NonNegativeFloat | None = None  # of the matched labels' loss
        tmi_weight: NonNegativeFloat | None = None  # α
        bank_size: NonNegativeFloat = 2  # times the labels a class
        labeled_view: Literal["weak", "strong"] = "weak"
        matching_start: Share | None = None
        tmi_start: Share = 20 / 1024
        bank_start: Share | None = None
        round_steps: PositiveInt | None = None

    config: Config
    views = Views(unlabeled=("weak", "strong", "plain"))
    defaults = {"augment.count": 2, "augment.probability": 0.5}

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        # T-MI is what keeps the classes even while the matches are still poor, as they are throughout a short run.
        alpha = 1 if is_short(task) else 0.1
        self.tmi_weight = alpha if self.config.tmi_weight is None else self.config.tmi_weight
        self.tmi_ramp = ramp_share(task, None, published=0) if self.config.tmi_weight is None else 0
        self.matching_start = start_step(task, self.config.matching_start, published=2048, latest=0.15)
        self.bank_start = start_step(task, self.config.bank_start, published=21_504, latest=0.7)
        self.views = Views(
            labeled=("weak", "strong") if self.config.labeled_view == "strong" else ("weak",),
            unlabeled=("weak", "strong", "plain") if self.tmi_weight else ("weak", "strong"),
        )
        self.templates = Templates(task, self.config)
        capacity = math.ceil(self.config.bank_size * task.labels_per_class)
        self.bank = MemoryBank(task, capacity) if capacity else None
        # The paper's runs have 1,024 rounds. In a short run a round would see too little of the pool to choose from.
        one_pass = min(task.pool_size / task.unlabeled_batch, task.steps / 16)
        self.round_steps = self.config.round_steps or math.ceil(max(task.steps / 1024, one_pass))

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        config, statistics = self.config, {}
        # A stage without T-MI asks for no plain view.
        weak_labeled, labeled, weak, strong, *plain = self.passes(batch, student)
        information = progress.new_zeros(())
        if plain:
            information = statistics["tmi"] = mutual_information([plain[0].logits, weak.logits, strong.logits])

        self.templates.push(weak_labeled.features, batch.labels)
        similarities, matched = self.templates(weak.features)
        pseudo_labels, probs = similarities.argmax(dim=1), weak.logits.detach().softmax(dim=1)
        mask = self.gate(similarities, batch.ids) * matched * (step_at(self.task, progress) >= self.matching_start)
        accepted_share = all_mean(mask.mean()).clamp(min=1 / self.task.unlabeled_batch)
        trust = mask
        weight: Tensor | float = 1 if config.weight is None else config.weight
        if config.weight is None and is_short(self.task):
            # Young features match most rows, and the classifier knows better which of them are right.
            trust = mask * probs.gather(1, pseudo_labels[:, None])[:, 0] ** 2
            weight = accepted_share  # which makes the divisor FixMatch's, or the few first matches would count too much
        matching = masked_cross_entropy(strong.logits, pseudo_labels, trust) / accepted_share
        statistics |= {"matching_loss": matching, "matched_share": matched.float().mean()}

        recruited = None
        if self.bank is not None:
            recruited = self.bank.recruited[batch.ids]
            confidence, predicted = probs.max(dim=1)
            self.bank.note(batch.ids, predicted, confidence * mask * (predicted == pseudo_labels))
        alpha = self.tmi_weight * ramp(progress, self.tmi_ramp)
        unlabeled = weight * matching - alpha * information
        supervised = F.cross_entropy(labeled.logits, batch.labels)
        return Loss(supervised, unlabeled, pseudo_labels, mask, statistics, recruited)

    def passes(self, batch: Batch, student: Student) -> list[Output]:
        """For the templates, the labeled loss and each unlabeled view. Templates and queries share one BatchNorm."""
        weak, strong, *plain = batch.unlabeled
        if not is_short(self.task):
            outputs = student.together(*batch.labeled, *batch.unlabeled)
            return [outputs[0], *outputs[len(batch.labeled) - 1 :]]
        with torch.no_grad():  # a short run gains more from twice the images than from these views' gradients
            templates, queries, *others = student.together(batch.labeled[0], weak, *plain)
        return [templates, student(batch.labeled[-1]), queries, student(strong, update_stats=False), *others]

    def stage(self, step: int) -> Stage:
        steps, views, recruits = self.task.steps, self.views, None
        ends = [steps]
        if step < (tmi_start := round(self.config.tmi_start * steps)):
            views = views._replace(unlabeled=("weak", "strong"))
            ends.append(tmi_start)
        if self.bank is not None:
            recruits = self.bank.recruits()
            ends.append((step // self.round_steps + 1) * self.round_steps)
        return Stage(min(ends), views, recruits)

    def end_stage(self, step: int) -> None:
        if self.bank is not None and step % self.round_steps == 0:
            # The bank grows evenly, and is full halfway through what is left of the run when it starts.
            grown = 2 * (step - self.bank_start) / max(1, self.task.steps - self.bank_start)
            self.bank.close_round(math.ceil(self.bank.members.shape[1] * min(1, grown)))
