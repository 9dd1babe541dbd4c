"""When to answer: `sure`, `review` or `unknown`."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastssl.features.boundary import Boundary


class Triage(NamedTuple):
    """The defaults are for a run that has measured nothing."""

    temperature: float = 1  # by which the network's logits are to be divided
    sure_from: float = 0.95
    boundary: Boundary | None = None

    def knows(self, features: Tensor) -> Tensor:
        return self.boundary(features) <= 1 if self.boundary else features.new_ones(len(features), dtype=torch.bool)

    def statuses(self, confidences: Tensor, features: Tensor) -> list[str]:
        return [
            "unknown" if not is_known else "sure" if confidence >= self.sure_from else "review"
            for confidence, is_known in zip(confidences.tolist(), self.knows(features).tolist())
        ]

    def tensors(self) -> dict[str, Tensor]:
        assert self.boundary is not None
        numbers = {"temperature": torch.tensor(self.temperature), "sure_from": torch.tensor(self.sure_from)}
        return numbers | self.boundary.state_dict()

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], device: torch.device) -> "Triage":
        parts = dict(tensors)
        return cls(parts.pop("temperature").item(), parts.pop("sure_from").item(), Boundary(**parts).to(device))
