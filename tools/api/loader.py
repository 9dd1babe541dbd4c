"""The loader alone, for a training loop of your own."""

from collections.abc import Iterator
from typing import Any

from fastssl.batch import Batch, Stage, Views
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.runtime.files import PathLike
from fastssl.tools.assembly.build import build_engine, build_loader
from fastssl.tools.assembly.setup import set_up

TWO_VIEWS = Views(labeled=("weak",), unlabeled=("weak", "strong"))


def loader(
    recipe: PathLike, data: PathLike | Datasets, *, views: Views = TWO_VIEWS, start: int = 0, **settings: Any
) -> Iterator[Batch]:
    """The batches that `train` would see from step `start` on. Under torch.distributed, this rank's slice of them."""
    setup = set_up(recipe, data, settings)
    batches = build_loader(setup, build_engine(setup))
    return (batch for batch, _ in batches(start, Stage(setup.settings.steps, views)))
