"""What the machine offers."""

import functools
import os
import platform
import shutil
import threading
from importlib.util import find_spec
from typing import Literal, NamedTuple

import joblib
import psutil
import torch
from torch import Tensor

from fastssl.distributed import world_size
from fastssl.errors import UserError, first_line
from fastssl.runtime.console import say
from fastssl.runtime.private import cpu_computes_in_bf16
from fastssl.settings import Settings

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["fp32", "bf16", "fp16"]
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Held while a CUDA graph is captured, and while views are rendered: an engine may synchronise the whole device, and
# from any thread that breaks a capture.
CAPTURE_LOCK = threading.Lock()


class MachineConfig(Settings):
    device: DeviceName = "auto"
    precision: Literal["auto"] | Precision = "auto"
    compile: Literal["auto"] | bool = "auto"
    cuda_graph: bool = True


class Machine(NamedTuple):
    """What a MachineConfig comes to here."""

    device: torch.device
    precision: Precision
    compile: bool
    cuda_graph: bool


def choose_machine(config: MachineConfig) -> Machine:
    device = choose_device(config.device)
    precision, on_cuda = choose_precision(config.precision, device), device.type == "cuda"
    compile = on_cuda if config.compile == "auto" else config.compile
    return Machine(device, precision, compile, config.cuda_graph and on_cuda and precision != "fp16")


def choose_device(name: DeviceName = "auto") -> torch.device:
    if name in ("auto", "cuda") and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if not (obstacle := why_unusable(device)):
            return device
        # Ranks on a CPU could not meet ranks on a GPU.
        if name == "cuda" or launched_ranks() > 1:
            raise UserError(f"{obstacle} Run `fastssl doctor`, or use device=cpu.")
        _say_once(f"{obstacle} The CPU takes its place; `fastssl doctor` says more.")
    elif name == "cuda" or (name == "mps" and not torch.backends.mps.is_available()):
        raise UserError(f"device={name}, but torch finds no such device. Run `fastssl doctor`, or use device=cpu.")
    return torch.device("cpu" if name == "auto" else name)


_say_once = functools.cache(say)


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    """torch also lists cards that it has no kernels for."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):  # busy, which is no reason to train on a CPU for days
            raise
        return f"This torch cannot compute on {device}: {first_line(error)}."
    return None


def choose_precision(name: Literal["auto"] | Precision, device: torch.device) -> Precision:
    """bf16 where the hardware computes in it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        best: Precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        best = "bf16" if device.type == "cpu" and cpu_computes_in_bf16() else "fp32"
    if (name == "fp16" and device.type != "cuda") or (name == "bf16" and best == "fp16"):
        raise UserError(f"precision={name} is not available on this {device.type} device. Use precision={best}.")
    return best if name == "auto" else name


def why_no_compiler(device: torch.device) -> str | None:
    """What `torch.compile` is known to lack for a GPU."""
    if device.type != "cuda":
        return None
    if not find_spec("triton"):
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "there is no C compiler, which Triton needs"
    return None


def host_threads(device: torch.device) -> int:
    """How many threads may make views.

    Beside a GPU that is this rank's share of the cores, whatever OMP_NUM_THREADS says: torchrun sets that to 1.
    """
    if device.type != "cuda":
        return torch.get_num_threads()
    # A launcher that gives each rank cores of its own has others itself.
    bound = hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0) != os.sched_getaffinity(os.getppid())
    return max(1, joblib.cpu_count() // (1 if bound else _local_ranks()))


def launched_ranks() -> int:
    """Known before the ranks have met."""
    return int(os.environ.get("WORLD_SIZE", world_size()))


def nodes() -> int:
    return max(1, launched_ranks() // int(os.environ.get("LOCAL_WORLD_SIZE", launched_ranks())))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_of(device: torch.device) -> int:
    """The bytes that are this process's share."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // _local_ranks()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    threads = torch.get_num_threads()
    return f"{name or platform.machine()}, {threads} thread{'s' * (threads > 1)}"
