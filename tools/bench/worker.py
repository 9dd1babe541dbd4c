"""Runs one part of the benchmark. It reads config.yaml in the folder that it is given, and writes result.json there."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastssl.batch import Stage, Views
from fastssl.pipelines.loader import Loader
from fastssl.runtime.files import write_json
from fastssl.runtime.hardware import AUTOCAST, tune
from fastssl.tools.api.wiring import Setup
from fastssl.tools.bench import baselines
from fastssl.tools.bench.method_costs import method_costs
from fastssl.tools.bench.timing import measure
from fastssl.training.step import TrainStep, make_accelerator

MOST_TO_FILL = 200_000


def run(setup: Setup, part: str, seconds: float, workers: int, trace: str | None) -> dict[str, Any]:
    if part.endswith("pairs") and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if not part.startswith("usb"):
        tune(setup.device)
    if part == "methods":
        return {"costs": method_costs(setup.device, seconds / 20)}
    if part in ("plain", "usb", "usb-pairs"):
        step_and_batches = {"plain": baselines.plain, "usb": baselines.usb, "usb-pairs": baselines.usb_pairs}[part]
        return measure(*step_and_batches(setup, workers), setup.device, seconds) | {"workers": workers}

    # From the middle of the run, where every part of a method is at work.
    loader, middle = _filled(setup), int(setup.config.steps) // 2
    if part == "pairs":
        return measure(lambda _: None, _endless(loader, 0, Views((), ("weak", "strong"))), setup.device, seconds)
    step = setup.step(make_accelerator(setup.config), fresh=False)
    batches = _endless(loader, middle, step.method.stage(middle).views)
    if part == "pipeline":
        return measure(lambda _: None, batches, setup.device, seconds)
    if part == "model":
        batches = itertools.repeat(next(batches))
    result = measure(lambda batch: step(middle, *batch), batches, setup.device, seconds)
    if trace and part == "both":
        with torch.profiler.profile() as profiler:
            for batch in itertools.islice(batches, 3):
                step(middle, *batch)
        Path(trace).parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(trace)
    flops = _flops(step, next(batches)[0])
    return result | {"flops_per_step": flops, "mfu": flops * result["steps_per_second"] / _peak_flops(step)}


def _filled(setup: Setup) -> Loader:
    """A loader as it is after its first pass, when an engine that holds the decoded set has it all."""
    loader, pool = setup.loader(), setup.selection.pool
    if loader.engine.holds and len(pool) <= MOST_TO_FILL:
        for ids in np.array_split(pool, len(pool) // 1000 + 1):
            loader.engine.render(ids, setup.data.read(ids), [loader.policy.plan("plain", setup.data.sizes(ids))])
    return loader


def _endless(loader: Loader, start: int, views: Views) -> Iterator[Any]:
    while True:
        yield from loader(start, Stage(loader.steps, views))


def _flops(step: TrainStep, batch: Any) -> int:
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        step.learner(batch, step.progress).total.backward()
    return counter.get_total_flops()


def _peak_flops(step: TrainStep) -> float:
    """What a large matrix product reaches here, at this precision."""
    side = 8192 if step.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=step.device, dtype=AUTOCAST.get(step.precision))
    return 2 * side**3 * measure(lambda m: m @ m, itertools.repeat(matrix), step.device, 0.5)["fastest"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_json(folder / "result.json", run(Setup.resolve(folder / "config.yaml", {}), **json.loads(sys.argv[2])))
