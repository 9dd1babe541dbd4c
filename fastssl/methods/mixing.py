"""Methods that train on mixed images and mixed targets."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.distributions import Dirichlet

from fastssl.batch import Batch, Loss, Views
from fastssl.methods.base import TINY, Method, Task, one_hot, ramp
from fastssl.methods.gates import Alignment
from fastssl.methods.pacing import is_short, ramp_share
from fastssl.networks import Student, Teacher
from fastssl.settings import Share

MIXMATCH_RAMP = 16_000  # steps, as in its paper; at full weight, a young network's guesses all fall into one class


def sharpen(probs: Tensor, temperature: float) -> Tensor:
    return (probs.clamp(min=TINY).log() / temperature).softmax(dim=1)


def draw_mix(rows: int, alpha: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each row, a partner and the share max(x, 1 - x) that it keeps of itself, with x ~ Beta(α, α)."""
    shares = Dirichlet(torch.full((rows, 2), alpha, device=device), validate_args=False).sample()
    return torch.rand(rows, device=device).argsort(), shares.amax(dim=1)


def mixup(images: Tensor, targets: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    partners, kept = draw_mix(len(images), alpha, images.device)
    return images[partners].lerp(images, kept[:, None, None, None]), targets[partners].lerp(targets, kept[:, None])


def rotate(images: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    """Each image by its quarter turns, and the turns made: an image that is not square keeps to half turns."""
    stride = 1 if images.shape[2] == images.shape[3] else 2
    turned, turns = images, turns - turns % stride
    for turn in range(stride, 4, stride):
        turned = torch.where((turns == turn)[:, None, None, None], images.rot90(turn, (2, 3)), turned)
    return turned.contiguous(memory_format=torch.channels_last), turns


class MixMatch(Method):
    class Config(Method.Config):
        weight: NonNegativeFloat = 100
        ramp: Share | None = None
        temperature: PositiveFloat = 0.5
        alpha: PositiveFloat = 0.5

    config: Config
    views = Views(unlabeled=("weak", "weak"))
    defaults = {"unlabeled_ratio": 1}

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        first, second = (student.guess(view, update_stats=False).logits.softmax(dim=1) for view in batch.unlabeled)
        guess = sharpen((first + second) / 2, self.config.temperature)
        targets = torch.cat([one_hot(batch.labels, self.task.classes), guess, guess])
        images, targets = mixup(torch.cat(batch.labeled + batch.unlabeled), targets, self.config.alpha)
        rows = len(batch.labels)
        labeled = F.cross_entropy(student(images[:rows]).logits, targets[:rows])
        unlabeled = F.mse_loss(student(images[rows:], update_stats=False).logits.softmax(dim=1), targets[rows:])
        share = ramp_share(self.task, self.config.ramp, shortest=MIXMATCH_RAMP)
        weight = self.config.weight * ramp(progress, share)
        statistics = {"squared_difference": unlabeled}
        return Loss(labeled, weight * unlabeled, guess.argmax(dim=1), torch.ones_like(guess[:, 0]), statistics)


class ReMixMatch(Method):
    class Config(Method.Config):
        weight: NonNegativeFloat = 1.5
        unmixed_weight: NonNegativeFloat = 0.5
        rotation_weight: NonNegativeFloat = 0.5
        ramp: Share | None = None
        temperature: PositiveFloat = 0.5
        alpha: PositiveFloat = 0.75
        momentum: Share = 0.999

    config: Config
    views = Views(unlabeled=("strong", "strong", "weak"))
    defaults = {"unlabeled_ratio": 1, "augment.policy": "ctaugment"}

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.align = Alignment(task.label_shares, self.config.momentum, is_short(task))
        self.rotation_head = nn.Linear(task.features, 4)

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        config, (strong, _, weak) = self.config, batch.unlabeled
        guess = sharpen(self.align(student.guess(weak, update_stats=False).logits.softmax(dim=1)), config.temperature)
        targets = torch.cat([one_hot(batch.labels, self.task.classes), guess, guess, guess])
        images, targets = mixup(torch.cat(batch.labeled + batch.unlabeled), targets, config.alpha)
        mixed = F.cross_entropy(student(images).logits, targets, reduction="none")
        rows = len(batch.labels)
        unmixed = F.cross_entropy(student(strong, update_stats=False).logits, guess)
        unlabeled = ramp(progress, ramp_share(self.task, config.ramp, 1 / 64)) * (
            config.weight * mixed[rows:].mean() + config.unmixed_weight * unmixed
        )

        turns = torch.arange(len(strong), device=strong.device) % 4  # the rows are in random order already
        turned, turns = rotate(strong, turns)
        rotation = F.cross_entropy(self.rotation_head(student(turned, update_stats=False).features), turns)
        unlabeled = unlabeled + config.rotation_weight * rotation
        statistics = {"mixed_loss": mixed[rows:].mean(), "unmixed_loss": unmixed, "rotation_loss": rotation}
        return Loss(mixed[:rows].mean(), unlabeled, guess.argmax(dim=1), torch.ones_like(guess[:, 0]), statistics)
