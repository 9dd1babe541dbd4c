"""Reasons to save between steps, agreed on by all ranks."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from fastssl.distributed import world_size

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Interrupts:
    def __init__(self, save_every_seconds: float) -> None:
        self._period = save_every_seconds
        self._signalled = False
        self._previous: dict[int, Any] = {}
        # A group on the host, so that agreeing never waits for a GPU.
        on_gpus = world_size() > 1 and dist.get_backend() != "gloo"
        self._group: Any = dist.new_group(backend="gloo") if on_gpus else None
        self.saved()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C means now, but a launcher repeats the first to its ranks.
        if self._signalled and number == signal.SIGINT and world_size() == 1:
            raise KeyboardInterrupt
        self._signalled = True

    def saved(self) -> None:
        self._due = time.monotonic() + self._period

    def poll(self) -> tuple[bool, bool]:
        """Whether any rank was told to stop, and whether a save is due by the clock."""
        flags = [self._signalled, time.monotonic() >= self._due]
        if world_size() > 1:
            dist.all_reduce(votes := torch.tensor(flags, dtype=torch.int32), group=self._group)
            flags = votes.bool().tolist()
        return flags[0], flags[1]
