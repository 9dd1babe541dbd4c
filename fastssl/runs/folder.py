"""The run folder. It holds text and plain tensors, so reading one runs no stored code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError
from torch import Tensor

from fastssl.errors import UserError
from fastssl.runs.checkpoints import Checkpoints, load_tensors
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, read_json, write_atomic

VERSION = 2


class Images(NamedTuple):
    """Keys of the content of the images that a run learns from, and of those that it is scored on."""

    learned: np.ndarray
    evaluation: np.ndarray
    labeled: np.ndarray  # those of the first whose labels it was given


class Guesses(NamedTuple):
    """What propagation, or a teacher, made of the pool."""

    labels: np.ndarray  # for each place
    confidences: np.ndarray
    known: np.ndarray  # whether the image belongs to any class
    declined: np.ndarray  # the places that the user gave no class
    hits: np.ndarray  # for each label that could be cross-validated, whether it was guessed right
    held_confidences: np.ndarray


class Run:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser()
        self.card_path = self.folder / "run.json"
        self.config_path = self.folder / "config.yaml"
        self.metrics_path = self.folder / "metrics.jsonl"
        self.weights_path = self.folder / "model.safetensors"
        self.images_path = self.folder / "images.safetensors"
        self.guesses_path = self.folder / "guesses.safetensors"
        self.triage_path = self.folder / "triage.safetensors"
        self.result_path = self.folder / "result.json"
        self.trackers_path = self.folder / "trackers"
        self.lock_path = self.folder / ".lock"
        self.checkpoints = Checkpoints(self.folder / "checkpoints")

    def card(self) -> dict[str, Any]:
        """The format version, the classes, and what identifies the data."""
        if not self.card_path.is_file():
            raise UserError(f"No run at {self.folder}. Give the folder that `fastssl train --out` wrote.")
        return read_json(self.card_path, VERSION)

    def began_on_version_1(self) -> bool:
        """Whether its images were packed, and its holdout drawn, by the rules of that version of the data."""
        return self.card().get("data_rules", 1) == 1

    def remember(self, images: Images) -> None:
        write_atomic(self.images_path, safetensors.numpy.save(images._asdict()))

    def remember_guesses(self, guesses: Guesses) -> None:
        write_atomic(self.guesses_path, safetensors.numpy.save(guesses._asdict()))

    def images(self) -> Images | None:
        """None for a run of version 1."""
        return _read_arrays(self.images_path, Images)

    def guesses(self) -> Guesses | None:
        return _read_arrays(self.guesses_path, Guesses)

    def result(self) -> dict[str, Any] | None:
        """None until the run is finished."""
        return read_json(self.result_path) if self.result_path.exists() else None

    def has_learned(self) -> bool:
        """Whether it holds weights. Until it does, nothing is lost by starting again with other settings."""
        return self.card_path.exists() and bool(self.result_path.exists() or self.checkpoints.paths())

    def weights(self) -> tuple[dict[str, Tensor], int]:
        """The final EMA weights, or an unfinished run's latest, and their step."""
        if result := self.result():
            return load_tensors(self.weights_path), result["step"]
        if not (checkpoint := self.checkpoints.newest()):
            raise UserError(f"{self.folder} has no checkpoint yet. Repeat its train command.")
        say(f"{self.folder} is not finished: using its checkpoint at step {checkpoint.step:,}.")
        state = checkpoint.state
        return {key.removeprefix("ema."): state[key] for key in state if key.startswith("ema.")}, checkpoint.step


def _read_arrays[T](path: Path, kind: Callable[..., T]) -> T | None:
    if not path.exists():
        return None
    try:
        return kind(**safetensors.numpy.load(path.read_bytes()))
    except (SafetensorError, TypeError) as error:
        raise UserError(f"{path} is damaged. Restore it, or remove it.") from error
