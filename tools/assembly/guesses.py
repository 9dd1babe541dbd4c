"""Guesses for the whole pool, by propagation or from a teacher, and how a training run learns from them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastssl.distributed import on_main
from fastssl.errors import UserError
from fastssl.features.boundary import fit_boundary
from fastssl.features.calibration import fit_temperature, sure_from
from fastssl.features.embedding import embed, joined
from fastssl.features.head import Head, discriminant
from fastssl.features.propagation import Labels
from fastssl.features.quick import Quick, best_of_each, fit_quick
from fastssl.features.triage import Triage
from fastssl.networks import Network
from fastssl.networks.tapped import Tapped
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.renderer import Renderer
from fastssl.runs.certainty import estimate
from fastssl.runs.checkpoints import on_host, save_tensors
from fastssl.runs.folder import Guesses, Run
from fastssl.runs.metrics import Record
from fastssl.tools.assembly.backbone import Backbone
from fastssl.tools.assembly.model import Model
from fastssl.tools.assembly.setup import Setup
from fastssl.tools.assembly.start import build_network, start_network
from fastssl.tools.labeling.sheet import declined_in

RECRUITED = 0.5  # the surer share of each class's guesses, which join the labels
ASIDE_SHARE, MOST_ASIDE, FEWEST_ASIDE = 0.1, 400, 20
SHAPING_IMAGES, SHAPING_A_CLASS = 1000, 10
MOST_FOR_A_HEAD, STARTING_CONFIDENCE = 20_000, 0.95


def build_backbone(setup: Setup, engine: EngineChoice) -> Backbone:
    machine, made = setup.machine, engine.make(setup.settings.policy())
    network = start_network(setup, engine)
    return Backbone(network, setup.blueprint, made, machine.device, machine.precision, setup.data.scale)


def propagate(setup: Setup, features: Tensor) -> Quick:
    """`features` are the pool's. A method that uses no unlabeled images gets a head from the labels alone."""
    chosen = setup.selection
    if len(np.unique(chosen.labels)) < 2:
        raise UserError(f"The labels of {setup.config.data} are all of one class. Label images of another.")
    places, values, declined = (
        torch.from_numpy(array).to(features.device) for array in (chosen.labeled, chosen.labels, _declined(setup))
    )
    return fit_quick(features, Labels(places, values, len(setup.data.classes)), declined, setup.is_labels_only)


def as_guesses(setup: Setup, quick: Quick) -> Guesses:
    confidences, guessed = quick.held_out.cpu().max(dim=1)
    hits = guessed.numpy() == setup.selection.labels[quick.tested.cpu().numpy()]
    labels, sureness, known = (tensor.cpu().numpy() for tensor in (quick.guesses, quick.confidences, quick.known))
    return Guesses(labels, sureness, known, _declined(setup), hits, confidences.numpy())


def what_is_known(guesses: Guesses) -> Record:
    """What a result says of the guesses."""
    return {"unknown": int((~guesses.known).sum())} | estimate(guesses.hits.tolist())


def first_guesses(setup: Setup, engine: EngineChoice) -> tuple[Guesses | None, Head | None]:
    """For a new training run, with the head that it starts from. All ranks call this, and get the same."""
    settings = setup.settings
    if settings.teacher:
        _refuse_an_odd_head(setup)
        teacher = Model(Run(settings.teacher), None, None, setup.machine.device)
        teacher.backbone.share_out(setup.data, setup.selection.pool)
        guesses = on_main(lambda: _taught(setup, teacher))
        return guesses, _students_head(guided(setup, guesses), engine) if settings.starts_trained else None
    if not settings.propagate or not settings.starts_trained or setup.method.clusters:
        return None, None  # random features have no neighbours worth following
    backbone = build_backbone(setup, engine)
    backbone.share_out(setup.data, setup.selection.pool)

    def propagated() -> tuple[Guesses, Head]:
        quick = propagate(setup, backbone.features(setup.data, setup.selection.pool))
        return as_guesses(setup, quick), Head(quick.head.weight.cpu(), quick.head.bias.cpu())

    return on_main(propagated)


@torch.no_grad()
def _refuse_an_odd_head(setup: Setup) -> None:
    """Now, and not when the trained student is calibrated."""
    Tapped(build_network(setup).eval(), len(setup.data.classes))(torch.zeros(2, 3, *setup.blueprint.sides))


