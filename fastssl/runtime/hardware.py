"""What the machine offers, and how to get the most from it."""

import ctypes
import os
import platform
from typing import Literal

import psutil
import torch
from torch import Tensor

from fastssl.errors import UserError
from fastssl.runtime.files import cache_folder

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: DeviceName = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = "cuda" if present["cuda"] else "cpu"
    if not present[name]:
        raise UserError(f"device={name}, but torch finds no such device. Run `fastssl doctor`, or use device=cpu.")
    if name == "cuda":
        return torch.device(name, int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(name)


def choose_precision(name: Precision, device: torch.device) -> Precision:
    """bf16 where the hardware computes in it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        best: Precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        best = "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
    if (name == "fp16" and device.type != "cuda") or (name == "bf16" and best == "fp16"):
        raise UserError(f"precision={name} is not available on this {device.type} device. Use precision={best}.")
    return best if name == "auto" else name


def tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":
        # glibc hands large freed blocks back to the kernel, and every step then faults them in again.
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def keep_compiled_code() -> None:
    """torch's own cache is in a temporary folder, which clusters wipe between jobs. A user's choice stands."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")


def memory_of(device: torch.device) -> int:
    """The bytes that are this process's share."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    threads = torch.get_num_threads()
    return f"{name or platform.machine()}, {threads} thread{'s' * (threads > 1)}"
