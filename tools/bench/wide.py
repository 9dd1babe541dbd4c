"""Time every command, engine and method at 32, 96 and 224 px, on generated images.

python -m fastssl.tools.bench.wide
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fastssl
from fastssl.batch import Stage
from fastssl.methods import METHODS
from fastssl.pipelines.synthetic import encode, picture
from fastssl.runtime.console import table
from fastssl.tools.api.inspect import inspect
from fastssl.tools.assembly.build import build_engine, build_loader, build_step
from fastssl.tools.assembly.setup import set_up
from fastssl.training.accelerator import own_accelerator

SOURCES = {32: ((32, 32), "PNG"), 96: ((96, 96), "PNG"), 224: ((500, 375), "JPEG")}
IMAGES = 500


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timings(size: int) -> dict[str, str]:
    source, form = SOURCES[size]
    random = np.random.default_rng(0)
    for number in range(IMAGES):
        path = Path("images", "train" if number >= IMAGES // 5 else "val", str(number % 10), f"{number}.{form}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(random, source), form))
    settings: dict[str, Any] = {
        "image_size": size,
        "augment.style": "crop" if size == 224 else "shift",
        "labels_per_class": 4,
    }
    commands: dict[str, Callable[[], object]] = {
        "pack": partial(fastssl.pack, "images", "data"),
        "inspect": partial(inspect, "data"),
        "train, 4 steps": partial(fastssl.train, "tiny", "data", "run", steps=4, **settings),
        "eval": partial(fastssl.evaluate, "run"),
        "predict": partial(fastssl.predict, "run", "images"),
        "export": partial(fastssl.export, "run", "model"),
        "report": partial(fastssl.report, "run"),
    }
    found = {f"{name} (s)": f"{seconds(work):.2f}" for name, work in commands.items()}
    command = [sys.executable, "-m", "fastssl", "eval", "run"]
    found["eval, command line (s)"] = (
        f"{seconds(partial(subprocess.run, command, capture_output=True, check=True)):.2f}"
    )
    for engine in ("torch", "dali"):
        batches = fastssl.loader("tiny", "data", engine=engine, **settings)
        steps = 2**23 // 64 // size**2 + 6
        all(itertools.islice(batches, steps))
        found[f"{engine} engine (ms a step)"] = (
            f"{1000 / steps * seconds(partial(all, itertools.islice(batches, steps))):.1f}"
        )
    for method in METHODS:
        setup = set_up("tiny", "data", settings | {"method": method, "batch_size": 4, "unlabeled_ratio": 4})
        with own_accelerator(setup.machine) as accelerator:
            step = build_step(setup, accelerator)
            (batch,) = build_loader(setup, build_engine(setup))(100, Stage(101, step.method.views))
            fastest = min(seconds(partial(step, 100, *batch)) for _ in range(3))
        found[f"{method} (ms a step)"] = f"{1000 * fastest:.0f}"
    return found


if __name__ == "__main__":
    fastssl.tune_process()
    columns = []
    for size in SOURCES:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            columns.append(timings(size))
            os.chdir(Path(scratch).parent)
    print(table(["", *(f"{size} px" for size in SOURCES)], [[key, *(c[key] for c in columns)] for key in columns[0]]))
