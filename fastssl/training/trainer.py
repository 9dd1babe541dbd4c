"""The training loop. It is handed its step, its batches and its scoring, and builds none of them."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor
from tqdm import tqdm

from fastssl.batch import Batch, Batches
from fastssl.distributed import on_main, rank, world_size
from fastssl.errors import Stopped, UserError
from fastssl.networks import Network
from fastssl.runs.checkpoints import Checkpoint, on_host, save_tensors
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record, append_record, diagnose, read_records, rewind
from fastssl.runtime.console import duration, say
from fastssl.runtime.files import sync, write_json
from fastssl.runtime.interrupts import Interrupts
from fastssl.settings import Settings
from fastssl.training.optim import learning_rate
from fastssl.training.step import TrainStep

QUIET_SECONDS = 30  # between progress lines, where there is no terminal for a bar


class LoopConfig(Settings):
    """Left unset, an interval is sized to the run."""

    log_every: PositiveInt | None = None
    eval_every: PositiveInt | None = None
    checkpoint_every: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat = 10
    keep_checkpoints: Annotated[int, Field(ge=2)] = 2


def stream(step: TrainStep, batches: Batches, start: int) -> Iterator[tuple[Batch, Tensor]]:
    """Every batch from `start` on, asking the method what it needs as each stage ends."""
    while start < step.method.task.steps:
        stage = step.method.stage(start)
        yield from batches(start, stage)
        start = stage.until


class Trainer:
    def __init__(
        self, config: LoopConfig, run: Run, step: TrainStep, batches: Batches, evaluate: Callable[[Network], Record]
    ) -> None:
        """`evaluate` returns nothing where there is nothing to score, and may change the copy that it is given."""
        self.config, self.run, self.step, self.batches, self.evaluate = config, run, step, batches, evaluate
        self.steps = step.method.task.steps
        self.log_every = config.log_every or min(1024, max(1, self.steps // 100))
        self.eval_every = config.eval_every or self.steps
        self.checkpoint_every = config.checkpoint_every or min(5120, math.ceil(self.steps / 10))
        self.classes = run.card()["classes"]
        self.done, self.seconds = 0, 0.0
        self._warned: set[str] = set()
        self._shown: Record = {}
        self._final: tuple[Network, Record] | None = None

    def resume(self) -> bool:
        """Load the newest whole checkpoint, if there is one."""
        if checkpoint := self.run.checkpoints.newest():
            self.step.load(checkpoint.state)
            self.done, self.seconds = checkpoint.step, checkpoint.seconds
            say(f"Resuming {self.run.folder} from step {self.done:,}.")
        elif self.run.metrics_path.exists():
            say(f"{self.run.folder} holds no checkpoint, so it starts again from step 0.")
        if world_size() > 1:
            torch.distributed.barrier()  # every rank has read, before one tidies
        on_main(lambda: self.run.checkpoints.drop_after(self.done))
        on_main(lambda: rewind(self.run.metrics_path, self.done))
        return checkpoint is not None

    def fit(self, description: Record) -> Record:
        """Train to the last step and write the result, which begins with `description`."""
        self.bar = tqdm(
            total=self.steps, initial=self.done, unit="step", disable=True if rank() else None, smoothing=0.1
        )
        try:
            with self.bar, Interrupts(60 * self.config.checkpoint_minutes) as interrupts:
                self._loop(interrupts)
        finally:
            self.run.checkpoints.wait()
        network, scores = self._final or self._score()
        return on_main(lambda: self._finish(network, description, scores))

    def _loop(self, interrupts: Interrupts) -> None:
        self._open_window()
        self._spoke = time.monotonic()
        with closing(stream(self.step, self.batches, self.done)) as batches:  # type: ignore[type-var]
            while self.done < self.steps:
                asked = time.perf_counter()
                batch, hidden = next(batches)
                self._waited += time.perf_counter() - asked
                self.step(self.done, batch, hidden)
                self._images += (len(batch.labels) + len(batch.ids)) * world_size()
                self.done += 1
                self.bar.update()

                last = self.done == self.steps
                scoring = last or self.done % self.eval_every == 0
                if scoring or self.done % self.log_every == 0:
                    self._log(scoring)
                stop, due = interrupts.poll()
                if stop or due or last or self.done % self.checkpoint_every == 0:
                    self._save()
                    interrupts.saved()
                self.run.checkpoints.wait(block=False)
                if stop and not last:
                    raise Stopped(f"Stopped and saved at step {self.done:,}. Repeat the command to go on.")

    def _open_window(self) -> None:
        self._opened, self._opened_at, self._waited, self._images = time.perf_counter(), self.done, 0.0, 0

    def _log(self, scoring: bool) -> None:
        record = {"step": self.done} | self.step.meter.read()
        if not math.isfinite(record["loss"]):
            raise self._diverged()
        elapsed = time.perf_counter() - self._opened
        self.seconds += elapsed
        left = (self.steps - self.done) * elapsed / (self.done - self._opened_at)
        record |= {
            "lr": learning_rate(self.step.config, self.done - 1, self.steps),
            "images_per_second": round(self._images / elapsed, 1),
            "data_wait": round(self._waited / elapsed, 4),
            "seconds": round(self.seconds, 2),
        }
        if (thresholds := self.step.method.thresholds()) is not None:
            record["thresholds"] = [round(value, 4) for value in thresholds.tolist()]
        if scoring:
            network, scores = self._score()
            record |= {key: value for key, value in scores.items() if key in ("top1", "top5", "balanced")}
            self._final = (network, scores) if self.done == self.steps else None
        if rank() == 0:
            append_record(self.run.metrics_path, record)
            self.step.accelerator.log({k: v for k, v in record.items() if not isinstance(v, list)}, self.done)
            self._show(record, left)
        self._open_window()

    def _score(self) -> tuple[Network, Record]:
        network = self.step.averaged_network()
        return network, self.evaluate(network)

    def _show(self, record: Record, seconds_left: float) -> None:
        forms = {"loss": "loss {:.3f}", "mask_rate": "mask {:.0%}", "images_per_second": "{:,.0f} images/s"}
        forms |= {"data_wait": "data wait {:.0%}", "top1": "top-1 {:.1f}%"}
        self._shown |= record
        status = ", ".join(form.format(self._shown[key]) for key, form in forms.items() if key in self._shown)
        self.bar.set_postfix_str(status, refresh=False)
        if self.bar.disable and (time.monotonic() - self._spoke > QUIET_SECONDS or self.done == self.steps):
            say(f"step {self.done:,}/{self.steps:,}: {status}, {duration(seconds_left)} left")
            self._spoke = time.monotonic()
        warning = diagnose(record, self.steps, self.step.method.task.labels, self.classes)
        if warning and warning not in self._warned:
            self._warned.add(warning)
            say(f"Warning at step {self.done:,}: {warning}")

    def _save(self) -> None:
        state = self.step.state()
        extremes = [
            value.float().abs().max() for value in state.values() if value.is_floating_point() and value.numel()
        ]
        if not torch.stack([value.to(self.step.device) for value in extremes]).isfinite().all():
            raise self._diverged()
        if rank() == 0:
            sync(self.run.metrics_path)  # a checkpoint must never be ahead of its metrics
            seconds = self.seconds + time.perf_counter() - self._opened
            self.run.checkpoints.save(Checkpoint(self.done, seconds, state), self.config.keep_checkpoints)

    def _diverged(self) -> UserError:
        return UserError(
            f"The loss or the weights are not finite by step {self.done:,}; no checkpoint holds them. "
            "Train into a new folder with a lower lr, clip_norm=1 or precision=fp32."
        )

    def _finish(self, network: Network, description: Record, scores: Record) -> Record:
        result: dict[str, Any] = {"step": self.steps, "top1": None, "samples": 0} | description | scores
        result["train_seconds"] = round(self.seconds, 1)
        if curve := [record["top1"] for record in read_records(self.run.metrics_path) if "top1" in record]:
            # The papers report these two. The best is chosen on the evaluation split, so neither is the headline.
            result |= {"best_top1": max(curve), "median_top1_of_last_20": statistics.median(curve[-20:])}
        save_tensors(self.run.weights_path, on_host(network.state_dict()))
        write_json(self.run.result_path, result)
        return result
