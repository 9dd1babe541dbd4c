"""`train`: claim the run folder, then start or resume."""

import os
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from filelock import FileLock, Timeout

import fastssl
from fastssl.distributed import on_main, world_size
from fastssl.errors import UserError
from fastssl.recipes import dump, read_config
from fastssl.recipes.auto import evaluation_interval
from fastssl.recipes.config import FREE_TO_CHANGE, Config
from fastssl.runs import folder as run_format
from fastssl.runs.folder import Run
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, write_atomic, write_json, writing
from fastssl.runtime.hardware import describe
from fastssl.settings import flatten
from fastssl.tools.api.wiring import Setup
from fastssl.training.step import TrainStep, make_accelerator
from fastssl.training.trainer import Trainer


def train(
    recipe: PathLike, data: PathLike | None = None, out: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Train into the folder `out`, or resume there, and return what `result.json` holds.

    `settings` are the recipe's keys. `method` is a name, a Method class, or a dict with `name` and its settings.
    """
    if out is None:
        raise UserError("No run folder was given. Add --out RUN.")
    run = Run(out)
    earlier = read_config(run.config_path) if run.card_path.exists() and run.card() else None
    setup = Setup.resolve(recipe, settings | ({"data": os.fspath(data)} if data else {}), earlier)
    config = setup.config
    if absent := [name for name in config.trackers if not find_spec(name)]:
        raise UserError(f"The tracker {absent[0]} is not installed. Run pip install {absent[0]}.")
    accelerator = make_accelerator(config, config.trackers, str(run.folder / "trackers"))

    if result := on_main(lambda: _check(run, setup)):
        say(f"{run.folder} is finished already. To train again, give another --out.")
        return result
    # All that can refuse a setting comes before the first write, so that a mistake leaves no run behind.
    batches = setup.loader()
    step = setup.step(accelerator, fresh=on_main(lambda: not run.checkpoints.paths()))
    with ExitStack() as held:
        if result := on_main(lambda: _claim(run, setup, held)):
            return result
        _announce(setup, step)
        loop = config.model_copy(
            update={"eval_every": config.eval_every or evaluation_interval(config, setup.selection)}
        )
        trainer = Trainer(loop, run, step, batches, setup.evaluate)
        trainer.resume()
        accelerator.init_trackers("fastssl", {key: str(v) for key, v in flatten(config.model_dump()).items()})
        for tracker in accelerator.trackers:
            held.callback(tracker.finish)
        return trainer.fit(
            {
                "method": config.method["name"],
                "split": setup.selection.split,
                "labels": len(setup.selection.labeled),
                "pool": len(setup.selection.pool),
                "engine": setup.engine_name,
                "hardware": describe(setup.device),
                "precision": step.precision,
                "ranks": world_size(),
            }
        )


def _card(setup: Setup) -> dict[str, Any]:
    return {
        "version": run_format.VERSION,
        "fastssl": fastssl.__version__,
        "classes": setup.data.classes,
        "data_fingerprint": setup.data.manifest["fingerprint"],
        "selection_fingerprint": setup.selection.fingerprint(),
    }


def _check(run: Run, setup: Setup) -> dict[str, Any] | None:
    """Refuse a folder that holds anything but this very run. Returns the result of a finished one."""
    if not run.card_path.exists():
        # A kill between the first two writes leaves the config alone.
        ours = run.lock_path.exists()
        if run.folder.is_file() or any(
            p.name[0] != "." and not (ours and p == run.config_path) for p in run.folder.glob("*")
        ):
            raise UserError(f"{run.folder} already exists and is not a run. Give another --out.")
        return None
    stored, card = run.card(), _card(setup)
    before, now = _deciding(read_config(run.config_path)), _deciding(setup.config)
    if before["method.name"] == now["method.name"]:  # a key that the method has gained since has its default
        before = flatten(setup.method.Config.model_construct().model_dump(mode="json"), "method.") | before
    if stored["data_fingerprint"] != card["data_fingerprint"]:
        changes = [f"the images or labels in {setup.config.data} are not those that it started on"]
    else:
        changes = [f"{k} was {before.get(k)}, now {now.get(k)}" for k in before | now if before.get(k) != now.get(k)]
    if not changes and stored["selection_fingerprint"] != card["selection_fingerprint"]:
        changes = ["other images are labeled"]
    if changes:
        raise UserError(f"{run.folder} holds another run: {'; '.join(changes[:8])}. Undo that, or give another --out.")
    return run.result()


def _deciding(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json", exclude=FREE_TO_CHANGE))


def _claim(run: Run, setup: Setup, held: ExitStack) -> dict[str, Any] | None:
    try:
        with writing(run.folder):
            run.folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(run.lock_path, timeout=0))
    except Timeout as error:
        raise UserError(f"Another job is training in {run.folder}. Stop it, or give another --out.") from error
    if result := _check(run, setup):  # again, now that nobody else can write
        return result
    write_atomic(run.config_path, dump(setup.config))
    if not run.card_path.exists():
        write_json(run.card_path, _card(setup))
    return None


def _announce(setup: Setup, step: TrainStep) -> None:
    config, selection = setup.config, setup.selection
    extras = (
        ", compiled" * step.compiled + ", CUDA graph" * step.graphed + f", {world_size()} ranks" * (world_size() > 1)
    )
    say(
        f"{config.method['name']} with {config.model} at {config.image_size} px for {config.steps:,} steps: "
        f"{len(selection.labeled):,} labels in a pool of {len(selection.pool):,}, {len(setup.data.classes):,} classes."
    )
    device = f"{setup.device} ({describe(setup.device)})"
    say(f"Engine {setup.engine_name}, device {device}, precision {step.precision}{extras}.")
    if selection.split == "holdout":
        say(f"With no val or test split, {len(selection.evaluation):,} labeled images are held out to score on.")
    elif not selection.split:
        say("There is no evaluation split (val/ or test/), so training runs with no accuracy to report.")
