"""A network that will only ever run forwards."""

import copy
from typing import Any

import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from fastssl.networks.bf16 import suit_to_cpu_bf16
from fastssl.runtime.hardware import Precision
from fastssl.runtime.private import cpu_computes_in_bf16, packed_linear


def for_inference[M: nn.Module](module: M, device: torch.device, precision: Precision) -> M:
    """In bf16 on a CPU, a copy with its parameters cast once: casting them for each batch takes a tenth of the time."""
    if device.type != "cpu" or precision != "bf16":
        return module
    suit_to_cpu_bf16(module := copy.deepcopy(module))
    for layer in module.modules():
        if not hasattr(layer, "running_mean"):  # whose statistics stay in float32
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.bfloat16()
    if cpu_computes_in_bf16():
        for network in [layer for layer in module.modules() if type(layer) is VisionTransformer]:
            _streamline(network)
    return module


def _streamline(network: Any) -> None:
    """The same pooled features and logits, sooner."""
    blocks: list[Any] = [block for block in network.blocks if type(block) is Block and type(block.mlp) is Mlp]
    for block in blocks:
        has_gelu = type(block.mlp.act) is nn.GELU and block.mlp.act.approximate == "none"
        if has_gelu:
            block.mlp.act = nn.Identity()
        for layer in block.modules():
            if type(layer) is nn.Linear:
                product = packed_linear(layer.weight, layer.bias, then_gelu=has_gelu and layer is block.mlp.fc1)
                layer.forward = product  # type: ignore[method-assign,assignment]
    if network.global_pool == "token" and network.blocks[-1] in blocks:
        # Only the class token is read after the last block, so its MLP may skip the others.
        blocks[-1].norm2.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
