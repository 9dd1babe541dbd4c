"""Runs one part of the benchmark. It reads its job, and config.yaml in the given folder, and writes result.json."""

import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fastssl.batch import Stage, Views
from fastssl.pipelines.loader import Loader
from fastssl.runtime.allocator import tune_process
from fastssl.runtime.files import write_json
from fastssl.runtime.hardware import AUTOCAST, Machine, synchronize
from fastssl.runtime.imports import import_users
from fastssl.runtime.process import as_guest, own_compile_cache
from fastssl.tools.assembly.budget import spend_budget
from fastssl.tools.assembly.build import build_engine, build_loader, build_step
from fastssl.tools.assembly.setup import Setup, set_up
from fastssl.tools.bench import baselines, reading
from fastssl.tools.bench.method_costs import method_costs
from fastssl.tools.bench.timing import measure
from fastssl.training.accelerator import own_accelerator
from fastssl.training.selfcheck import CheckedStep
from fastssl.training.step import TrainStep

MOST_TO_FILL = 200_000
BASELINES = {"plain": baselines.tuned_loop, "usb": baselines.usb, "usb-pairs": baselines.usb_pairs}


def run(setup: Setup, part: str, seconds: float, workers: int, trace: str | None) -> dict[str, Any]:
    device = setup.machine.device
    if part.endswith("pairs") and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if not part.startswith("usb"):
        tune_process()
    with as_guest(device), own_compile_cache():
        if part == "methods":
            return {"costs": method_costs(device, seconds / 20)}
        if part in BASELINES:
            return measure(*BASELINES[part](setup, workers), device, seconds) | {"workers": workers}
        if part == "pairs":
            return measure(
                lambda _: None, _endless(_filled(setup), 0, Stage(0, Views((), ("weak", "strong")))), device, seconds
            )
        with own_accelerator(setup.machine) as accelerator:
            if part == "budget":
                return {"steps": spend_budget(setup, accelerator, build_engine(setup)).settings.steps}
            return _time_ours(setup, build_step(setup, accelerator), part, seconds, trace)


def _time_ours(setup: Setup, step: TrainStep, part: str, seconds: float, trace: str | None) -> dict[str, Any]:
    # From the middle of the run, where every part of a method is at work.
    middle, device, checked = setup.settings.steps // 2, setup.machine.device, CheckedStep(step)
    batches = _endless(_filled(setup), middle, step.stage(middle))
    if part == "pipeline":
        return measure(lambda _: None, batches, device, seconds)
    if part == "model":
        batches = itertools.repeat(next(batches))
    result = measure(lambda batch: checked(middle, *batch), batches, device, seconds)
    if trace and part == "both":
        with torch.profiler.profile() as profiler:
            for batch in itertools.islice(batches, 3):
                checked(middle, *batch)
        Path(trace).parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(trace)
    flops = checked.flops
    mfu = flops * result["steps_per_second"] / _peak_flops(setup.machine)
    return result | {"flops_per_step": flops, "mfu": mfu, "fallbacks": checked.fallbacks}


def _filled(setup: Setup) -> Loader:
    """A loader as it is after its first pass, when a cache of decoded images has them all."""
    loader, pool = build_loader(setup, build_engine(setup)), setup.selection.pool
    renderer = loader.renderer(loader.shape_at(loader.steps // 2)[0])
    if renderer.cache and len(pool) <= MOST_TO_FILL:
        for _ in renderer.plain_views(pool, "Decoding"):
            pass
        synchronize(setup.machine.device)  # the loader goes on from another stream
    return loader


def _endless(loader: Loader, start: int, stage: Stage) -> Iterator[Any]:
    """Of one shape."""
    while True:
        yield from loader(start, stage._replace(until=loader.phase_end(start), recruits=None))


def _peak_flops(machine: Machine) -> float:
    """What a large matrix product reaches here, at this precision."""
    side = 8192 if machine.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=machine.device, dtype=AUTOCAST.get(machine.precision))
    return 2 * side**3 * measure(lambda m: m @ m, itertools.repeat(matrix), machine.device, 0.5)["fastest"]


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # so that the baselines' workers share their images
    folder, job = Path(sys.argv[1]), json.load(sys.stdin)
    for module in job.pop("imports"):
        import_users(module)
    make_setup, litdata = partial(set_up, folder / "config.yaml", job.pop("url"), {}), job.pop("litdata")
    if job["part"] in reading.TITLES:
        tune_process()
        result = reading.time_reading(make_setup, job["part"], job["seconds"], job["workers"], litdata)
    else:
        result = run(make_setup(), **job)
    write_json(folder / "result.json", result)
