"""One clock for every part."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastssl.runtime.hardware import synchronize

WINDOWS = 5
WARM_UP = 4  # steps: enough for a CUDA graph's capture, and for the heap to stop growing


def measure(
    step: Callable[[Any], object], batches: Iterator[Any], device: torch.device, seconds: float
) -> dict[str, float]:
    """The median rate of several windows, their spread, and the warm-up apart."""

    def window(steps: int) -> tuple[float, float]:
        start, waited = time.perf_counter(), 0.0
        for _ in range(steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            step(batch)
        synchronize(device)
        return time.perf_counter() - start, waited

    start = time.perf_counter()
    first, _ = window(1)
    window(WARM_UP - 2)
    trial, steps = time.perf_counter(), 0
    while time.perf_counter() - trial < seconds / WINDOWS:  # also drains what a loader made ahead
        window(batch := max(1, steps // 2))
        steps += batch
    warm = time.perf_counter()
    steps = math.ceil(steps * seconds / WINDOWS / (warm - trial))
    elapsed, waited = zip(*(window(steps) for _ in range(WINDOWS)))
    return {
        "steps_per_second": steps / statistics.median(elapsed),
        "slowest": steps / max(elapsed),
        "fastest": steps / min(elapsed),
        "data_wait": sum(waited) / sum(elapsed),
        "first_step_seconds": first,
        "warm_up_seconds": warm - start,
        "peak_memory_bytes": _peak_memory(device),
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
