"""The optimizer and its schedule."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from torch import nn

from fastssl.methods import Method
from fastssl.networks import Network
from fastssl.networks.interface import final_layers
from fastssl.runtime.hardware import Precision
from fastssl.settings import Settings, Share
from fastssl.training.muon import Muon

Group = dict[str, Any]
LENGTH_POWER = 0.3


class OptimConfig(Settings):
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: PositiveFloat = 0.03
    lr_steps: PositiveInt | None = None  # the length of run that `lr` is for; a longer one gets a lower rate
    adam_lr: PositiveFloat = 0.005  # beside Muon, for all that it does not turn
    schedule: Literal["cosine", "linear"] = "cosine"
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    warmup: Share = 0
    clip_norm: PositiveFloat | None = None
    ema_decay: Share = 0.999


def make_optimizer(
    config: OptimConfig, network: Network, method: Method, precision: Precision
) -> torch.optim.Optimizer:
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
    if config.optimizer == "muon":
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # emulated bf16 is many times slower
        return Muon(_split_for_muon(groups, config, network, method.task.classes), config.lr, config.momentum, dtype)
    if config.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, config.lr, config.momentum, nesterov=True, fused=True)
        # Left to itself, fused SGD keeps uninitialised momentum when loss scaling skips its first step.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(groups, config.lr, (config.momentum, 0.999), fused=True, capturable=parameters[0].is_cuda)


def _split_for_muon(groups: list[Group], config: OptimConfig, network: Network, classes: int) -> list[Group]:
    """Muon turns the hidden layers' matrices."""
    final = final_layers(network, classes)
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear) and layer not in final]
    matrices = {layer.weight for layer in layers}
    split = []
    for group in groups:
        turned, rest = ([p for p in group["params"] if (p in matrices) == wanted] for wanted in (True, False))
        slower = group.get("lr_scale", 1) * config.adam_lr / config.lr
        split += [group | {"params": turned, "orthogonal": True}, group | {"params": rest, "lr_scale": slower}]
    return [group for group in split if group["params"]]


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    warmth = min(1, (step + 1) / max(1, config.warmup * steps))
    decay = math.cos(7 * math.pi * step / (16 * steps)) if config.schedule == "cosine" else 1 - step / steps
    for_length = min(1, (config.lr_steps or steps) / steps) ** LENGTH_POWER
    return config.lr * warmth * decay * for_length


def ema_decay(config: OptimConfig, step: int) -> float:
    """Warmed up, so that a short run's average does not hold its random start."""
    return min(config.ema_decay, step / (step + 10))
