"""Muon (Jordan et al., 2024): momentum that is made orthogonal before each step."""

from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor
from torch.optim.adamw import adamw

from fastssl.training.graphs import Lanes

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)]
ITERATIONS = 3
SQUARE_MOMENTUM = 0.99
SMALLEST_NORM = 0.1


class Muon(torch.optim.Optimizer):
    """Groups marked `orthogonal` take Muon's step, and the others AdamW's.

    Each matrix keeps its norm, so its rate is about the angle that it turns by, whatever its shape and scale, and it
    needs no weight decay. torch's Muon takes no convolutions, and timm's lets the norm grow. `dtype` is that
    of the Newton-Schulz iterations.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "orthogonal": False})
        self.dtype, self.lanes = dtype, Lanes(groups[0]["params"][0].device)
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                if not group["orthogonal"]:
                    self.state[weight] |= {"exp_avg_sq": torch.zeros_like(weight), "step": weight.new_zeros(())}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["orthogonal"]:
                for weight in self.lanes.spread(weights):
                    _turn(weight, self.state[weight]["exp_avg"], group["momentum"], group["lr"], self.dtype)
                continue
            means, squares, steps = ([self.state[w][key] for w in weights] for key in ("exp_avg", "exp_avg_sq", "step"))
            adamw(
                weights,
                [weight.grad for weight in weights],
                means,
                squares,
                max_exp_avg_sqs=[],
                state_steps=steps,
                fused=True,
                amsgrad=False,
                beta1=group["momentum"],
                beta2=SQUARE_MOMENTUM,
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=1e-8,
                maximize=False,
            )


def _turn(weight: Tensor, mean: Tensor, momentum: float, rate: Tensor | float, dtype: torch.dtype) -> None:
    assert weight.grad is not None
    nesterov = weight.grad.lerp(mean.lerp_(weight.grad, 1 - momentum), momentum)
    # Channels last, as the weights lie in memory, so that nothing is copied.
    rows = nesterov.movedim(1, -1)
    matrix = rows.reshape(len(rows), -1)
    orthogonal = zeropower_via_newtonschulz(matrix, ITERATIONS, NEWTON_SCHULZ, dtype=dtype)
    orthogonal = orthogonal.reshape(rows.shape).movedim(-1, 1)
    norm = weight.norm().clamp(min=SMALLEST_NORM)  # or a matrix that starts at zero would stay there
    weight.addcmul_(orthogonal.to(weight.dtype), -rate * norm / min(matrix.shape) ** 0.5)
    weight.mul_(norm / weight.norm().clamp(min=1e-12))
