"""What we change in the process that we run in, and how it is put back."""

import itertools
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from fastssl.distributed import rank
from fastssl.runtime.files import cache_folder, writing
from fastssl.runtime.private import default_compile_cache

COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@contextmanager
def as_guest(device: torch.device) -> Iterator[None]:
    """Work on `device`, then leave the generators, the threads, the flags and the environment as they were."""
    with ExitStack() as undo:
        undo.callback(_restore_environment, dict(os.environ))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(random.setstate, random.getstate())  # we draw from neither of these, but libraries do
        undo.callback(np.random.set_state, np.random.get_state())
        if device.type == "cpu":
            undo.enter_context(torch.random.fork_rng(devices=[]))
        else:
            undo.enter_context(torch.random.fork_rng(devices=[device], device_type=device.type))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            undo.enter_context(_set(torch.backends.cudnn, "benchmark", True))
        yield


def seed_generators(seed: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, this leaves the other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def true_float32() -> Iterator[None]:
    """Left to itself, cuDNN rounds float32 to TF32's ten bits."""
    with (
        _set(torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
        _set(torch.backends.cuda.matmul, "fp32_precision", "ieee"),
    ):
        yield


@contextmanager
def own_compile_cache() -> Iterator[None]:
    """A folder that outlasts the job, unlike torch's temporary one, and that no other process writes to meanwhile.

    Ranks that share one race on a network file system. A user's choice stands. Use this within `as_guest`.
    """
    with ExitStack() as held:
        if os.environ.get(COMPILE_CACHE) in (None, default_compile_cache()):
            for number in itertools.count(rank()):
                folder = cache_folder() / "inductor" / str(number)
                with writing(folder), suppress(Timeout):
                    folder.mkdir(parents=True, exist_ok=True)
                    held.enter_context(FileLock(f"{folder}.lock", timeout=0))
                    break
            os.environ[COMPILE_CACHE] = str(folder)
        yield


@contextmanager
def _set(owner: object, flag: str, value: Any) -> Iterator[None]:
    before = getattr(owner, flag)
    setattr(owner, flag, value)
    try:
        yield
    finally:
        setattr(owner, flag, before)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
