"""The loader alone, for a training loop of your own."""

from collections.abc import Iterator
from typing import Any

from fastssl.batch import Batch, Stage, Views
from fastssl.runtime.files import PathLike
from fastssl.tools.api.wiring import Setup

TWO_VIEWS = Views(labeled=("weak",), unlabeled=("weak", "strong"))


def loader(
    recipe: PathLike, data: PathLike, *, views: Views = TWO_VIEWS, start: int = 0, **settings: Any
) -> Iterator[Batch]:
    """The batches that `train` would see from step `start` on. Under torch.distributed, this rank's slice of them."""
    setup = Setup.resolve(recipe, settings | {"data": str(data)})
    return (batch for batch, _ in setup.loader()(start, Stage(int(setup.config.steps), views)))
