"""Messages for people. They go to standard error, once however many ranks run, and leave standard output to results."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Self

from tqdm import tqdm

# Where there is no terminal for a bar: the seconds before the first line of progress, and between the others.
FIRST_LINE_SECONDS, NEXT_LINE_SECONDS = 5, 20


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, any_rank: bool = False) -> None:
    if any_rank or is_first_rank():
        try:
            tqdm.write(message, file=sys.stderr)
        except OSError:
            # Nobody reads any more. That is a hang-up, whose handler saves a run before it stops.
            if not hasattr(signal, "SIGHUP") or signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            signal.raise_signal(signal.SIGHUP)


class Progress:
    """A bar on a terminal, and a line now and then anywhere else. Quick work prints no line."""

    def __init__(self, label: str, total: int, unit: str = "images", done: int = 0, any_rank: bool = False) -> None:
        self.label, self.total, self.unit, self.done, self.status = label, total, unit, done, ""
        self._speaks = any_rank or is_first_rank()
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            unit=f" {unit}",
            disable=None if self._speaks else True,
            delay=1,
            leave=False,
            smoothing=0.1,
        )
        self._last_time, self._last_done = time.monotonic(), done
        self._due = self._last_time + FIRST_LINE_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1) -> None:
        self.done += count
        if not self._bar.disable:
            self._bar.set_postfix_str(self.status, refresh=False)
            self._bar.update(count)
        elif self._speaks and count and (now := time.monotonic()) >= self._due:
            left = (self.total - self.done) * (now - self._last_time) / (self.done - self._last_done)
            self._last_time, self._last_done, self._due = now, self.done, now + NEXT_LINE_SECONDS
            parts = [f"{self.done:,} of {self.total:,} {self.unit}", self.status, f"{duration(left)} left"]
            say(f"{self.label}: {', '.join(filter(None, parts))}", any_rank=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are also Markdown."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"
