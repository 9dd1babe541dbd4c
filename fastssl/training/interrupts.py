"""Reasons to save between steps, agreed on by all ranks."""

import os
import signal
import time

from fastssl.distributed import Ballot, rank, world_size
from fastssl.runtime.signals import stop_now

SAVE = 1  # a vote to save and go on; above it, SAVE plus the number of a signal to stop for


class Interrupts:
    def __init__(self, save_every_seconds: float) -> None:
        self._period, self._signal = save_every_seconds, 0
        self._ballot = Ballot()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self.saved()

    def note(self, number: int) -> None:
        """Stop after this step."""
        # A second Ctrl-C means now, but a launcher repeats the first to its ranks.
        if self._signal == number == signal.SIGINT and world_size() == 1:
            stop_now(number)
        self._signal = self._signal or number

    @property
    def orphaned(self) -> bool:
        """torchrun dies of SIGUSR1 and SIGKILL without a word to its ranks."""
        return self._launcher not in (None, os.getppid())

    def saved(self) -> None:
        self._due = time.monotonic() + self._period

    def poll(self) -> tuple[int, bool]:
        """The signal that any rank was stopped by, or 0, and whether to save."""
        if self.orphaned:
            self.note(signal.SIGTERM)
        due = rank() == 0 and time.monotonic() >= self._due
        vote = self._ballot.highest(SAVE + self._signal if self._signal or due else 0)
        return max(0, vote - SAVE), vote >= SAVE

    def any_rank(self, happened: bool) -> bool:
        return bool(self._ballot.highest(int(happened)))
