"""The method of the `sprint` recipe: the parts of ReMixMatch and Mean Teacher that pay in a short run."""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torchvision.transforms.v2.functional import center_crop

from fastssl.batch import Batch, Loss, Views
from fastssl.distributed import all_mean
from fastssl.methods.base import TINY, Method, Task
from fastssl.methods.gates import Alignment
from fastssl.methods.mixing import rotate, sharpen
from fastssl.networks import Student, Teacher
from fastssl.settings import Share, Sides

DRAWS = 4096  # evenly spread numbers, from which a row's rotation is chosen


class SprintMatch(Method):
    """Every strong view learns the teacher's aligned, sharpened guess. Early on, some learn their rotation instead."""

    class Config(Method.Config):
        weight: NonNegativeFloat = 3
        ramp: Share = 0.25
        ramp_rows: NonNegativeFloat = 0  # the ramp lasts for at least so many unlabeled rows a label
        temperature: PositiveFloat = 0.5
        momentum: Share = 0.9
        smoothing: Share = 0.1
        rotated: Share = 0.4  # of the strong views at the start; it falls to none at the end
        labeled_view: Literal["weak", "strong"] = "weak"
        crop: Annotated[float, Field(gt=0, le=1)] = 1  # of an unlabeled strong view's side: cheaper, and harder

    config: Config
    ramp_share: Tensor
    rotated: Tensor
    views = Views(unlabeled=("weak", "strong"))

    def __init__(self, task: Task, config: Config | None = None) -> None:
        super().__init__(task, config)
        self.views = self.views._replace(labeled=(self.config.labeled_view,))
        self.align = Alignment(task.label_shares, self.config.momentum)
        self.rotation_head = nn.Linear(task.features, 4)
        # Where the run is short for its labels, they teach more than guesses and rotations do, and so come first.
        ramp = max(self.config.ramp, TINY)
        stretch = max(1, self.config.ramp_rows * len(task.labels) / (ramp * task.steps * task.unlabeled_batch))
        # As tensors, or each length of run would be compiled anew.
        self.register_buffer("ramp_share", torch.tensor(ramp * stretch), persistent=False)
        self.register_buffer("rotated", torch.tensor(self.config.rotated / stretch), persistent=False)

    def forward(self, batch: Batch, student: Student, teacher: Teacher, progress: Tensor) -> Loss:
        config, (weak, strong) = self.config, batch.unlabeled
        guess = sharpen(self.align(teacher.guess(weak).logits.softmax(dim=1)), config.temperature)
        asked, turns = self.draw_rotations(batch.ids, progress)
        turned, turns = rotate(center_crop(strong, list(self.smallest_sides(Sides(*strong.shape[2:])))), turns)
        labeled, unlabeled = student(batch.labeled[0]), student(turned, update_stats=False)

        upright = (turns == 0).float()
        losses = F.cross_entropy(unlabeled.logits, guess, reduction="none", label_smoothing=config.smoothing)
        consistency = (losses * upright).mean()
        losses = F.cross_entropy(self.rotation_head(unlabeled.features), turns, reduction="none")
        rotation = (losses * asked).mean() / all_mean(asked.mean()).clamp(min=0.1)  # so that it fades out at the end
        return Loss(
            F.cross_entropy(labeled.logits, batch.labels, label_smoothing=config.smoothing),
            config.weight * (progress / self.ramp_share).clamp(max=1) * consistency + rotation,
            guess.argmax(dim=1),
            upright,
            {"consistency_loss": consistency, "rotation_loss": rotation},
        )

    def smallest_sides(self, sides: Sides) -> Sides:
        return Sides(*(max(1, round(side * self.config.crop)) for side in sides))

    def draw_rotations(self, ids: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        """Which rows are asked for their rotation, and each row's quarter turns. The same on any number of ranks."""
        moment = (progress * 2**24).long()  # not the step, or each length of run would be compiled anew
        draws = (ids * 40_503 + moment * 2_654_435_761) % 65_521 % DRAWS
        asked = draws < DRAWS * self.rotated * (1 - progress)
        return asked.float(), draws % 4 * asked
