"""The moving average of the weights."""

import copy

from torch import Tensor, nn

from fastssl.runtime.private import move_towards


class Average:
    """Moves each tensor of `averaged` towards its namesake in `live`, BatchNorm's statistics included."""

    def __init__(self, averaged: nn.Module, live: nn.Module) -> None:
        # By name, since making BatchNorm synchronous may reorder modules.
        sources = live.state_dict()
        targets = {name: tensor for name, tensor in averaged.state_dict().items() if tensor.is_floating_point()}
        # Tied weights have several names, and must move once.
        unique = {tensor.data_ptr(): name for name, tensor in targets.items()}.values()
        self._averaged, self._live = [targets[name] for name in unique], [sources[name] for name in unique]

    def __call__(self, share: Tensor) -> None:
        if self._averaged:
            move_towards(self._averaged, self._live, share)


def frozen_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).requires_grad_(False)


def trained_parts(method: nn.Module) -> nn.Module:
    """A method's own layers and parameters, under their names, without the state beside them."""
    parts = nn.Module()
    for name, child in method.named_children():
        if any(True for _ in child.parameters()):
            parts.add_module(name, child)
    for name, parameter in method.named_parameters(recurse=False):
        parts.register_parameter(name, parameter)
    return parts
