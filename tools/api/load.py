"""`load`."""

from typing import Any

from torch import nn

from fastssl.errors import UserError
from fastssl.pipelines.engines import EngineName
from fastssl.runs.folder import Run
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import DeviceName, choose_device
from fastssl.runtime.process import as_guest
from fastssl.tools.assembly.model import Model


def load(
    run: PathLike, *, model: nn.Module | None = None, engine: EngineName | None = None, device: DeviceName | None = None
) -> Model:
    """A run's model, to pass to `predict`, `evaluate` or `export` in the run's place as often as you like.

    A run that was trained from an nn.Module needs one of that kind as `model`.
    """
    chosen = choose_device(device or "auto")
    with as_guest(chosen):
        return Model(Run(run), model, engine, chosen)


def as_model(run: PathLike | Model, **options: Any) -> Model:
    if not isinstance(run, Model):
        return load(run, **options)
    if given := [name for name, value in options.items() if value is not None]:
        raise UserError(f"The model is loaded already. Give {given[0]} to fastssl.load.")
    return run
