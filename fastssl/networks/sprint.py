"""Shallow, wide networks that learn with little arithmetic, after the CIFAR-10 speedruns (Jordan, 2024)."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from fastssl.networks.interface import Network

COMPONENTS = 12  # all that a 2 × 2 colour patch has
NOISE = 5e-4  # a variance under which a component is not amplified further
EMPTY = 1e-6  # and one under which the data has no such component, as grey images have no colour
SMALLEST_SIDE = 24  # below this, the last block sees a single pixel or four
WIDTHS = {
    "sprint_s": (32, 96, 128),
    "sprint_m": (64, 128, 192),
    "sprint_l": (64, 256, 256),
    "sprint_xl": (128, 384, 512),
}


class Whitening(nn.Module):
    """A fixed convolution that gives each patch's principal components at unit variance, and their negatives."""

    weight: Tensor
    bias: Tensor

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride, self.side = stride, max(2, stride)
        self.register_buffer("weight", torch.randn(2 * COMPONENTS, 3, self.side, self.side) / (2 * self.side))
        self.register_buffer("bias", torch.zeros(2 * COMPONENTS))

    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images.cpu(), self.side, stride=self.side).mT.flatten(0, 1).double()
        variances, directions = (part[..., -COMPONENTS:] for part in torch.linalg.eigh(patches.T.cov()))
        filters = (directions * (variances > EMPTY) / (variances + NOISE).sqrt()).T
        both = torch.cat([filters, -filters])
        self.weight.copy_(both.reshape(self.weight.shape))
        self.bias.copy_(-both @ patches.mean(dim=0))

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight, self.bias, self.stride)


class Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class SprintNet(Network):
    def __init__(
        self, widths: list[int], deep: bool = False, stride: int = 1, num_classes: int = 1000, in_chans: int = 3
    ) -> None:
        """A `stride` of the image's side over 32 makes every size cost about the same."""
        super().__init__()
        self.num_classes, self.num_features = num_classes, widths[-1]
        self.stem = Whitening(stride)
        layers: list[nn.Module] = [nn.GELU()]
        for inputs, width in zip([2 * COMPONENTS, *widths], widths):
            layers += [_conv(inputs, width), nn.MaxPool2d(2), _norm(width), nn.GELU()]
            layers += [Residual(*_layer(width), *_layer(width))] if deep else _layer(width)
        self.body = nn.Sequential(*layers)
        self.head = ClassifierHead(widths[-1], num_classes)

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def forward_features(self, images: Tensor) -> Tensor:
        return self.body(self.stem(images))

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(F.max_pool2d(maps, maps.shape[2:]), pre_logits=pre_logits)


def _layer(width: int) -> list[nn.Module]:
    return [_conv(width, width), _norm(width), nn.GELU()]


def _conv(inputs: int, outputs: int) -> nn.Module:
    """It starts by passing its input on."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])
    return layer


def _norm(width: int) -> nn.Module:
    norm = nn.BatchNorm2d(width)
    norm.weight.requires_grad_(False)  # the next layer's scale is normalised away in any case
    return norm


def _sprint(name: str, **options: Any) -> Network:
    return build_model_with_cfg(SprintNet, name, widths=WIDTHS[name], **options)


default_cfgs = generate_default_cfgs(
    {name: {"input_size": (3, 128, 128), "classifier": "head.fc", "num_classes": 10} for name in WIDTHS}
)


@register_model
def sprint_s(**options: Any) -> Network:
    return _sprint("sprint_s", **options)


@register_model
def sprint_m(**options: Any) -> Network:
    return _sprint("sprint_m", **options)


@register_model
def sprint_l(**options: Any) -> Network:
    return _sprint("sprint_l", **options)


@register_model
def sprint_xl(**options: Any) -> Network:
    return _sprint("sprint_xl", **{"deep": True} | options)