def _taught(setup: Setup, teacher: Model) -> Guesses:
    def guessed(features: Tensor) -> list[np.ndarray]:
        best = teacher.classify(features).logits.softmax(dim=1).max(dim=1)
        return [part.cpu().numpy() for part in (best.indices, best.values, teacher.triage.knows(features))]

    batches = map(guessed, teacher.backbone.batches(setup.data, setup.selection.pool))
    labels, confidences, known = map(np.concatenate, zip(*batches))
    if not known.any():
        raise UserError(
            f"{teacher.run.folder} finds every image of {setup.config.data} unknown. Give images like its own."
        )
    return Guesses(labels, confidences, known, _declined(setup), known[:0], confidences[:0])


def _students_head(setup: Setup, engine: EngineChoice) -> Head:
    """Fitted to its frozen features, since the gradients of a random head would spoil them."""
    backbone, chosen = build_backbone(setup, engine), setup.selection
    rows = np.random.default_rng(setup.settings.seed).permutation(len(chosen.pool))[:MOST_FOR_A_HEAD]
    backbone.share_out(setup.data, chosen.pool[rows])

    def fitted() -> Head:
        features, labels = backbone.features(setup.data, chosen.pool[rows]).cpu(), torch.from_numpy(chosen.labels[rows])
        head = discriminant(features, labels, torch.ones(len(rows)), len(setup.data.classes))
        return head.divided_by(fit_temperature(head(features), torch.full((len(rows),), STARTING_CONFIDENCE)))

    return on_main(fitted)


def _declined(setup: Setup) -> np.ndarray:
    return np.flatnonzero(np.isin(setup.selection.pool, declined_in(setup.settings.labels, setup.data)))


def guided(setup: Setup, guesses: Guesses | None) -> Setup:
    """What to train on: no image of no class, and as labels a teacher's guesses, or the surer of propagation's."""
    if guesses is None or setup.is_labels_only:
        return setup
    chosen, kept = setup.selection, guesses.known & ~_set_aside(setup, guesses)
    labels, is_labeled = guesses.labels[kept], np.isin(np.flatnonzero(kept), chosen.labeled)
    share = 1 if setup.settings.teacher else RECRUITED
    is_labeled |= best_of_each(torch.from_numpy(guesses.confidences[kept]), torch.from_numpy(labels), share).numpy()
    chosen = replace(chosen, pool=chosen.pool[kept], hidden=chosen.hidden[kept])
    return replace(setup, selection=replace(chosen, labeled=np.flatnonzero(is_labeled), labels=labels[is_labeled]))


def _set_aside(setup: Setup, guesses: Guesses) -> np.ndarray:
    """Unlabeled images that training does not see, and that therefore show how the network meets new ones."""
    places = np.setdiff1d(np.flatnonzero(guesses.known), setup.selection.labeled)
    count = min(MOST_ASIDE, int(ASIDE_SHARE * len(places)))
    aside = np.random.default_rng(setup.settings.seed).permutation(places)[: count if count >= FEWEST_ASIDE else 0]
    return np.isin(np.arange(len(guesses.known)), aside)


def calibrate(run: Run, setup: Setup, engine: EngineChoice, network: Network, guesses: Guesses) -> Record:
    """Store when the trained network is to answer. Returns what the result says of its guesses."""
    classes, is_aside = len(setup.data.classes), _set_aside(setup, guesses)
    trained = np.random.default_rng(setup.settings.seed).permutation(np.flatnonzero(guesses.known & ~is_aside))
    places = np.r_[np.flatnonzero(is_aside), trained[: max(SHAPING_IMAGES, SHAPING_A_CLASS * classes)]]
    renderer = Renderer(setup.data, engine.make(setup.settings.policy()), setup.machine.device)
    views = renderer.plain_views(setup.selection.pool[np.r_[places, guesses.declined]], "Calibrating")
    output = joined(embed(Tapped(network, classes, setup.machine.precision), views))
    features, declined = output.features.split([len(places), len(guesses.declined)])

    labels, witnesses = torch.from_numpy(guesses.labels[places]), torch.from_numpy(is_aside[places] | ~is_aside.any())
    boundary = fit_boundary(features, labels, torch.ones_like(witnesses), witnesses, declined)
    logits = output.logits[: len(places)][witnesses]
    confidences = torch.from_numpy(guesses.confidences[places])[witnesses]
    agrees = logits.argmax(dim=1) == labels[witnesses]
    temperature = fit_temperature(logits, torch.where(agrees, confidences, 1 - confidences))
    triage = Triage(temperature, sure_from((logits / temperature).softmax(dim=1).amax(dim=1)), boundary)
    save_tensors(run.triage_path, on_host(triage.tensors()))
    agreement = {"percent": 100 * agrees.float().mean().item(), "samples": len(agrees)}
    return what_is_known(guesses) | ({"agreement": agreement} if setup.settings.teacher and is_aside.any() else {})
