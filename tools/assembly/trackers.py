"""TensorBoard, Weights & Biases and MLflow, with one run there for each of ours."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from accelerate import Accelerator

from fastssl.distributed import rank
from fastssl.errors import UserError, first_line
from fastssl.recipes.config import FREE_TO_CHANGE, Config
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record
from fastssl.runtime.files import read_json, write_json
from fastssl.settings import flatten

PROJECT = "fastssl"


def require_trackers(config: Config) -> None:
    if absent := [name for name in config.trackers if not find_spec(name)]:
        raise UserError(f"The tracker {absent[0]} is not installed. Run pip install {absent[0]}.")


@contextmanager
def tracking(
    accelerator: Accelerator, run: Run, config: Config, callers: list
) -> Iterator[Callable[[Record, int], None]]:
    """Yields what passes a step's scalars on, to our trackers and to the caller's."""

    def track(scalars: Record, step: int) -> None:
        for tracker in [*accelerator.trackers, *callers]:
            tracker.log(scalars, step=step)

    with _started(accelerator, run, config):
        yield track


@contextmanager
def _started(accelerator: Accelerator, run: Run, config: Config) -> Iterator[None]:
    """A resumed run goes on under the ids that it was first given."""
    if not config.trackers or rank() > 0:
        yield
        return
    path, name = run.trackers_path / "ids.json", run.folder.resolve().name
    ids = read_json(path) if path.exists() and run.has_learned() else {}
    ids.setdefault("wandb", uuid.uuid4().hex[:8])  # MLflow chooses its own
    options = {
        "wandb": {"id": ids["wandb"], "name": name, "resume": "allow", "dir": str(run.trackers_path)},
        "mlflow": {"run_id": ids.get("mlflow"), "run_name": name},
    }
    # MLflow refuses a new value for a setting that it has seen.
    fixed = {key: str(value) for key, value in flatten(config.model_dump(exclude=FREE_TO_CHANGE)).items()}
    run.trackers_path.mkdir(exist_ok=True)
    try:
        accelerator.init_trackers(PROJECT, fixed, options)
    except Exception as error:  # each tracker raises its own kinds
        raise UserError(f"A tracker did not start: {first_line(error)}") from error
    try:
        for tracker in accelerator.trackers:
            if tracker.name == "mlflow":
                ids["mlflow"] = tracker.tracker.info.run_id
        write_json(path, ids)
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
