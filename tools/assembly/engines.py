"""Which engine makes a run's views."""

import torch

from fastssl.pipelines.engines import EngineChoice, EngineName, choose_engine
from fastssl.pipelines.policy import Policy
from fastssl.pipelines.selfcheck import trusted_engine
from fastssl.runtime.console import say


def checked_engine(name: EngineName, policy: Policy, device: torch.device) -> EngineChoice:
    """The tests hold both engines to Pillow on a CPU. On any other device they are checked here."""
    chosen = choose_engine(name, policy, device)
    if not needs_check(device):
        return chosen
    trusted, fallbacks = trusted_engine(chosen, policy)
    for fallback in fallbacks:
        say(fallback, any_rank=True)
    return trusted._replace(fallbacks=tuple(fallbacks))


def needs_check(device: torch.device) -> bool:
    return device.type != "cpu"
