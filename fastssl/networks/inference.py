"""A network that will only ever run forwards."""

import copy
from typing import TypeVar

import torch
from torch import nn

from fastssl.networks.bf16 import suit_to_cpu_bf16
from fastssl.runtime.hardware import Precision

M = TypeVar("M", bound=nn.Module)


def for_inference(module: M, device: torch.device, precision: Precision) -> M:
    """In bf16 on a CPU, a copy with its parameters cast once: casting them for each batch takes a tenth of the time."""
    if device.type != "cpu" or precision != "bf16":
        return module
    suit_to_cpu_bf16(module := copy.deepcopy(module))
    for layer in module.modules():
        if not hasattr(layer, "running_mean"):  # whose statistics stay in float32
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.bfloat16()
    return module
