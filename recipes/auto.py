"""Values that depend on the model, the data or the device."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from fastssl.networks import sprint
from fastssl.networks.factory import model_card
from fastssl.pipelines.pool import shuffle_for
from fastssl.pipelines.selection import Selection
from fastssl.pipelines.store.shards import PackedData
from fastssl.recipes.backbones import LADDER, WIDTHS, Rung, choose_backbone, rough_rate
from fastssl.recipes.config import Config, Resolved
from fastssl.runtime.hardware import Machine
from fastssl.settings import Sides

PASSES = 20  # over the pool, for steps=auto
STEP_RANGE = {"cpu": (100, 300), "mps": (100, 1000), "cuda": (300, 20_000)}
# For model=auto: each network, and the PFLOPs or the steps from which it is used.
SPRINT_SIZES = [("sprint_s", 0, 0), ("sprint_m", 0.15, 2500), ("sprint_l", 1.5, 20_000), ("sprint_xl", 8, 50_000)]
# For unlabeled_ratio=auto: each unit of it takes so many PFLOPs a label, or the labels would be seen too seldom.
RATIO_COST, LARGEST_RATIO = 5e-5, 5
FEWEST_STEPS = 50  # of a large backbone on a CPU


def fill_in(config: Config, data: PackedData, selection: Selection, machine: Machine, earlier: Config | None) -> Config:
    """`earlier` is the config of a run that is being resumed, whose choices hold on any device."""
    device, values = machine.device, dict[str, Any]()
    model, size = config.model, config.image_size
    budget = cache(lambda: config.petaflops or (config.minutes or 0) * rough_rate(machine))
    if config.unlabeled_ratio == "auto":
        ratio = earlier.unlabeled_ratio if earlier else _unlabeled_ratio(config, len(selection.labeled), budget)
        config = config.model_copy(update={"unlabeled_ratio": ratio})
    if model == "auto" and earlier:
        model = earlier.model
    elif not earlier and model in ("auto", *WIDTHS) and (config.propagate or config.pretrained):
        model, size = choose_backbone(config, len(selection.pool) + len(selection.evaluation), machine)
    elif model == "auto":
        model = _sprint_size(config, budget)
    card = model_card(model)
    if size == "auto":
        side = float(np.median(data.sizes(selection.pool[:1000]).min(axis=1)))
        size = earlier.image_size if earlier else _image_size(config, side, card.input_size[-1], device)
    if config.steps == "auto" and size != "auto":
        values["steps"] = earlier.steps if earlier else _steps(config, len(selection.pool), Rung(model, size), device)
    if model in sprint.WIDTHS and size != "auto":
        if config.image_size == "auto" and isinstance(size, int):
            size = max(size, sprint.SMALLEST_SIDE)
        values["model_args"] = {"stride": max(1, min(Sides.of(size)) // 28)} | config.model_args
    values |= {"model": model, "image_size": size} | ({} if earlier else shuffle_for(config, data, selection.pool))
    return config.model_copy(
        update=values | {"mean": config.mean or tuple(card.mean), "std": config.std or tuple(card.std)}
    )


def _steps(config: Config, pool: int, rung: Rung, device: torch.device) -> int:
    steps = int(np.clip(PASSES * pool // (config.batch_size * int(config.unlabeled_ratio)), *STEP_RANGE[device.type]))
    if device.type == "cpu" and rung.model in WIDTHS:  # no longer than the quickest backbone takes
        return min(steps, max(FEWEST_STEPS, STEP_RANGE["cpu"][1] * LADDER[0].flops() // rung.flops()))
    return steps


def _unlabeled_ratio(config: Config, labels: int, budget: Callable[[], float]) -> int:
    if config.steps != "auto":  # the ratio then takes nothing from the labels
        return LARGEST_RATIO
    return int(np.clip(round(budget() / (RATIO_COST * max(1, labels))), 1, LARGEST_RATIO))


def _sprint_size(config: Config, budget: Callable[[], float]) -> str:
    """The largest that the budget trains for long enough. Neighbouring sizes do about as well, so this is rough."""
    if config.steps != "auto":
        return [name for name, _, steps in SPRINT_SIZES if config.steps >= steps][-1]
    return [name for name, petaflops, _ in SPRINT_SIZES if budget() >= petaflops][-1]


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
