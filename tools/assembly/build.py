"""A run's loader, network and step."""

import torch
from accelerate import Accelerator

from fastssl.distributed import rank, world_size
from fastssl.errors import UserError
from fastssl.features.head import Head
from fastssl.methods import Task
from fastssl.networks.factory import survey
from fastssl.networks.student import tracking_norms
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.loader import Loader, Share, build_ctaugment, reduced_size
from fastssl.recipes import method_config
from fastssl.settings import Sides
from fastssl.tools.assembly.engines import checked_engine
from fastssl.tools.assembly.setup import Setup
from fastssl.tools.assembly.start import build_network, start_network
from fastssl.training.step import TrainStep


def build_engine(setup: Setup) -> EngineChoice:
    return checked_engine(setup.config.engine, setup.settings.policy(), setup.machine.device)


def build_loader(setup: Setup, engine: EngineChoice) -> Loader:
    settings, device = setup.settings, setup.machine.device
    share = Share(rank(), world_size(), settings.accumulate)
    return Loader(setup.data, setup.selection, settings, settings.policy(), engine, device, settings.steps, share)


def build_step(
    setup: Setup, accelerator: Accelerator, start_with: EngineChoice | None = None, head: Head | None = None
) -> TrainStep:
    """`start_with` is the engine for a new run's first look at its data. Without one, the weights are left random."""
    settings, selection = setup.settings, setup.selection
    network = start_network(setup, start_with, head) if start_with else build_network(setup)
    found = survey(network, setup.blueprint)
    task = Task(
        classes=len(setup.data.classes),
        features=found.features,
        pool_size=len(selection.pool),
        labeled=torch.from_numpy(selection.labeled),
        labels=torch.from_numpy(selection.labels),
        steps=settings.steps,
        unlabeled_batch=settings.batch_size * settings.unlabeled_ratio,
    )
    method = setup.method(task, method_config(settings.method, setup.method))
    first = reduced_size(settings.image_size, settings.image_start)
    if (smallest := method.smallest_sides(first)) != Sides.of(settings.image_size):
        try:
            survey(network, setup.blueprint._replace(image_size=smallest))
        except UserError as error:
            remedy = "image_start=1" if smallest == first else "method.crop=1"
            raise UserError(f"{settings.model} cannot take views of {smallest}. Set {remedy}.") from error
    if settings.freeze_batchnorm and settings.starts_trained:
        for norm in tracking_norms(network):
            norm.eval()
    ctaugment = build_ctaugment(settings.augment, setup.method.views, settings.steps)
    return TrainStep(
        settings, setup.machine, accelerator, network, found.ends_in_classifier, method, settings.seed, ctaugment
    )
