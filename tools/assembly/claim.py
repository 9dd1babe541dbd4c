"""Whether a folder may be trained in, and taking it."""

from contextlib import ExitStack
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

import fastssl
from fastssl.errors import UserError
from fastssl.recipes.config import FREE_TO_CHANGE, Config
from fastssl.recipes.files import dump, read_config
from fastssl.runs.folder import VERSION, Images, Run
from fastssl.runtime.files import write_atomic, write_json, writing
from fastssl.settings import flatten
from fastssl.tools.assembly.setup import Setup


def stored_config(run: Run) -> Config | None:
    """None unless the folder holds a run that has learned something."""
    return read_config(run.config_path) if run.has_learned() and run.card() else None


def check(run: Run, setup: Setup, family: str | None) -> dict[str, Any] | None:
    """Refuse a folder that holds anything but this very run, or one with no weights. Returns its result, if any."""
    if not run.card_path.exists():
        # A kill between the first two writes leaves the config alone.
        ours = [run.config_path] if run.lock_path.exists() else []
        if run.folder.is_file() or any(path.name[0] != "." and path not in ours for path in run.folder.glob("*")):
            raise UserError(f"{run.folder} already exists and is not a run. Give another --out.")
        return None
    stored, card = run.card(), _card(setup, family)
    if not run.has_learned():
        return None
    before = flatten(read_config(run.config_path).model_dump(mode="json", exclude=FREE_TO_CHANGE))
    if before["method.name"] == setup.config.method["name"]:  # a key that the method has gained since has its default
        before = flatten(setup.method.Config.model_construct().model_dump(mode="json"), "method.") | before
    now = flatten(setup.config.model_dump(mode="json", exclude=FREE_TO_CHANGE))
    changes = [f"{k} was {before.get(k)}, now {now.get(k)}" for k in before | now if before.get(k) != now.get(k)]
    if stored["data_fingerprint"] != card["data_fingerprint"]:
        changes = [f"the images or labels in {setup.config.data} are not those that it started on"]
    elif family and stored.get("recipe") not in (None, family):
        changes = [f"its recipe was {stored['recipe']}, now {family}"]
    elif not changes and stored["selection_fingerprint"] != card["selection_fingerprint"]:
        changes = ["other images are labeled"]
    if changes:
        advice = f"Undo that, or give another --out; there, weights={run.folder} starts from this run's."
        raise UserError(f"{run.folder} holds another run: {'; '.join(changes[:8])}. {advice}")
    return run.result()


def claim(run: Run, setup: Setup, family: str | None, held: ExitStack) -> dict[str, Any] | None:
    """Lock the folder until `held` closes, and describe the run in it. Returns the result of a finished one."""
    try:
        with writing(run.folder):
            run.folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(run.lock_path, timeout=0))
    except Timeout as error:
        raise UserError(f"Another job is training in {run.folder}. Stop it, or give another --out.") from error
    if result := check(run, setup, family):  # again, now that nobody else can write
        return result
    card = _card(setup, family or (run.card().get("recipe") if run.has_learned() else None))
    write_atomic(run.config_path, dump(setup.config))
    write_json(run.card_path, card)
    if not run.has_learned():  # what a start that came to nothing has left
        run.guesses_path.unlink(missing_ok=True)
        run.triage_path.unlink(missing_ok=True)
    chosen = setup.selection
    labeled = setup.data.keys(chosen.pool[chosen.labeled])
    learned = labeled if setup.is_labels_only else setup.data.keys(chosen.pool)
    if setup.config.teacher and (teachers := Run(setup.config.teacher).images()):  # it passes on what it has seen
        learned, labeled = np.union1d(learned, teachers.learned), teachers.labeled
    run.remember(Images(learned, setup.data.keys(chosen.evaluation), labeled))
    return None


def _card(setup: Setup, family: str | None) -> dict[str, Any]:
    evaluation_labels = setup.data.labels[setup.selection.evaluation]
    return {
        "version": VERSION,
        "fastssl": fastssl.__version__,
        "recipe": family,
        "classes": setup.data.classes,
        "scale": setup.data.scale,
        "data_rules": 1 if setup.as_version_1 else 2,
        "evaluation_counts": np.bincount(evaluation_labels, minlength=len(setup.data.classes)).tolist(),
        "data_fingerprint": setup.data.manifest["fingerprint"],
        "selection_fingerprint": setup.selection.fingerprint(),
    }
