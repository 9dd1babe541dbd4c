"""Engines execute a plan: decode each image once, and make every view of it."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fastssl.errors import UserError
from fastssl.pipelines.policy import Plan, Policy

EngineName = Literal["auto", "dali", "torch"]
SMALL_IMAGES = 96  # up to this size, batched ops beat DALI's work on each sample
DECODED_PIXELS = 2**27  # about this many at once, so that a batch of camera files cannot fill the memory


class Engine:
    holds = False  # whether it keeps decoded images

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device = policy, device

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """Those ids whose encoded bytes `render` needs."""
        return ids

    def render(self, ids: np.ndarray, encoded: Mapping[int, bytes], plans: Sequence[Plan]) -> list[Tensor]:
        """For each plan, a normalised float32 channels-last (n, 3, size, size) tensor on the device."""
        raise NotImplementedError

    def pixels(self, view: Tensor) -> np.ndarray:
        """A view as (n, size, size, 3) bytes again, to look at."""
        scaled = (view.permute(0, 2, 3, 1).cpu().numpy() * self.policy.std + self.policy.mean) * 255
        return np.rint(scaled).clip(0, 255).astype(np.uint8)


def pieces(pixels: np.ndarray, budget: int = DECODED_PIXELS) -> list[np.ndarray]:
    """Runs of rows that each hold about `budget` pixels at most."""
    return np.split(np.arange(len(pixels)), np.flatnonzero(np.diff(np.cumsum(pixels) // budget)) + 1)


def why_no_dali(device: torch.device) -> str | None:
    if not (find_spec("nvidia") and find_spec("nvidia.dali")):
        return "DALI is not installed (on Linux: pip install nvidia-dali-cuda130)"
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return "DALI runs only on CPUs and NVIDIA GPUs"
    return None


def choose_engine(name: EngineName, policy: Policy, device: torch.device) -> Literal["dali", "torch"]:
    obstacle = why_no_dali(device)
    if name == "dali" and obstacle:
        raise UserError(f"{obstacle}. Or use --engine torch.")
    if name != "auto":
        return name
    return "torch" if obstacle or (policy.augment.style == "shift" and policy.size <= SMALL_IMAGES) else "dali"


def make_engine(name: EngineName, policy: Policy, device: torch.device, hold: np.ndarray | None = None) -> Engine:
    """`hold` lists, in order, ids that will come again, which an engine may keep decoded."""
    if choose_engine(name, policy, device) == "dali":
        from fastssl.pipelines.engines.dali import DaliEngine

        return DaliEngine(policy, device)
    from fastssl.pipelines.engines.batched import TorchEngine

    return TorchEngine(policy, device, hold)
