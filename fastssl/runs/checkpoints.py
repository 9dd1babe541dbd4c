"""Checkpoints: one safetensors file each, checksummed, and written atomically in the background."""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from fastssl.errors import UserError
from fastssl.runtime.console import say
from fastssl.runtime.files import write_atomic


class Checkpoint(NamedTuple):
    step: int
    seconds: float  # of training so far
    state: dict[str, Tensor]
    stage_open: bool = False  # the method has ended whatever stage it had to end before this step
    flops: float | None = None  # so far; format 1 did not count them


def on_host(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, value in state.items()}


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    write_atomic(path, safetensors.torch.save(tensors, {"crc32": _checksum(tensors)}))


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if (file.metadata() or {}).get("crc32") == _checksum(tensors):
                return tensors
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}).") from error
    raise UserError(f"{path} is damaged (its checksum is wrong).")


def _checksum(tensors: dict[str, Tensor]) -> str:
    crc = 0
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{key}{list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)


def _from_version_1(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its meter was one vector, and it had no average of the method's own layers: that starts from the layers."""
    sums = state.pop("meter.sums")
    calls, labeled, total, rows, accepted, known, right = sums[:7]
    meter = {
        "loss": (total, calls),
        "labeled_loss": (labeled, calls),
        "unlabeled_loss": (total - labeled, calls),
        "mask_rate": (accepted, rows),
        "pseudo_label_accuracy": (100 * right, known),
    }
    heads = {f"ema_heads.{key.removeprefix('method.')}": v for key, v in state.items() if key.startswith("method.")}
    return state | heads | {f"meter.{k}": torch.stack(v) for k, v in meter.items()} | {"meter.class_counts": sums[7:]}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future | None = None

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)

    def newest(self) -> Checkpoint | None:
        """The newest that is whole, or None if none was ever written."""
        for path in (paths := self.paths()):
            try:
                state = load_tensors(path)
            except UserError as error:
                say(f"{error} Trying the checkpoint before it.")
                continue
            step, seconds = int(state.pop("step")), float(state.pop("seconds"))
            stage_open = bool(state.pop("stage_open", False))
            flops = float(state.pop("flops")) if "flops" in state else None
            state = _from_version_1(state) if "meter.sums" in state else state
            return Checkpoint(step, seconds, state, stage_open, flops)
        if paths:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore one, or train into a new folder.")
        return None

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Returns once the state is copied; `wait` raises what goes wrong after that."""
        self.wait()
        tensors = on_host(checkpoint.state)
        tensors |= {"step": torch.tensor(checkpoint.step), "seconds": torch.tensor(checkpoint.seconds)}
        tensors["stage_open"] = torch.tensor(checkpoint.stage_open)
        if checkpoint.flops is not None:
            tensors["flops"] = torch.tensor(checkpoint.flops, dtype=torch.float64)
        self._pending = self._writer.submit(self._write, tensors, keep)

    def wait(self, block: bool = True) -> None:
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def drop_after(self, step: int) -> None:
        """Remove what a kill left half written, and damaged checkpoints, so that pruning never counts them."""
        for path in [*self.folder.glob(".*.partial"), *(p for p in self.paths() if p.name > self._name(step))]:
            path.unlink()

    def drop_all(self) -> None:
        for path in self.paths():
            path.unlink()

    def _write(self, tensors: dict[str, Tensor], keep: int) -> None:
        save_tensors(self.folder / self._name(int(tensors["step"])), tensors)
        for old in self.paths()[keep:]:
            old.unlink()

    @staticmethod
    def _name(step: int) -> str:
        return f"step-{step:09d}.safetensors"
