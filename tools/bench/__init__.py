"""`bench`: time each part in a process of its own, on the same images, network, batch and cores."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fastssl.errors import UserError, unknown
from fastssl.pipelines import synthetic
from fastssl.pipelines.store.format import is_packed
from fastssl.recipes import resolve
from fastssl.recipes.config import Config
from fastssl.recipes.files import dump
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, cache_folder, refuse_to_overwrite, write_json
from fastssl.runtime.hardware import describe, host_threads
from fastssl.runtime.urls import is_url, shown
from fastssl.settings import Sides
from fastssl.tools.api.pack import pack
from fastssl.tools.assembly.build import build_engine
from fastssl.tools.assembly.setup import set_up
from fastssl.tools.bench import reading
from fastssl.tools.bench.summary import draw, verdict

PARTS = ("both", "model", "pipeline", "plain", "usb", "pairs", "usb-pairs", "methods", *reading.TITLES)
VERSIONS = ("fastssl", "torch", "torchvision", "timm", "accelerate", "nvidia-dali-cuda130", "pillow", "semilearn")


def bench(
    recipe: PathLike = "cifar10",
    data: PathLike | None = None,
    out: PathLike | None = None,
    parts: Sequence[str] | None = None,
    seconds: float = 10,
    trace: bool = False,
    imports: Sequence[str] = (),
    litdata: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """`litdata` is the URL of the same images in litData's own format."""
    has_usb = find_spec("semilearn") is not None
    for part in parts or ():
        if part not in PARTS:
            raise unknown("part", part, PARTS)
        if part.startswith("usb") and not has_usb:
            raise UserError("USB is not installed. Run pip install semilearn.")
    if trace and not out:
        raise UserError("--trace needs --out DIR to write into.")
    if out and Path(out, "bench.json").exists():
        raise UserError(f"{out} holds a benchmark already. Give another --out.")
    if out:
        refuse_to_overwrite(Path(out, "bench.png"))
    if out and trace:
        refuse_to_overwrite(Path(out, "trace.json"))
    settings = {"labels_per_class": None, "labeled_list": None, "holdout": 0} | settings
    setup = set_up(recipe, data or _generated(resolve(recipe, settings)[0]), settings)
    config = setup.config
    common: dict[str, Any] = {"seconds": seconds, "trace": str(Path(out, "trace.json")) if trace and out else None}
    common |= {"imports": list(imports), "url": data if is_url(data) else None, "litdata": litdata}
    if setup.has_budget:
        spent = _in_own_process(config, common | {"part": "budget", "workers": 0})
        if "error" in spent:
            raise UserError(f"The trial that turns the budget into steps failed: {spent['error']}")
        config = config.model_copy(update=spent)
    result: dict[str, Any] = {
        "recipe": str(recipe),
        "method": config.method["name"],
        "data": config.data if data else "generated",
        "short_side": int(np.median(setup.data.sizes(setup.selection.pool[:10_000]).min(axis=1))),
        "engine": build_engine(setup).name,
        "device": setup.machine.device.type,
        "hardware": describe(setup.machine.device),
        "precision": setup.machine.precision,
        "versions": {name: found.version for name in VERSIONS for found in metadata.distributions(name=name)},
        "config": config.model_dump(mode="json"),
        "parts": {},
    }
    skipped = {"usb": not has_usb, "usb-pairs": not has_usb, "plain": result["method"] not in ("fixmatch", "flexmatch")}
    skipped |= dict.fromkeys(reading.TITLES, not setup.data.store.is_remote)
    skipped["webdataset"] |= not shutil.which("curl")
    skipped["litdata"] = not litdata
    cores = host_threads(setup.machine.device)
    for part in parts or [part for part in PARTS if not skipped.get(part)]:
        say(f"Timing {part} ...")
        job = common | {"part": part}
        # A baseline gets its best worker count. On a CPU, workers take cores from the model.
        counts = [cores // 2 if setup.machine.device.type == "cuda" else 0, cores] if part in ("plain", "usb") else [0]
        trials = [_in_own_process(config, job | {"workers": workers}) for workers in reading.WORKERS.get(part, counts)]
        result["parts"][part] = max(
            trials, key=lambda trial: trial.get("steps_per_second", trial.get("images_per_second", 0))
        )
        result["verdict"] = verdict(result)
        if out:
            write_json(Path(out, "bench.json"), result)
    if out:
        draw(result, Path(out, "bench.png"))
    return result


def _in_own_process(config: Config, job: dict[str, Any]) -> dict[str, Any]:
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if job["part"].endswith("pairs") else {})
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.yaml").write_text(dump(config), encoding="utf-8")
        if job["part"] in reading.TITLES and is_url(config.data):
            environment["FASTSSL_CACHE"] = scratch
        command = [sys.executable, "-m", "fastssl.tools.bench.worker", scratch]
        # The job may hold a signed URL, which other users could read in a command line.
        done = subprocess.run(
            command, input=json.dumps(job), env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            last = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            return {"error": re.sub(r"\w+://\S+", lambda url: shown(url[0]), last)}
        return json.loads(Path(scratch, "result.json").read_bytes())


def _generated(config: Config) -> Path:
    """JPEGs of ImageNet's size in 1,000 classes, or PNGs of the recipe's size in 10, made once."""
    side = 32 if config.image_size == "auto" else max(Sides.of(config.image_size))
    large = config.augment.style == "crop"
    sizes, form, classes, count = (
        (synthetic.IMAGENET_SIZES, "JPEG", 1000, 2000) if large else ([(side, side)], "PNG", 10, 10_000)
    )
    packed = cache_folder() / f"generated-{'imagenet' if large else side}"
    packed.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{packed}.lock"), tempfile.TemporaryDirectory() as scratch:
        if not is_packed(packed):
            random = np.random.default_rng(0)
            pictures = [synthetic.encode(synthetic.picture(random, sizes[n % len(sizes)]), form) for n in range(101)]
            for number in range(count):
                path = Path(scratch, str(number % classes), f"{number}.{form}")
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(pictures[number % len(pictures)])
            pack(scratch, packed)
    return packed
