"""What a run logs and says while it trains."""

import math
import time
from collections.abc import Callable

from fastssl.distributed import rank
from fastssl.methods import Task
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record, append_record, diagnose
from fastssl.runtime.console import Progress, duration, say

STATUS = {
    "loss": "loss {:.3f}",
    "mask_rate": "mask {:.0%}",
    "images_per_second": "{:,.0f} images/s",
    "data_wait": "data wait {:.0%}",
    "top1": "top-1 {:.1f}%",
}
ESTIMATE_SECONDS = 3  # of steps to time, after the first, before the run's length is announced


class Monitor:
    def __init__(self, run: Run, task: Task, done: int, seconds: float, track: Callable[[Record, int], None]) -> None:
        """`done` steps took `seconds` before this job. `track` passes scalars on to the trackers."""
        self.run, self.task, self.track = run, task, track
        self.classes = run.card()["classes"]
        self.progress = Progress("Training", task.steps, "steps", done)
        self._seconds = seconds
        self._latest: Record = {}
        self._warned: set[str] = set()
        self._first_step: tuple[float, int] | None = None
        self._estimated = False
        self._open_window()

    def _open_window(self) -> None:
        self._opened, self._waited, self._images = time.perf_counter(), 0.0, 0

    @property
    def seconds(self) -> float:
        """Of training, over all jobs, without scoring."""
        return self._seconds + time.perf_counter() - self._opened

    def count(self, images: int, waited: float) -> None:
        """Of one step."""
        self._images += images
        self._waited += waited

    def close_window(self) -> Record:
        """The rates since the last record. The clock stands still until `write`."""
        elapsed = time.perf_counter() - self._opened
        self._seconds += elapsed
        return {
            "images_per_second": round(self._images / elapsed, 1),
            "data_wait": round(self._waited / elapsed, 4),
            "seconds": round(self._seconds, 2),
        }

    def write(self, record: Record) -> None:
        if rank() == 0:
            append_record(self.run.metrics_path, record)
            self.track({key: value for key, value in record.items() if isinstance(value, int | float)}, record["step"])
        self._latest |= record
        self._open_window()

    def show(self, done: int) -> None:
        latest = self._latest
        self.progress.status = ", ".join(form.format(latest[key]) for key, form in STATUS.items() if key in latest)
        self._estimate(done)
        self.progress.advance()
        if latest.get("step") == done:
            warning = diagnose(latest, self.task.steps, self.task.labels, self.classes)
            if warning and warning not in self._warned:
                self._warned.add(warning)
                say(f"Warning at step {done:,}: {warning}")

    def _estimate(self, done: int) -> None:
        # The first step compiles and warms up, so the clock starts after it.
        since, first = self._first_step = self._first_step or (self.seconds, done)
        if not self._estimated and (elapsed := self.seconds - since) >= ESTIMATE_SECONDS and done > first:
            self._estimated = True
            left = math.ceil((self.task.steps - done) * elapsed / (done - first))
            say(f"At this rate, the {self.task.steps - done:,} steps that are left take about {duration(left)}.")
