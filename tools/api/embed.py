"""`embed`."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastssl.distributed import on_main
from fastssl.errors import UserError
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.runtime.files import PathLike, refuse_to_overwrite, write_atomic
from fastssl.tools.assembly.build import build_engine
from fastssl.tools.assembly.guesses import build_backbone
from fastssl.tools.assembly.setup import set_up
from fastssl.training.accelerator import own_accelerator


class Embeddings(NamedTuple):
    paths: list[str]
    features: np.ndarray  # float32, with a row for each path


def embed(data: PathLike | Datasets, out: PathLike | None = None, **settings: Any) -> Embeddings:
    """The features that `quick` would use, of every image, also written to the .npz file `out`.

    `settings` are the keys of `quick`. With `weights`, they are a run's.
    """
    target = Path(out).expanduser() if out else None
    if target and target.suffix != ".npz":
        raise UserError(f"{target} must end in .npz.")
    if target:
        refuse_to_overwrite(target)
    setup = set_up("quick", data, settings, needs_labels=False)
    paths = list(setup.data.paths())
    ids = np.array(sorted(range(len(paths)), key=paths.__getitem__))

    def read() -> Embeddings:
        found = Embeddings(sorted(paths), backbone.features(setup.data, ids).cpu().numpy())
        if target:
            np.savez(file := io.BytesIO(), paths=found.paths, features=found.features)
            write_atomic(target, file.getvalue())
        return found

    with own_accelerator(setup.machine):
        backbone = build_backbone(setup, build_engine(setup))
        backbone.share_out(setup.data, np.sort(ids))
        return on_main(read)
