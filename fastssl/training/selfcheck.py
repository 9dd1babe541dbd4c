"""A compiled or replayed step is trusted only once it has agreed with the plain one."""

from typing import Any

import torch
from torch import Tensor

from fastssl.batch import Batch
from fastssl.distributed import Ballot, world_size
from fastssl.errors import first_line
from fastssl.runs.checkpoints import on_host
from fastssl.runtime.console import say
from fastssl.runtime.hardware import why_no_compiler
from fastssl.training.graphs import WARM_UP, signature
from fastssl.training.step import TrainStep

State = dict[str, Tensor]
PARTS = ("network", "ema", "optimizer", "method")
# In half precision two right steps differ in their details, and Adam and Muon magnify that. A wrong step moves by
# another amount, or in another direction.
LOSS_TOLERANCE, LENGTH_TOLERANCE, LEAST_COSINE = 0.05, 0.25, 0.5
FEW_VALUES = 100  # a change in fewer may hang on one row's side of a threshold


class CheckedStep:
    """Calls a step, and whenever the batch has new shapes, checks it and counts its arithmetic."""

    def __init__(self, step: TrainStep) -> None:
        self.step, self.fallbacks = step, list[str]()
        self.flops = 0  # of the latest step, over all ranks
        self._signature: Any = None
        self._ballot = Ballot()
        obstacle = why_no_compiler(step.machine.device) if step.compiles else None
        if self._ballot.highest(bool(obstacle)):
            step.compiles, step.path = False, step.plain_path
            self._record(f"The step is not compiled: {obstacle or 'another rank cannot compile'}.")

    def __call__(self, number: int, batch: Batch, hidden: Tensor) -> None:
        if (shapes := signature(batch)) != self._signature:
            self._signature = shapes
            self.flops = self.step.count_flops(number, batch, hidden) * world_size()
            if self.step.compiles or self.step.replays:
                self._check(number, batch, hidden)
        self.step(number, batch, hidden)

    def _check(self, number: int, batch: Batch, hidden: Tensor) -> None:
        if self.step.compiles:
            say("Compiling the step, and checking it. The first time, that can take a few minutes.")
        fault = find_fault(self.step, number, batch, hidden)
        if self._ballot.highest(bool(fault)):
            self.step.compiles = self.step.replays = False
            self._record(f"The plain step takes the fast one's place, which {fault or 'failed on another rank'}.")

    def _record(self, fallback: str) -> None:
        say(fallback)
        self.fallbacks.append(fallback)


def find_fault(step: TrainStep, number: int, batch: Batch, hidden: Tensor) -> str | None:
    """Take one step by each path from the same state, and leave that state as it was."""
    before = on_host(step.state())

    def after(plain: bool) -> State:
        with step.rehearsal():
            step.meter.load({})
            step(number, batch, hidden, plain=plain)
            return on_host(step.state())

    expected = after(plain=True)
    try:
        for _ in range(WARM_UP if step.replays else 0):
            after(plain=False)
        found = after(plain=False)
    except Exception as error:  # compilers and drivers raise many kinds
        return f"failed: {first_line(error)}"
    return _disagreement(before, expected, found)


def _disagreement(before: State, expected: State, found: State) -> str | None:
    if not torch.allclose(found["meter.loss"], expected["meter.loss"], LOSS_TOLERANCE, LOSS_TOLERANCE, equal_nan=True):
        return f"gave a loss of {found['meter.loss'][0]:.4g} for {expected['meter.loss'][0]:.4g}"
    for part in PARTS:
        keys = [key for key, value in expected.items() if key.startswith(f"{part}.") and value.is_floating_point()]
        # Statistics and step counts are left out: they would hide the weights, which move far less.
        keys = [key for key in keys if not key.endswith(("running_mean", "running_var", ":step"))]
        moved, plain_square, fast_square, product = 0, 0.0, 0.0, 0.0
        for key in keys:
            plain, fast = ((state[key] - before.get(key, 0)).flatten().double() for state in (expected, found))
            moved += int(plain.count_nonzero())
            plain_square += float(plain @ plain)
            fast_square += float(fast @ fast)
            product += float(plain @ fast)
        if moved < FEW_VALUES or not 0 < plain_square < float("inf"):
            continue
        length, cosine = (fast_square / plain_square) ** 0.5, product / ((plain_square * fast_square) ** 0.5 or 1)
        if not (abs(length - 1) <= LENGTH_TOLERANCE and cosine >= LEAST_COSINE):
            return f"moved '{part}' {length:.2g} times as far as the plain one, at a cosine of {cosine:.2f}"
    return None
