"""The run folder. Reading one builds a network from timm's registry and loads plain tensors: it runs no stored code."""

from pathlib import Path
from typing import Any

import torch

from fastssl.errors import UserError
from fastssl.networks import Network, create_network
from fastssl.runs.checkpoints import Checkpoints, load_tensors
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, read_json

VERSION = 1


class Run:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.card_path = self.folder / "run.json"
        self.config_path = self.folder / "config.yaml"
        self.metrics_path = self.folder / "metrics.jsonl"
        self.weights_path = self.folder / "model.safetensors"
        self.result_path = self.folder / "result.json"
        self.lock_path = self.folder / ".lock"
        self.checkpoints = Checkpoints(self.folder / "checkpoints")

    def card(self) -> dict[str, Any]:
        """The format version, the classes, and what identifies the data."""
        if not self.card_path.is_file():
            raise UserError(f"No run at {self.folder}. Give the folder that `fastssl train --out` wrote.")
        return read_json(self.card_path, VERSION)

    def result(self) -> dict[str, Any] | None:
        """None until the run is finished."""
        return read_json(self.result_path) if self.result_path.exists() else None

    def network(self, model: str, image_size: int, device: torch.device) -> tuple[Network, int]:
        """The final EMA model, or an unfinished run's latest, and its step."""
        network = create_network(model, len(self.card()["classes"]), image_size)
        if result := self.result():
            weights, step = load_tensors(self.weights_path), result["step"]
        elif checkpoint := self.checkpoints.newest():
            weights = {key[4:]: value for key, value in checkpoint.state.items() if key.startswith("ema.")}
            step = checkpoint.step
            say(f"{self.folder} is not finished: using its checkpoint at step {step:,}.")
        else:
            raise UserError(f"{self.folder} has no checkpoint yet. Repeat its train command.")
        network.load_state_dict(weights)
        return network.to(device).eval(), step
