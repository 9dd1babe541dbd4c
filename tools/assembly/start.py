"""What a new run's network takes from given weights, and from the data, before its first step."""

import numpy as np
import torch
from torch import Tensor

from fastssl.batch import Output
from fastssl.errors import UserError
from fastssl.features.embedding import embed, joined
from fastssl.features.head import template_head
from fastssl.networks import Network, Student
from fastssl.networks.factory import load_weights
from fastssl.networks.interface import final_layers
from fastssl.networks.sprint import Whitening
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.renderer import Renderer
from fastssl.recipes.origin import read_start
from fastssl.settings import Sides
from fastssl.tools.assembly.setup import Setup

TEMPLATE_LABELED = 32  # a class; more hardly move a mean
TEMPLATE_UNLABELED = 1000
WHITENING_PIXELS = 2**21


def start_network(setup: Setup, network: Network, engine: EngineChoice) -> None:
    settings, has_head = setup.settings, False
    if settings.weights:
        state, classes = read_start(settings.weights)
        has_head = load_weights(network, setup.blueprint, state, with_head=classes in (None, setup.data.classes))
        has_head &= classes is not None  # a head of the right size may still be for other classes
    renderer = Renderer(setup.data, engine.make(settings.policy()), setup.machine.device)
    if not settings.starts_trained:  # random features have no templates worth starting from
        _fit_stem(setup, network, renderer)
    elif settings.template_head and not has_head and not setup.method.clusters:
        _start_head(setup, network.to(setup.machine.device).eval(), renderer)
        network.train()


def _fit_stem(setup: Setup, network: Network, renderer: Renderer) -> None:
    for stem in (module for module in network.modules() if isinstance(module, Whitening)):
        count = WHITENING_PIXELS // Sides.of(setup.settings.image_size).pixels + 1
        ids = np.random.default_rng(setup.settings.seed).permutation(setup.selection.pool)[:count]
        stem.fit(torch.cat(list(renderer.plain_views(ids, "Fitting the stem"))))


@torch.no_grad()
def _start_head(setup: Setup, network: Network, renderer: Renderer) -> None:
    """Each final layer starts from the templates of its own input, whatever comes before it in the head."""
    chosen, classes = setup.selection, len(setup.data.classes)
    layers = final_layers(network, classes)
    widths = [layer.weight[0].numel() for layer in layers]
    student, inputs = Student(network, setup.machine.precision), dict[torch.nn.Module, Tensor]()

    def with_layer_inputs(images: Tensor) -> Output:
        logits = student(images).logits
        if not layers or [inputs[layer][0].numel() for layer in layers if layer in inputs] != widths:
            raise UserError(f"{setup.settings.model} has no linear head to start. Set template_head=0.")
        return Output(logits, torch.cat([inputs[layer].flatten(1).float() for layer in layers], dim=1))

    def features(ids: np.ndarray) -> Tensor:
        return joined(embed(with_layer_inputs, renderer.plain_views(ids, "Starting the head"))).features

    rows = np.concatenate([np.flatnonzero(chosen.labels == label)[:TEMPLATE_LABELED] for label in range(classes)])
    others = np.random.default_rng(setup.settings.seed).permutation(np.delete(chosen.pool, chosen.labeled))
    hooks = [layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0]})) for layer in layers]
    labeled, labels = features(chosen.pool[chosen.labeled[rows]]), torch.from_numpy(chosen.labels[rows])
    pool = features(others[:TEMPLATE_UNLABELED]) if len(others) and setup.method.views.unlabeled else labeled[:0]
    for hook in hooks:
        hook.remove()
    for layer, own_labeled, own_pool in zip(layers, labeled.split(widths, dim=1), pool.split(widths, dim=1)):
        weight, bias = template_head(own_labeled, labels, own_pool, classes, setup.settings.template_head)
        layer.weight.copy_(weight.view(layer.weight.shape))
        if layer.bias is not None:
            layer.bias.copy_(bias)
