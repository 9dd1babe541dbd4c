"""Which pretrained backbone, at which size, embeds the images in the time that is given."""

import hashlib
import time
from contextlib import suppress
from typing import Any, NamedTuple

import timm
import torch

from fastssl.errors import UserError
from fastssl.networks.dinov2 import BASE, PATCH, SMALL
from fastssl.networks.inference import for_inference
from fastssl.recipes.config import Config
from fastssl.runtime.console import duration, say
from fastssl.runtime.files import cache_folder, read_json, write_json
from fastssl.runtime.hardware import AUTOCAST, Machine, launched_ranks
from fastssl.settings import ImageSize, Sides

WIDTHS, DEPTH = {SMALL: 384, BASE: 768}, 12
MINUTES = 2  # where none are given
OTHER_SECONDS = 10  # of a budget, for starting, packing and fitting
EFFICIENCY = {SMALL: 0.93, BASE: 1.1}  # of the whole job, against the small blocks of the trial
CORE_PETAFLOPS_A_MINUTE, GPU_PETAFLOPS_A_MINUTE = 0.018, 10
TRIAL_BATCH, TRIALS = 8, 12


class Rung(NamedTuple):
    model: str
    image_size: ImageSize

    def flops(self, depth: int = DEPTH) -> int:
        """Of one image."""
        sides, width = Sides.of(self.image_size), WIDTHS[self.model]
        tokens = (sides.height // PATCH) * (sides.width // PATCH) + 1
        return 2 * depth * tokens * width * (12 * width + 2 * tokens)


# Each costs more than the one before, and is more accurate. Size pays better than width, up to the size of pretraining.
LADDER = [Rung(SMALL, size) for size in (112, 126, 140, 168, 196, 224)] + [Rung(BASE, size) for size in (154, 182, 224)]


def choose_backbone(config: Config, images: int, machine: Machine) -> Rung:
    """The choice for some data is kept, so that later commands, labels and images find its embeddings.

    It is made anew for other minutes, or once the images have doubled.
    """
    rungs, minutes = _candidates(config), config.minutes if config.frozen else None
    if len(rungs) == 1:
        return rungs[0]
    if launched_ranks() > 1:  # each could find another choice kept
        return _best(rungs, images, minutes or MINUTES, rough_rate(machine))
    name = hashlib.sha256(ascii((config.data, rungs, machine.device.type)).encode()).hexdigest()
    path = cache_folder() / "backbones" / f"{name[:16]}.json"
    with suppress(OSError, UserError, LookupError):
        kept = read_json(path)
        if minutes in (None, kept["minutes"]) and images <= 2 * kept["images"]:
            return rungs[kept["rung"]]
    best = _best(rungs, images, minutes or MINUTES, rough_rate(machine))
    write_json(path, {"rung": rungs.index(best), "minutes": minutes or MINUTES, "images": images})
    return best


def rough_rate(machine: Machine) -> float:
    """PFLOPs a minute, over all ranks. Several ranks time nothing: they have not met yet, and must all agree."""
    if machine.device.type == "cpu" and launched_ranks() == 1:
        return _timed_rate(machine)
    on_gpu = machine.device.type == "cuda"
    rate = GPU_PETAFLOPS_A_MINUTE if on_gpu else CORE_PETAFLOPS_A_MINUTE * torch.get_num_threads()
    return rate * launched_ranks() / (2 if machine.precision == "fp32" else 1)


def _candidates(config: Config) -> list[Rung]:
    """The ladder, with whatever the user has fixed. A bare file of weights is taken for the small model's."""
    model = SMALL if config.model == "auto" and config.weights else config.model
    size = config.image_size
    rungs = {Rung(r.model if model == "auto" else model, r.image_size if size == "auto" else size) for r in LADDER}
    return LADDER if model == size == "auto" else sorted(rungs, key=Rung.flops)


def _best(rungs: list[Rung], images: int, minutes: float, rate: float) -> Rung:
    def seconds(rung: Rung) -> float:
        return 60 * images * rung.flops() / (1e15 * rate * EFFICIENCY[rung.model])

    fitting = [rung for rung in rungs if seconds(rung) <= 60 * minutes - OTHER_SECONDS]
    if not fitting and seconds(rungs[0]) > 60 * minutes:
        say(f"Even the quickest backbone needs about {duration(seconds(rungs[0]))} for {images:,} images.")
    return fitting[-1] if fitting else rungs[0]


@torch.no_grad()
def _timed_rate(machine: Machine) -> float:
    """Of two whole blocks with random weights, at their fastest."""
    rung, seconds = Rung(SMALL, 168), []
    with torch.random.fork_rng(devices=[]):
        network: Any = timm.create_model(rung.model, img_size=rung.image_size, depth=2, global_pool="avg").eval()
        tokens = torch.randn(TRIAL_BATCH, *network.pos_embed.shape[1:], dtype=AUTOCAST.get(machine.precision))
    blocks = for_inference(network, machine.device, machine.precision).blocks
    for _ in range(TRIALS):
        start = time.perf_counter()
        blocks(tokens)
        seconds.append(time.perf_counter() - start)
    return 60 * TRIAL_BATCH * rung.flops(depth=2) / (1e15 * min(seconds))
