"""`train`: claim the run folder, then start or resume."""

from contextlib import ExitStack
from typing import Any

from accelerate import Accelerator

from fastssl.distributed import on_main, world_size
from fastssl.errors import UserError
from fastssl.pipelines.selection import MIN_TO_HOLD_OUT
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.recipes import family
from fastssl.recipes.auto import evaluation_interval
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import describe
from fastssl.runtime.process import own_compile_cache
from fastssl.settings import Sides
from fastssl.tools.assembly.budget import spend_budget
from fastssl.tools.assembly.build import build_engines, build_loader, build_step
from fastssl.tools.assembly.caller import machine_settings
from fastssl.tools.assembly.claim import check, claim, stored_config
from fastssl.tools.assembly.engines import Engines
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
            result = _train(run, setup, family(recipe), ours, accelerator.trackers if accelerator else [])
        if not setup.config.keep_checkpoints:
            on_main(run.checkpoints.drop_all)
    return result


def _train(run: Run, setup: Setup, family: str | None, accelerator: Accelerator, callers_trackers: list) -> Record:
    with ExitStack() as held:
        if setup.machine.compile:
            held.enter_context(own_compile_cache())
        # All that can refuse a setting comes before the first write, so that a mistake leaves no run behind.
        engines = build_engines(setup)
        if setup.has_budget:
            setup = spend_budget(setup, accelerator, engines)
        batches = build_loader(setup, engines.training)
        step = build_step(setup, accelerator, None if on_main(run.has_learned) else engines.scoring)
        if result := on_main(lambda: claim(run, setup, family, held)):
            return result
        _announce(setup, engines, step)
        held.enter_context(tracking(accelerator, run, setup.config))

        def track(scalars: Record, at: int) -> None:
            for tracker in [*accelerator.trackers, *callers_trackers]:
                tracker.log(scalars, step=at)

        interval = setup.settings.eval_every or evaluation_interval(setup.settings, setup.selection)
        loop = setup.settings.model_copy(update={"eval_every": interval})
        trainer = Trainer(loop, run, step, batches, Scorer(setup, engines.scoring, step.outlier_scores), track)
        return trainer.fit(lambda: _describe(setup, engines, step, trainer.checked_step.fallbacks))


def _describe(setup: Setup, engines: Engines, step: TrainStep, step_fallbacks: list[str]) -> Record:
    return {
        "method": setup.settings.method["name"],
        "split": setup.selection.split,
        "labels": len(setup.selection.labeled),
        "pool": len(setup.selection.pool),
        "engine": engines.training.name,
        "hardware": describe(setup.machine.device),
        "precision": setup.machine.precision,
        "ranks": world_size(),
        "compiled": step.compiles,
        "cuda_graph": step.replays,
        "fallbacks": engines.fallbacks + step_fallbacks,
    }


def _announce(setup: Setup, engines: Engines, step: TrainStep) -> None:
    settings, selection, machine = setup.settings, setup.selection, setup.machine
    say(
        f"{settings.method['name']} with {settings.model} at {Sides.of(settings.image_size)} "
        f"for {settings.steps:,} steps: {len(selection.labeled):,} labels in a pool of {len(selection.pool):,}, "
        f"{len(setup.data.classes):,} classes."
    )
    extras = {"compiled": step.compiles, "CUDA graph": step.replays, f"{world_size()} ranks": world_size() > 1}
    device = f"device {machine.device} ({describe(machine.device)})"
    facts = [f"Engine {engines.training.name}", device, f"precision {machine.precision}"]
    say(", ".join(facts + [extra for extra, applies in extras.items() if applies]) + ".")
    if len(selection.labeled) == len(selection.pool) and step.method.views.labeled and step.method.views.unlabeled:
        say("Every image in the pool is labeled. To learn from a few labels, add --labels-per-class N.")
    if selection.split == "holdout":
        say(f"With no val or test split, {len(selection.evaluation):,} labeled images are held out to score on.")
    elif not selection.split and not settings.clusters:
        if settings.holdout:
            say(f"Nothing is held out: every class would need {MIN_TO_HOLD_OUT} labels, with some to spare.")
        say("There is no evaluation split (val/ or test/), so training runs with no accuracy to report.")
