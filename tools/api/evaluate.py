"""`eval`."""

import os
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from fastssl.distributed import my_share
from fastssl.errors import UserError, first_few
from fastssl.pipelines.engines import EngineName
from fastssl.pipelines.renderer import Renderer
from fastssl.pipelines.selection import select
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import EVALUATION_SPLITS
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import DeviceName, Machine
from fastssl.tools.api.load import Model, as_model
from fastssl.tools.assembly.caller import machine_settings
from fastssl.training.accelerator import own_accelerator
from fastssl.training.scoring import score


def evaluate(
    run: PathLike | Model,
    data: PathLike | Datasets | None = None,
    *,
    split: str | None = None,
    engine: EngineName | None = None,
    device: DeviceName | None = None,
    accelerator: Accelerator | None = None,
) -> dict[str, Any]:
    """Top-1, top-5, balanced and per-class accuracy in percent. Classes are matched by name."""
    if not isinstance(run, Model):
        device = device or machine_settings(accelerator).get("device")
    model = as_model(run, engine=engine, device=device)
    with own_accelerator(Machine(model.device, "fp32", compile=False, cuda_graph=False)):
        return _evaluate(model, data, split)


def _evaluate(model: Model, data: PathLike | Datasets | None, split: str | None) -> dict[str, Any]:
    packed = model.own_data() if data is None else open_data(data)
    location = data if isinstance(data, str | os.PathLike) else model.settings.data if data is None else "The Dataset"
    split = split or next((name for name in EVALUATION_SPLITS if len(packed.ids(name))), None)
    if split:
        ids = packed.ids(split)
    elif model.is_own(packed):
        split, ids = "holdout", select(packed, model.settings).evaluation
        if not len(ids):
            raise UserError(f"{location} has no evaluation split. Give --data a folder of other labeled images.")
    else:
        split, ids = "all", packed.ids("train")  # plain class folders of new images
    ids = ids[packed.labels[ids] >= 0]
    if not len(ids):
        raise UserError(f"{location} has no labeled images to score in the split '{split}'.")
    labels = model.labels_in(packed)[ids]
    if strange := [f"'{packed.classes[label]}'" for label in np.unique(packed.labels[ids[labels < 0]])]:
        raise UserError(f"{location} has classes that the run does not know: {first_few(strange)}.")
    views = Renderer(packed, model.engine, model.device).plain_views(my_share(ids), "Scoring")
    scores = score(model.network, views, torch.from_numpy(my_share(labels)), model.classes)
    return {"step": model.step, "split": split} | scores
