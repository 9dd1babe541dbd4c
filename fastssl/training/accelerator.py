"""An Accelerator of our own, which leaves the caller's alone."""

import atexit
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, DistributedDataParallelKwargs

from fastssl.distributed import rank, world_size
from fastssl.errors import Stopped
from fastssl.runtime.hardware import Machine
from fastssl.runtime.private import accelerate_state_set_aside
from fastssl.runtime.process import as_guest

# Warnings about what we do on purpose, and a user cannot change.
EXPECTED_WARNINGS = (
    "This instance was constructed with capturable=True",  # a graph's warm-up steps are not captured
    "`broadcast_buffers` is deprecated",  # Accelerate always passes it
    "Grad strides do not match bucket view strides",  # in axes of length 1, where strides mean nothing
    "TensorFloat32 tensor cores",  # a method's few float32 products are meant to be exact
    r"\s*Online softmax is disabled",  # the compiler's note on its own choice
)


@contextmanager
def own_accelerator(machine: Machine, trackers: tuple[str, ...] = (), logs: str | None = None) -> Iterator[Accelerator]:
    """Also joins the other ranks, where a launcher started several."""
    with as_guest(machine.device), accelerate_state_set_aside(), warnings.catch_warnings(), _leaving_at_exit():
        for message in EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        if world_size() > 1:  # the caller's own group, which Accelerate knows only through these
            os.environ.update(RANK=str(rank()), WORLD_SIZE=str(world_size()))
            os.environ.setdefault("LOCAL_RANK", str(machine.device.index or 0))
            os.environ.setdefault("MASTER_ADDR", "localhost")  # it insists on one, though the ranks have met already
        yield Accelerator(
            cpu=machine.device.type == "cpu",
            mixed_precision="no" if machine.precision == "fp32" else machine.precision,
            log_with=list(trackers) or None,
            project_dir=logs,
            kwargs_handlers=[
                AutocastKwargs(enabled=False),  # Student casts the network alone; a method's maths stays in float32
                DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
            ],
        )


@contextmanager
def _leaving_at_exit() -> Iterator[None]:
    """A group that we join serves later calls too. After a fault, leaving could wait for ever for the other ranks."""
    if world_size() == 1:
        atexit.register(_leave)
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Stopped) or not error.ranks_agree:
            atexit.unregister(_leave)
        raise
    if world_size() == 1:
        atexit.unregister(_leave)


def _leave() -> None:
    if world_size() > 1:
        dist.destroy_process_group()
