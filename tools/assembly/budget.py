"""Turning a budget of minutes or of arithmetic into a number of steps."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import mean

from accelerate import Accelerator
from torch import Tensor

from fastssl.batch import Batch, Stage, Views
from fastssl.distributed import my_share, on_main, world_size
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.loader import PHASES, Loader
from fastssl.pipelines.renderer import Renderer, scoring_batch_size
from fastssl.runtime.console import say
from fastssl.runtime.hardware import synchronize
from fastssl.tools.assembly.build import build_loader, build_step
from fastssl.tools.assembly.setup import Setup
from fastssl.training.scoring import likeliest
from fastssl.training.selfcheck import CheckedStep
from fastssl.training.step import TrainStep

TRIAL_STEPS = 2**16  # the length of the made-up run whose steps are tried
TIMING_SHARE, TIMING_SECONDS = 0.01, (1, 30)  # of the budget, within these limits
SCORING_SHARE, MOST_SCORINGS = 0.04, 20


def spend_budget(setup: Setup, accelerator: Accelerator, engine: EngineChoice, spent: float = 0) -> Setup:
    """The setup with its steps fixed, from a trial of each shape that the run will have. All ranks must call this.

    The seconds that are `spent` already come off a budget of minutes, up to half of it.
    """
    settings = setup.settings
    trial = _with(setup, steps=TRIAL_STEPS)
    loader, step = build_loader(trial, engine), build_step(trial, accelerator)
    middles = [(2 * phase + 1) * TRIAL_STEPS // (2 * PHASES) for phase in range(PHASES)]
    starts = middles if loader.shape_at(middles[0]) != loader.shape_at(middles[-1]) else middles[-1:]

    def batches(start: int, count: int) -> Iterator[tuple[Batch, Tensor]]:
        return loader(start, step.stage(start)._replace(until=start + count))

    if settings.petaflops:
        flops = mean(step.count_flops(start, *batch) for start in starts for batch in batches(start, 1)) * world_size()
        return _with(setup, steps=max(1, int(1e15 * settings.petaflops / flops)))

    checked = CheckedStep(step)

    def take(start: int, count: int) -> None:
        for number, batch in enumerate(batches(start, count), start):
            checked(number, *batch)

    assert settings.minutes
    say(f"Timing a few steps, to fit the run into {settings.minutes:g} min.")
    budget = max(60 * settings.minutes - on_main(lambda: spent), 30 * settings.minutes)
    window = min(max(TIMING_SHARE * budget, TIMING_SECONDS[0]), TIMING_SECONDS[1]) / len(starts)
    a_step = mean(_seconds_a_step(setup, loader, take, start, window) for start in starts)
    a_scoring = _seconds_a_scoring(trial, engine, step)
    if settings.eval_every:
        return _with(setup, steps=max(1, int((budget - a_scoring) / (a_step + a_scoring / settings.eval_every))))
    scorings = min(MOST_SCORINGS, max(1, int(SCORING_SHARE * budget / a_scoring))) if a_scoring else 1
    steps = max(1, int(max(budget / 2, budget - scorings * a_scoring) / a_step))
    return _with(setup, steps=steps, eval_every=math.ceil(steps / scorings))


def _seconds_a_step(setup: Setup, loader: Loader, take: Callable[[int, int], None], start: int, window: float) -> float:
    take(start, 2)  # which compiles, and grows the heap
    count, most = 1, TRIAL_STEPS // (2 * PHASES)
    while True:  # on a GPU, the loader takes as long to start as hundreds of steps
        if loader.renderer(loader.shape_at(start)[0]).cache:  # a run decodes each image only once
            for _ in loader(start, Stage(start + count, Views(unlabeled=("plain",)))):
                pass
        seconds = _timed(setup, partial(take, start, count))
        if seconds > 0.7 * window or count == most:
            return seconds / count
        count = min(math.ceil(count * window / seconds), most)


def _seconds_a_scoring(setup: Setup, engine: EngineChoice, step: TrainStep) -> float:
    if not setup.selection.split:
        return 0
    ids, device = my_share(setup.selection.evaluation), setup.machine.device
    sample = ids[: 2 * scoring_batch_size(setup.settings.image_size, device)]
    renderer = Renderer(setup.data, engine.make(setup.settings.policy()), device, keep=sample)
    network = step.averaged_network()

    def score_sample() -> None:
        likeliest(network, renderer.plain_views(sample, "Timing the scoring"), 1)

    score_sample()
    return _timed(setup, score_sample, len(ids) / max(1, len(sample)))


def _timed(setup: Setup, work: Callable[[], None], times: float = 1) -> float:
    """By rank 0's clock, so that all ranks come to the same steps."""
    synchronize(setup.machine.device)
    start = time.perf_counter()
    work()
    synchronize(setup.machine.device)
    return on_main(lambda: times * (time.perf_counter() - start))


def _with(setup: Setup, **values: int) -> Setup:
    return replace(setup, config=setup.config.model_copy(update=values), has_budget=False)
