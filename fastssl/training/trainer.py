"""The training loop. It is handed its step, its batches and its scoring, and builds none of them."""

import math
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fastssl.batch import Batch, Batches
from fastssl.distributed import on_main, rank, world_size
from fastssl.errors import Stopped, UserError
from fastssl.networks import Network
from fastssl.runs.checkpoints import Checkpoint, on_host, save_tensors
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record, read_records, rewind
from fastssl.runtime.console import say
from fastssl.runtime.files import sync, write_json
from fastssl.runtime.signals import on_stop_signals
from fastssl.settings import Settings
from fastssl.training.interrupts import Interrupts
from fastssl.training.monitor import Monitor
from fastssl.training.optim import learning_rate
from fastssl.training.selfcheck import CheckedStep
from fastssl.training.step import TrainStep

FEWEST_CHECKPOINTS = 2  # while a run is unfinished, so that one can be damaged


class LoopConfig(Settings):
    """Left unset, an interval is sized to the run."""

    log_every: PositiveInt | None = None
    eval_every: PositiveInt | None = None
    checkpoint_every: PositiveInt | None = None
    checkpoint_minutes: PositiveFloat = 10
    keep_checkpoints: Annotated[int, Field(ge=FEWEST_CHECKPOINTS)] | Literal[0] = 2  # 0: none, once finished


