"""What a new run's network takes from given weights, and from the data, before its first step."""

import numpy as np
import torch

from fastssl.features.head import Head
from fastssl.networks import Network
from fastssl.networks.factory import create_network, load_weights
from fastssl.networks.sprint import Whitening
from fastssl.networks.tapped import Tapped
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.renderer import Renderer
from fastssl.recipes.origin import read_start
from fastssl.runtime.console import say
from fastssl.runtime.process import seed_generators
from fastssl.settings import Sides
from fastssl.tools.assembly.setup import Setup

WHITENING_PIXELS = 2**21


def build_network(setup: Setup, pretrained: bool = False) -> Network:
    seed_generators(setup.settings.seed, setup.machine.device)
    if pretrained and setup.module is None:
        say(f"Loading the pretrained {setup.settings.model}; the first time, that is a download.")
    return create_network(setup.blueprint, pretrained)


def start_network(setup: Setup, engine: EngineChoice, head: Head | None = None) -> Network:
    """On the host. It takes the `head` unless its weights bring one for these classes."""
    settings, has_head = setup.settings, False
    network = build_network(setup, pretrained=settings.pretrained and not settings.weights)
    if settings.weights:
        state, classes = read_start(settings.weights)
        has_head = load_weights(network, setup.blueprint, state, with_head=classes in (None, setup.data.classes))
        has_head &= classes is not None  # a head of the right size may still be for other classes
    if head and not has_head:
        Tapped(network, len(setup.data.classes)).set_head(*head)
    if not settings.starts_trained:
        _fit_stem(setup, network, Renderer(setup.data, engine.make(settings.policy()), setup.machine.device))
    return network


def _fit_stem(setup: Setup, network: Network, renderer: Renderer) -> None:
    for stem in (module for module in network.modules() if isinstance(module, Whitening)):
        count = WHITENING_PIXELS // Sides.of(setup.settings.image_size).pixels + 1
        ids = np.random.default_rng(setup.settings.seed).permutation(setup.selection.pool)[:count]
        stem.fit(torch.cat(list(renderer.plain_views(ids, "Fitting the stem"))))
