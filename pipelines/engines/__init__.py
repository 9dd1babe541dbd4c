"""Engines execute a plan: decode each image once, and make every view of it."""

from importlib.util import find_spec
from typing import Literal, NamedTuple

import torch

from fastssl.errors import UserError, first_line
from fastssl.pipelines.engines.base import Engine
from fastssl.pipelines.policy import Policy

EngineName = Literal["auto", "dali", "torch"]
SMALL_IMAGES = 96  # up to this size, batched ops beat DALI's work on each sample on a GPU too


class EngineChoice(NamedTuple):
    name: Literal["dali", "torch"]
    device: torch.device
    fallbacks: tuple[str, ...] = ()  # why it is not the engine that was first chosen

    def make(self, policy: Policy) -> Engine:
        if self.name == "dali":
            from fastssl.pipelines.engines.dali import DaliEngine

            return DaliEngine(policy, self.device)
        from fastssl.pipelines.engines.batched import TorchEngine

        return TorchEngine(policy, self.device)


def why_no_dali(device: torch.device) -> str | None:
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        return "DALI is not installed (on Linux: pip install nvidia-dali-cuda130)"
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return "DALI runs only on CPUs and NVIDIA GPUs"
    if device.type == "cpu":
        return None
    try:
        from fastssl.pipelines.engines.dali import why_not_on_this_driver
    except (ImportError, OSError) as error:
        return f"DALI does not load ({first_line(error)})"
    return why_not_on_this_driver()


def choose_engine(name: EngineName, policy: Policy, device: torch.device) -> EngineChoice:
    """On a CPU the torch engine is the faster at any size, and resamples as Pillow and so as an export's users do."""
    is_small = policy.fixed_crop and policy.sides.pixels <= SMALL_IMAGES**2
    if name == "torch" or (name == "auto" and (is_small or device.type == "cpu")):
        return EngineChoice("torch", device)
    obstacle = why_no_dali(device)
    if name == "dali" and obstacle:
        raise UserError(f"{obstacle}. Or use --engine torch.")
    return EngineChoice("torch" if obstacle else "dali", device)
