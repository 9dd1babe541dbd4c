"""Values that depend on the model, the data or the device."""

import math
from typing import Any

import numpy as np
import torch

from fastssl.networks.factory import model_card
from fastssl.pipelines.selection import Selection
from fastssl.pipelines.store.shards import PackedData
from fastssl.recipes.config import Config, Resolved

PASSES = 20  # over the pool, for steps=auto
STEP_RANGE = {"cpu": (100, 300), "mps": (100, 1000), "cuda": (300, 20_000)}


def fill_in(
    config: Config, data: PackedData, selection: Selection, device: torch.device, earlier: Config | None
) -> Config:
    """`earlier` is the config of a run that is being resumed, whose choices hold on any device."""
    card = model_card(config.model)
    values: dict[str, Any] = {"mean": config.mean or tuple(card.mean), "std": config.std or tuple(card.std)}
    if config.steps == "auto":
        steps = PASSES * len(selection.pool) // (config.batch_size * config.unlabeled_ratio)
        values["steps"] = earlier.steps if earlier else int(np.clip(steps, *STEP_RANGE[device.type]))
    if config.image_size == "auto":
        side = float(np.median(data.sizes(selection.pool[:1000]).min(axis=1)))
        values["image_size"] = earlier.image_size if earlier else _image_size(config, side, card.input_size[-1], device)
    return config.model_copy(update=values)


def evaluation_interval(config: Resolved, selection: Selection) -> int:
    """20 evaluations or more, but fewer where they would take over about a tenth of the run."""
    steps, images = config.steps, config.batch_size * (1 + 2 * config.unlabeled_ratio)
    if not len(selection.evaluation):
        return steps
    affordable = 0.3 * steps * images / len(selection.evaluation)  # a training pass costs three plain ones
    return min(5120, math.ceil(steps / np.clip(int(affordable), 1, 20)))


def _image_size(config: Config, side: float, native: int, device: torch.device) -> int:
    if not config.starts_trained:
        return int(np.clip(side, 16, native))
    # Pretrained features need a fair size even of small images. Both sizes suit 14 and 16 px patches.
    return 112 if device.type == "cpu" and side <= 112 else 224