class Trainer:
    def __init__(
        self,
        config: LoopConfig,
        run: Run,
        step: TrainStep,
        batches: Batches,
        evaluate: Callable[[Network], Record],
        track: Callable[[Record, int], None],
    ) -> None:
        """`evaluate` returns nothing where there is nothing to score, and may change the copy that it is given."""
        self.config, self.run, self.step, self.batches, self.evaluate = config, run, step, batches, evaluate
        self.checked_step = CheckedStep(step)
        self.steps = step.method.task.steps
        self.log_every = config.log_every or min(1024, max(1, self.steps // 100))
        self.eval_every = config.eval_every or self.steps
        self.checkpoint_every = config.checkpoint_every or min(5120, math.ceil(self.steps / 10))
        self.done, self._stage_open = 0, True
        self.flops: float | None = 0
        self.monitor = Monitor(run, step.method.task, *self._resume(), track)
        self.interrupts = Interrupts(60 * config.checkpoint_minutes)
        self._final: tuple[Network, Record] | None = None

    def _resume(self) -> tuple[int, float]:
        """Load the newest whole checkpoint, if there is one. Returns the steps and the seconds so far."""
        if checkpoint := self.run.checkpoints.newest():
            self.step.load(checkpoint.state)
            self.done, self._stage_open, self.flops = checkpoint.step, checkpoint.stage_open, checkpoint.flops
            say(f"Resuming {self.run.folder} from step {self.done:,}.")
        elif self.run.metrics_path.exists():
            say(f"{self.run.folder} holds no checkpoint, so it starts again from step 0.")
        if world_size() > 1:
            torch.distributed.barrier()  # every rank has read, before one tidies
        on_main(lambda: self.run.checkpoints.drop_after(self.done))
        on_main(lambda: rewind(self.run.metrics_path, self.done))
        return self.done, checkpoint.seconds if checkpoint else 0.0

    def fit(self, describe: Callable[[], Record]) -> Record:
        """Train to the last step and write the result, which begins with what `describe` then says."""
        seconds = self.monitor.seconds
        try:
            with self.monitor.progress, on_stop_signals(self.interrupts.note):
                while self.done < self.steps:
                    self._train_stage()
                    seconds = self.monitor.seconds
        finally:
            self.run.checkpoints.wait()
        network, scores = self._final or self._score()
        cost = {"train_seconds": round(seconds, 1), "petaflops": self._petaflops()}
        return on_main(lambda: self._finish(network, describe() | scores | cost))

    def _train_stage(self) -> None:
        if not self._stage_open:
            self.step.method.end_stage(self.done)
        self._stage_open, stage = True, self.step.stage(self.done)
        with closing(self.batches(self.done, stage)) as batches:
            while self.done < min(stage.until, self.steps):
                asked = time.perf_counter()
                batch, hidden = self._next(batches)
                self.monitor.count((len(batch.labels) + len(batch.ids)) * world_size(), time.perf_counter() - asked)
                self.checked_step(self.done, batch, hidden)
                self.done += 1
                # Where the count so far is not known, the earlier steps are taken to be like this one.
                flops = self.checked_step.flops
                self.flops = flops * self.done if self.flops is None else self.flops + flops
                self._stage_open = self.done < stage.until
                self._after_step()

    def _next(self, batches: Iterator[tuple[Batch, Tensor]]) -> tuple[Batch, Tensor]:
        """If any rank has lost its data, all save and stop."""
        fault = None
        try:
            batch = next(batches)
        except (UserError, OSError) as error:
            fault = error
        if self._agreed(lambda: self.interrupts.any_rank(fault is not None)):
            if stop := self._agreed(self.interrupts.poll)[0]:  # which cuts short the wait for a bucket
                raise self._saved_for(stop) from fault
            raise self._saved_after(fault or UserError("Another rank cannot read its data.")) from fault
        return batch

    def _saved_after(self, fault: Exception) -> UserError:
        if not self.done:
            return UserError(str(fault))
        self._save_for_good()
        return UserError(f"{fault} The run is saved at step {self.done:,}.")

    def _saved_for(self, signal_number: int) -> Stopped:
        if self.done:
            self._save_for_good()
        return Stopped(self._stopped(), signal_number, ranks_agree=True)

    def _after_step(self) -> None:
        last = self.done == self.steps
        scoring = last or self.done % self.eval_every == 0
        if scoring or self.done % self.log_every == 0:
            self._log(scoring)
        self.monitor.show(self.done)
        stop, due = self._agreed(self.interrupts.poll)
        if stop and not last:
            raise self._saved_for(stop)
        if due or last or self.done % self.checkpoint_every == 0:
            self._save()
        self.run.checkpoints.wait(block=False)

    def _agreed(self, vote: Callable[[], Any]) -> Any:
        try:
            return vote()
        except RuntimeError as error:
            if not self.interrupts.orphaned:
                raise
            self._save(alone=True)  # the launcher took with it the store that the ranks vote in
            raise Stopped(self._stopped(), signal.SIGTERM) from error

    def _stopped(self) -> str:
        return f"Stopped and saved at step {self.done:,}. Repeat the command to go on."

    def _log(self, scoring: bool) -> None:
        record = {"step": self.done} | self.step.meter.read()
        if not math.isfinite(record["loss"]):
            raise self._diverged()
        record["lr"] = learning_rate(self.step.config, self.done - 1, self.steps)
        record |= self.monitor.close_window() | {"petaflops": self._petaflops()}
        if (thresholds := self.step.method.thresholds()) is not None:
            record["thresholds"] = [round(value, 4) for value in thresholds.tolist()]
        if scoring:
            network, scores = self._score()
            record |= {key: value for key, value in scores.items() if key in ("top1", "top5", "balanced")}
            self._final = (network, scores) if self.done == self.steps else None
        self.monitor.write(record)

    def _petaflops(self) -> float | None:
        return None if self.flops is None else self.flops / 1e15

    def _score(self) -> tuple[Network, Record]:
        network = self.step.averaged_network()
        try:
            return network, self.evaluate(network)
        except UserError as fault:  # which every rank gets
            raise self._saved_after(fault) from fault

    def _save(self, alone: bool = False) -> None:
        if not alone:
            self.step.meter.load(self.step.meter.mean_over_ranks())
        state, device = self.step.state(), self.step.machine.device
        numbers = [value for value in state.values() if value.is_floating_point() and value.numel()]
        if not torch.stack([value.float().abs().max().to(device) for value in numbers]).isfinite().all():
            raise self._diverged()
        if rank() == 0:
            sync(self.run.metrics_path)  # a checkpoint must never be ahead of its metrics
            checkpoint = Checkpoint(self.done, self.monitor.seconds, state, self._stage_open, self.flops)
            self.run.checkpoints.save(checkpoint, self.config.keep_checkpoints or FEWEST_CHECKPOINTS)
        self.interrupts.saved()

    def _save_for_good(self) -> None:
        """No rank may exit before the file is whole: a launcher would then kill the one that writes it."""
        self._save()
        on_main(self.run.checkpoints.wait)

    def _diverged(self) -> UserError:
        return UserError(
            f"The loss or the weights are not finite by step {self.done:,}; no checkpoint holds them. "
            "Train into a new folder with a lower lr, clip_norm=1 or precision=fp32."
        )

    def _finish(self, network: Network, findings: Record) -> Record:
        result: Record = {"step": self.steps, "top1": None, "samples": 0} | findings
        if curve := [record["top1"] for record in read_records(self.run.metrics_path) if "top1" in record]:
            # The papers report these two. The best is chosen on the evaluation split, so neither is the headline.
            result |= {"best_top1": max(curve), "median_top1_of_last_20": statistics.median(curve[-20:])}
        if self.step.ctaugment:
            result["ctaugment"] = self.step.ctaugment.learned()
        save_tensors(self.run.weights_path, on_host(network.state_dict()))
        write_json(self.run.result_path, result)
        return result
