"""Gates decide how much each pseudo-label counts."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from fastssl.distributed import all_mean, gather
from fastssl.methods.base import TINY, Method, Task, last_of_each, one_hot, ramp, sum_to_one, uniform
from fastssl.methods.pacing import Pace, add_counter, is_short
from fastssl.settings import Share

FADE = 0.4  # the share of a short run by which CPL's warm-up is over
MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "convex": lambda beta: beta / (2 - beta),
    "linear": lambda beta: beta,
    "concave": lambda beta: beta.log1p() / math.log(2),
}


class GateConfig(Method.Config):
    threshold: Share = 0.95
    curriculum: bool = False
    mapping: Literal["convex", "linear", "concave"] = "convex"
    warmup: bool | None = None  # unset, it is on, and fades out in a short run
    floor: Share = 0  # of the threshold; CPL takes a rare class for a hard one, and would let anything in


class Gate(nn.Module):
    def forward(self, scores: Tensor, ids: Tensor) -> Tensor:
        """A weight in [0, 1] for each row. Scores are in [0, 1] too: a softmax, or similarities to the templates."""
        raise NotImplementedError

    def thresholds(self) -> Tensor | None:
        return None


def threshold_gate(task: Task, config: GateConfig) -> Gate:
    if config.curriculum:
        fades = config.warmup is None and is_short(task)
        fade_rows = FADE * task.steps * task.unlabeled_batch if fades else 0
        return Curriculum(task.classes, task.pool_size, config, fade_rows)
    return FixedThreshold(task.classes, config.threshold)


class FixedThreshold(Gate):
    def __init__(self, classes: int, threshold: float) -> None:
        super().__init__()
        self.classes, self.threshold = classes, threshold

    def forward(self, scores: Tensor, ids: Tensor) -> Tensor:
        return (scores.amax(dim=1) >= self.threshold).float()

    def thresholds(self) -> Tensor:
        return torch.full((self.classes,), self.threshold)


class Curriculum(Gate):
    """FlexMatch's Curriculum Pseudo Labeling. The counts are kept up to date, so a step never scans the pool."""

    latest: Tensor
    counts: Tensor
    seen: Tensor

    def __init__(self, classes: int, pool_size: int, config: GateConfig, fade_rows: float = 0) -> None:
        """Warm-up ends once most of the pool is confident, or else by degrees over the first `fade_rows` seen."""
        super().__init__()
        self.config, self.pool_size, self.fade_rows = config, pool_size, fade_rows
        if fade_rows:
            add_counter(self, "seen")
        # The paper's û and σ. "Unused" is one more class, the last; a spare last slot takes writes that must not count.
        self.unused = classes
        self.register_buffer("latest", torch.full((pool_size + 1,), self.unused, dtype=torch.int32))
        self.register_buffer("counts", torch.tensor([0] * classes + [pool_size]))

    def thresholds(self) -> Tensor:
        learned = self.counts[:-1]
        beta = learned / (learned if self.config.warmup is False else self.counts).max().clamp(min=1)
        if self.fade_rows:
            beta = beta.lerp(learned / learned.max().clamp(min=1), self.faded())
        return self.config.threshold * MAPPINGS[self.config.mapping](beta).clamp(min=self.config.floor)

    def forward(self, scores: Tensor, ids: Tensor) -> Tensor:
        confidence, labels = scores.max(dim=1)
        mask = confidence >= self.thresholds().index_select(0, labels)
        confident = confidence >= self.config.threshold
        # Until thresholds rise, the first guesses all pass, and a short run would never unlearn them.
        weight = torch.where(confident, 1, self.faded() * confidence / self.config.threshold) if self.fade_rows else 1.0
        self.update(*gather(ids, labels, confident))
        return mask * weight

    def faded(self) -> Tensor:
        return ramp(self.seen, self.fade_rows)

    def update(self, ids: Tensor, labels: Tensor, confident: Tensor) -> None:
        slots = last_of_each(ids, confident, self.pool_size)
        new = torch.where(slots == self.pool_size, self.unused, labels).int()
        ones = torch.ones_like(slots)
        self.counts.index_add_(0, self.latest.index_select(0, slots), ones, alpha=-1).index_add_(0, new, ones)
        self.latest[slots] = new
        if self.fade_rows:
            self.seen += len(ids)


class SelfAdaptiveThreshold(Gate):
    """FreeMatch: running means of the confidence, the softmax and the predicted class set the thresholds."""

    means: Tensor

    def __init__(self, classes: int, momentum: float, warm: bool = False) -> None:
        super().__init__()
        self.classes, self.pace = classes, Pace(momentum, warm)
        self.register_buffer("means", torch.full((1 + 2 * classes,), 1 / classes))

    def statistics(self) -> tuple[Tensor, ...]:
        """The paper's global threshold, mean softmax and histogram."""
        return self.means.split([1, self.classes, self.classes])

    def thresholds(self) -> Tensor:
        confidence, softmax, _ = self.statistics()
        return confidence * softmax / softmax.max()

    def forward(self, scores: Tensor, ids: Tensor) -> Tensor:
        confidence, labels = scores.max(dim=1)
        seen = torch.cat([confidence[:, None], scores, one_hot(labels, self.classes)], dim=1).mean(dim=0)
        self.means.lerp_(all_mean(seen), self.pace())
        return (confidence >= self.thresholds()[labels]).float()


class Alignment(nn.Module):
    """Distribution alignment: rescale predictions so that their running mean approaches a prior."""

    prior: Tensor
    mean: Tensor

    def __init__(self, prior: Tensor, momentum: float, warm: bool = False) -> None:
        super().__init__()
        self.pace = Pace(momentum, warm)
        self.register_buffer("prior", prior)
        self.register_buffer("mean", uniform(len(prior)))

    def forward(self, probs: Tensor, reference: Tensor | None = None) -> Tensor:
        """With `reference` predictions, the prior is a running mean of those."""
        share = self.pace()
        self.mean.lerp_(all_mean(probs.mean(dim=0)), share)
        if reference is not None:
            self.prior.lerp_(all_mean(reference.mean(dim=0)), share)
        return sum_to_one(probs * self.prior / self.mean.clamp(min=TINY))


class Popularity(nn.Module):
    """The log of each class's running share of the predictions, over about the last 50 images a class."""

    shares: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.rate = min(1.0, task.unlabeled_batch / (50 * task.classes))
        self.register_buffer("shares", uniform(task.classes))

    def forward(self, probs: Tensor) -> Tensor:
        return self.shares.lerp_(all_mean(probs.mean(dim=0)), self.rate).clamp(min=TINY).log()


class TruncatedGaussian(Gate):
    """SoftMatch: full weight above the running mean of the aligned confidence, and a Gaussian below it."""

    moments: Tensor

    def __init__(self, classes: int, momentum: float, warm: bool = False) -> None:
        super().__init__()
        self.pace, self.align = Pace(momentum, warm), Alignment(uniform(classes), momentum, warm)
        self.register_buffer("moments", torch.tensor([1 / classes, 1]))

    def forward(self, scores: Tensor, ids: Tensor) -> Tensor:
        confidence = self.align(scores).amax(dim=1)
        (everyone,) = gather(confidence)
        seen = torch.stack([everyone.mean(), everyone.var(correction=min(1, len(everyone) - 1))])
        mean, variance = self.moments.lerp_(seen, self.pace())
        return torch.exp(-((confidence - mean).clamp(max=0) ** 2) / (variance / 2).clamp(min=TINY))
