"""CTAugment's learning (Berthelot et al., 2020): how well the teacher knows a labeled image after each op and level."""

import numpy as np
import torch
from torch import Tensor, nn

from fastssl.distributed import all_mean, world_size
from fastssl.networks import Teacher

DECAY = 0.99
PERIOD = 64  # steps. A period's views follow the weights as they were when the period before it began
SLOTS = 3  # one is being written, one waits, and one is in use


class CTAugment(nn.Module):
    weights: Tensor
    history: Tensor

    def __init__(self, bins: dict[str, int], steps: int) -> None:
        """`bins` has each op's number of them."""
        super().__init__()
        self.bins, self.steps = bins, steps
        self.register_buffer("weights", torch.ones(len(bins), max(bins.values())))
        self.register_buffer("history", self.weights.repeat(SLOTS, 1, 1))

    @torch.no_grad()
    def forward(self, images: Tensor, bins: Tensor, labels: Tensor, teacher: Teacher, progress: Tensor) -> None:
        """`bins` holds, for each image, the flat places in `weights` of the levels that it was given."""
        match = teacher.guess(images).logits.softmax(dim=1).gather(1, labels[:, None])
        tried = (bins[..., None] == torch.arange(self.weights.numel(), device=bins.device)).sum(dim=1).float()
        sums = all_mean(torch.stack([tried.sum(dim=0), (tried * match).sum(dim=0)])) * world_size()
        uses, total = sums.view(2, *self.weights.shape)
        # As if each use moved its bin in turn, but in no order, so that any number of ranks agree.
        self.weights.lerp_(total / uses.clamp(min=1), 1 - DECAY**uses)
        following = (progress * self.steps).round().long() // PERIOD + 1
        self.history.index_copy_(0, (following % SLOTS).view(1), self.weights[None])

    def weights_for(self, period: int) -> np.ndarray:
        """Right from the first step of the period before until the end of this one."""
        return self.history[(period - 1) % SLOTS].cpu().numpy().copy()

    def learned(self) -> dict[str, list[float]]:
        rows = self.weights.double().round(decimals=4).tolist()
        return {op: row[:count] for (op, count), row in zip(self.bins.items(), rows)}
