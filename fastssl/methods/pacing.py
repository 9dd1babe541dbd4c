"""The papers' time constants, and the forms that they take in a short run."""

from functools import partial

import torch
from torch import Tensor, nn

from fastssl.methods.base import Task

PAPER_STEPS = 2**20
SHORTEST_RAMP = 2000  # steps; a network is no use as its own teacher much sooner
HORIZON = 10  # while it warms up, a running mean is of about the latest tenth of its values
SETTLED = 2**40  # a count after which every warm-up is over


def is_short(task: Task) -> bool:
    return task.steps < PAPER_STEPS // 8


def start_step(task: Task, given: float | None, published: int, latest: float) -> int:
    """The `given` share of the run, or else the paper's step, as long as that is within the share `latest`.

    A network is ready after so many steps, not after a share of a run of any length.
    """
    return round(min(published, latest * task.steps) if given is None else given * task.steps)


def ramp_share(task: Task, given: float | None, published: float = 0.4, shortest: int = SHORTEST_RAMP) -> float:
    """The `given` share of the run, or else the paper's. A very short run ends before its ramp does."""
    if given is not None:
        return given
    return max(published, shortest / task.steps) if is_short(task) else published


def step_at(task: Task, progress: Tensor) -> Tensor:
    return (progress * task.steps).round()


class Pace(nn.Module):
    """How far a running mean moves towards each new value.

    A `warm` one starts from the first value and lengthens its memory as the EMA of the weights does, so that a short
    run's mean does not hold its made-up start.
    """

    updates: Tensor

    def __init__(self, momentum: float, warm: bool) -> None:
        super().__init__()
        self.least, self.warm = 1 - momentum, warm
        if warm:
            add_counter(self, "updates")

    def forward(self) -> Tensor | float:
        if not self.warm:
            return self.least
        share = (HORIZON / (self.updates + HORIZON)).clamp(min=self.least)
        self.updates += 1
        return share


def add_counter(module: nn.Module, name: str) -> None:
    """A buffer that counts from zero. A checkpoint from before there was one goes on as it began, with no warm-up."""
    module.register_buffer(name, torch.tensor(0))
    module.register_load_state_dict_pre_hook(partial(_settle, name))


def _settle(name: str, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    state.setdefault(prefix + name, torch.tensor(SETTLED))
