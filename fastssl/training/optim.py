"""The optimizer and its schedule."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import nn

from fastssl.networks import Network
from fastssl.settings import Settings, Share


class OptimConfig(Settings):
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: PositiveFloat = 0.03
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    warmup: Share = 0
    clip_norm: PositiveFloat | None = None
    ema_decay: Share = 0.999


def make_optimizer(config: OptimConfig, network: Network, method: nn.Module) -> torch.optim.Optimizer:
    """Fused, with no weight decay on norms and biases. A group's `lr_scale` multiplies the rate."""
    exempt: set[str] = getattr(network, "no_weight_decay", set)()
    if config.layer_decay < 1:
        groups = param_groups_layer_decay(
            network, config.weight_decay, no_weight_decay_list=exempt, layer_decay=config.layer_decay
        )
    else:
        groups = param_groups_weight_decay(network, config.weight_decay, no_weight_decay_list=exempt)
    groups = [group for group in groups + param_groups_weight_decay(method, config.weight_decay) if group["params"]]
    parameters = [parameter for group in groups for parameter in group["params"]]
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, config.lr, config.momentum, nesterov=True, fused=True)
        # Left to itself, fused SGD keeps uninitialised momentum when loss scaling skips its first step.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(groups, config.lr, (config.momentum, 0.999), fused=True, capturable=parameters[0].is_cuda)


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    warmth = min(1, (step + 1) / max(1, config.warmup * steps))
    return config.lr * warmth * math.cos(7 * math.pi * step / (16 * steps))


def ema_decay(config: OptimConfig, step: int) -> float:
    """Warmed up, so that a short run's average does not hold its random start."""
    return min(config.ema_decay, step / (step + 10))
