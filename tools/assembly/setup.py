"""Settings, with the data and the machine that they name."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from fastssl.errors import UserError
from fastssl.methods import Method
from fastssl.networks.factory import Blueprint, model_card
from fastssl.pipelines.selection import Selection, select
from fastssl.pipelines.sources.labels import NO_LABELING
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.pixels import short_side_for
from fastssl.pipelines.store.shards import PackedData
from fastssl.recipes import family, resolve
from fastssl.recipes.auto import fill_in
from fastssl.recipes.config import Config, Resolved
from fastssl.recipes.files import read_config
from fastssl.runs.folder import Run
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import Machine, choose_machine, launched_ranks, memory_of
from fastssl.runtime.urls import lasting_name
from fastssl.settings import Sides

CLUSTERS = 10
LEAST_ACTIVATIONS = 4  # that any network keeps for its gradients, in multiples of its input


@dataclass(frozen=True)
class Setup:
    config: Config  # as a run stores it: only what depends on the machine is still automatic
    method: type[Method]
    module: nn.Module | None
    data: PackedData
    selection: Selection
    machine: Machine
    has_budget: bool = False  # whose number of steps is still to be found
    as_version_1: bool = False  # the run began on data that was packed by that version's rules

    @cached_property
    def settings(self) -> Resolved:
        return self.config.resolved()

    @property
    def is_labels_only(self) -> bool:
        return not self.method.views.unlabeled and not self.config.teacher

    @property
    def blueprint(self) -> Blueprint:
        return self.settings.blueprint(max(2, len(self.data.classes)), self.module)  # it may have none yet


def set_up(
    recipe: PathLike,
    data: Any,
    given: dict[str, Any],
    stored: Config | None = None,
    as_version_1: bool = False,
    needs_labels: bool = True,
) -> Setup:
    """`data` is a path, a Dataset, or None where the recipe or the `stored` settings of a run name it."""
    is_path = isinstance(data, str | os.PathLike)
    config, method = resolve(recipe, given | ({"data": os.fspath(data)} if is_path else {}), stored)
    machine = choose_machine(config)
    _refuse_contradictions(recipe, config, given)
    teacher = Run(config.teacher).card() if config.teacher else {}
    if config.teacher and is_path:
        config = _with_teachers_labeling(config, Run(config.teacher))
    if config.labeled_list and not Path(config.labeled_list).expanduser().is_file():
        raise UserError(f"No file at {config.labeled_list}. Set labeled_list to a file that lists the labeled images.")
    if config.short_side == "auto" and not stored:
        config = config.model_copy(update={"short_side": short_side_for(config.image_size)})
    if data is not None and not is_path:
        packed = open_data(data, config.labeling(), teacher.get("scale"), short_side=config.cached_side)
        config = config.model_copy(update={"data": str(packed.folder)})
    elif config.data:
        packed = open_data(config.data, config.labeling(), teacher.get("scale"), as_version_1, config.cached_side)
    else:
        raise UserError("No data was given. Add --data FOLDER.")
    paths = {key: getattr(config, key) for key in ("data", "labels", "classes", "labeled_list", "teacher")}
    config = config.model_copy(update={k: lasting_name(v) for k, v in paths.items() if v})
    if config.keep_duplicates:
        packed.restore_copies()
    if config.clusters and not method.clusters:
        raise UserError("clusters is for the methods tmi and iic. Use the cluster recipe, or leave it out.")
    if method.clusters and not config.clusters and len(packed.classes) < 2:
        say(f"The data has no classes, so the run finds {CLUSTERS} clusters. For another number, set clusters.")
        config = config.model_copy(update={"clusters": CLUSTERS})
    selection = select(packed, config, as_version_1, teacher.get("classes", None if needs_labels else packed.classes))
    has_budget = (
        config.steps == "auto" and bool(config.minutes or config.petaflops) and not stored and not config.frozen
    )
    config = fill_in(config, packed, selection, machine, stored)
    if config.image_start < 1 and model_card(config.model).fixed_input_size:
        raise UserError(f"{config.model} takes one image size only. Set image_start=1.")
    if not config.frozen:
        _refuse_if_too_large(config.resolved(), method, machine)
    module = given.get("model")
    module = module if isinstance(module, nn.Module) else None
    return Setup(config, method, module, packed, selection, machine, has_budget, as_version_1)


def _refuse_contradictions(recipe: PathLike, config: Config, given: dict[str, Any]) -> None:
    if config.frozen and (given.get("steps") or config.petaflops or config.teacher or config.clusters):
        raise UserError("A frozen network, as in quick, takes no steps, petaflops, teacher or clusters. Use finetune.")
    if not config.teacher and family(recipe) == "distill":
        raise UserError("distill learns from another run. Add teacher=RUN.")


def _with_teachers_labeling(config: Config, teacher: Run) -> Config:
    """On the teacher's own folder, its file of labels still says which images are for scoring."""
    theirs = read_config(teacher.config_path)
    if config.labeling() != NO_LABELING or lasting_name(config.data or "") != theirs.data:
        return config
    return config.model_copy(update=theirs.labeling()._asdict())


def _refuse_if_too_large(settings: Resolved, method: type[Method], machine: Machine) -> None:
    """By a low estimate, before the system has to kill the process."""
    views = settings.batch_size * (len(method.views.labeled) + settings.unlabeled_ratio * len(method.views.unlabeled))
    sides = Sides.of(settings.image_size)
    view_bytes = 4 * 3 * sides.pixels
    ranks = launched_ranks()
    needed = views * view_bytes * (settings.accumulate + LEAST_ACTIVATIONS) // (settings.accumulate * ranks)
    if needed > (memory := memory_of(machine.device)):
        raise UserError(
            f"A step of {views:,} views at {sides} needs over {needed // 10**9:,} GB, and "
            f"{machine.device} has {memory / 1e9:,.0f} GB. Lower batch_size, unlabeled_ratio or image_size."
        )
