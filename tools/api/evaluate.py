"""`eval`."""

from typing import Any

import numpy as np

from fastssl.distributed import rank, world_size
from fastssl.errors import UserError, some
from fastssl.pipelines.engines import EngineName
from fastssl.pipelines.plain import plain_batches
from fastssl.pipelines.selection import select
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import EVALUATION_SPLITS
from fastssl.runtime.console import table
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import DeviceName
from fastssl.tools.api.trained import Trained
from fastssl.training.scoring import score
from fastssl.training.step import StepConfig, make_accelerator

LISTED_CLASSES = 30


def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    *,
    split: str | None = None,
    engine: EngineName | None = None,
    device: DeviceName | None = None,
) -> dict[str, Any]:
    """Top-1, top-5, balanced and per-class accuracy in percent. Classes are matched by name."""
    make_accelerator(StepConfig(device=device or "auto"))
    model = Trained(run, engine, device)
    location = data or model.config.data or ""
    packed = open_data(data) if data else model.own_data()
    split = split or next((name for name in EVALUATION_SPLITS if len(packed.ids(name))), None)
    if split:
        ids = packed.ids(split)
    elif model.is_own(packed):
        split, ids = "holdout", select(packed, model.config).evaluation
        if not len(ids):
            raise UserError(f"{location} has no evaluation split. Give --data a folder of other labeled images.")
    else:
        split, ids = "all", packed.ids("train")  # plain class folders of new images
    ids = ids[packed.labels[ids] >= 0]
    if not len(ids):
        raise UserError(f"{location} has no labeled images to score in the split '{split}'.")
    labels = model.labels_in(packed)[ids]
    if strange := [f"'{packed.classes[label]}'" for label in np.unique(packed.labels[ids[labels < 0]])]:
        raise UserError(f"{location} has classes that the run does not know: {some(strange)}.")
    mine = slice(rank(), None, world_size())
    scores = score(model.network, plain_batches(model.engine, packed, ids[mine], labels[mine]), model.classes)
    return {"step": model.step, "split": split} | scores


def headline(result: dict[str, Any]) -> str:
    if result["top1"] is None:
        return f"Trained for {result['step']:,} steps, with no evaluation split to score."
    return (
        f"Top-1 {result['top1']:.2f}%, top-5 {result['top5']:.2f}%, balanced {result['balanced']:.2f}% "
        f"on {result['samples']:,} images ({result['split']}), with the EMA weights of step {result['step']:,}."
    )


def as_text(result: dict[str, Any]) -> str:
    rows = [(name, f"{accuracy:.1f}") for name, accuracy in sorted(result["per_class"].items(), key=lambda row: row[1])]
    rest = f"\nThe {LISTED_CLASSES} weakest of {len(rows):,} classes; --json has all." * (len(rows) > LISTED_CLASSES)
    return f"{headline(result)}\n\n{table(['class', 'top-1 (%)'], rows[:LISTED_CLASSES])}{rest}"
