"""`train`: claim the run folder, then start or resume."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from accelerate import Accelerator

from fastssl.distributed import on_main, rank, world_size
from fastssl.errors import UserError
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.selection import MIN_TO_HOLD_OUT
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.recipes import family, method_shown
from fastssl.recipes.auto import evaluation_interval
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import describe
from fastssl.runtime.process import own_compile_cache
from fastssl.settings import Sides
from fastssl.tools.assembly.budget import spend_budget
from fastssl.tools.assembly.build import build_engine, build_loader, build_step
from fastssl.tools.assembly.caller import machine_settings
from fastssl.tools.assembly.claim import check, claim, stored_config
from fastssl.tools.assembly.frozen import fit_frozen
from fastssl.tools.assembly.guesses import build_backbone, calibrate, first_guesses, guided
from fastssl.tools.assembly.scorer import Scorer
from fastssl.tools.assembly.setup import Setup, set_up
from fastssl.tools.assembly.trackers import require_trackers, tracking
from fastssl.training.accelerator import own_accelerator
from fastssl.training.step import TrainStep
from fastssl.training.trainer import Trainer


def train(
    recipe: PathLike,
    data: PathLike | Datasets | None = None,
    out: PathLike | None = None,
    *,
    accelerator: Accelerator | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train into the folder `out`, or resume there, and return what `result.json` holds.

    `settings` are the recipe's keys. `method` is a name, a Method class, or a dict with `name` and its settings.
    `model` is a name or an nn.Module. An `accelerator` gives its device and precision, and gets the metrics.
    """
    if out is None:
        raise UserError("No run folder was given. Add --out RUN.")
    run = Run(out)
    stored = stored_config(run)
    as_version_1 = stored is not None and run.began_on_version_1()
    setup = set_up(recipe, data, machine_settings(accelerator) | settings, stored, as_version_1)
    require_trackers(setup.config)
    with own_accelerator(setup.machine, setup.config.trackers, str(run.trackers_path)) as ours:
        if result := on_main(lambda: check(run, setup, family(recipe))):
            say(f"{run.folder} is finished already, with its stored settings. To train again, give another --out.")
        else:
            fit = _fit_frozen if setup.config.frozen else _train
            result = fit(run, setup, family(recipe), ours, accelerator.trackers if accelerator else [])
        if not setup.config.keep_checkpoints:
            on_main(run.checkpoints.drop_all)
    return result


def _train(run: Run, setup: Setup, family: str | None, accelerator: Accelerator, callers_trackers: list) -> Record:
    with ExitStack() as held:
        if setup.machine.compile:
            held.enter_context(own_compile_cache())
        # All that can refuse a setting comes before the first write, so that a mistake leaves no run behind.
        engine = build_engine(setup)
        started, is_new = time.perf_counter(), not on_main(run.has_learned)
        guesses, head = first_guesses(setup, engine) if is_new else (run.guesses(), None)
        if setup.has_budget:
            budgeted = spend_budget(guided(setup, guesses), accelerator, engine, time.perf_counter() - started)
            setup = replace(budgeted, selection=setup.selection)
        training = guided(setup, guesses)
        batches = build_loader(training, engine)
        step = build_step(training, accelerator, engine if is_new else None, head)
        if result := on_main(lambda: claim(run, setup, family, held)):
            return result
        if guesses:
            on_main(lambda: run.remember_guesses(guesses))
        _announce(setup, engine, f"for {setup.settings.steps:,} steps", step)
        track = held.enter_context(tracking(accelerator, run, setup.config, callers_trackers))
        scorer = Scorer(setup, engine, step.outlier_scores)

        def conclude() -> Record:
            """On rank 0, once the final network is scored."""
            described = _describe(setup, engine, step, trainer.checked_step.fallbacks)
            if guesses and scorer.latest is not None:
                described |= calibrate(run, setup, engine, scorer.latest, guesses)
            return described

        interval = setup.settings.eval_every or evaluation_interval(setup.settings, setup.selection)
        loop = setup.settings.model_copy(update={"eval_every": interval})
        trainer = Trainer(loop, run, step, batches, scorer, track)
        return trainer.fit(conclude)


def _fit_frozen(run: Run, setup: Setup, family: str | None, accelerator: Accelerator, callers_trackers: list) -> Record:
    started, engine = time.perf_counter(), build_engine(setup)
    backbone = build_backbone(setup, engine)
    with ExitStack() as held:
        if result := on_main(lambda: claim(run, setup, family, held)):
            return result
        _announce(setup, engine, "frozen")
        track = held.enter_context(tracking(accelerator, run, setup.config, callers_trackers))
        backbone.share_out(setup.data, np.r_[setup.selection.evaluation, setup.selection.pool])
        result = on_main(lambda: fit_frozen(run, setup, backbone, _describe(setup, engine), started))
        if rank() == 0:
            track({key: value for key, value in result.items() if isinstance(value, float)}, 0)
        return result


def _describe(
    setup: Setup, engine: EngineChoice, step: TrainStep | None = None, step_fallbacks: Sequence[str] = ()
) -> Record:
    return {
        "method": method_shown(setup.config),
        "split": setup.selection.split,
        "labels": len(setup.selection.labeled),
        "pool": len(setup.selection.pool),
        "engine": engine.name,
        "hardware": describe(setup.machine.device),
        "precision": setup.machine.precision,
        "ranks": world_size(),
        "compiled": bool(step and step.compiles),
        "cuda_graph": bool(step and step.replays),
        "fallbacks": [*engine.fallbacks, *step_fallbacks],
    }


def _announce(setup: Setup, engine: EngineChoice, length: str, step: TrainStep | None = None) -> None:
    settings, selection, machine = setup.settings, setup.selection, setup.machine
    labels = f"the guesses of {settings.teacher}" if settings.teacher else f"{len(selection.labeled):,} labels"
    say(
        f"{method_shown(settings)} with {settings.model} at {Sides.of(settings.image_size)}, {length}: "
        f"{labels} in a pool of {len(selection.pool):,}, {len(setup.data.classes):,} classes."
    )
    extras = {"compiled": step and step.compiles, "CUDA graph": step and step.replays}
    extras[f"{world_size()} ranks"] = world_size() > 1
    device = f"device {machine.device} ({describe(machine.device)})"
    facts = [f"Engine {engine.name}", device, f"precision {machine.precision}"]
    say(", ".join(facts + [extra for extra, applies in extras.items() if applies]) + ".")
    if (
        len(selection.labeled) == len(selection.pool)
        and step
        and step.method.views.labeled
        and step.method.views.unlabeled
    ):
        say("Every image in the pool is labeled. To learn from a few labels, add --labels-per-class N.")
    if selection.split == "holdout":
        say(f"With no val or test split, {len(selection.evaluation):,} labeled images are held out to score on.")
    elif not selection.split and not settings.clusters and step:
        if settings.holdout:
            say(f"Nothing is held out: every class would need {MIN_TO_HOLD_OUT} labels, with some to spare.")
        say("There is no evaluation split (val/ or test/), so training runs with no accuracy to report.")
