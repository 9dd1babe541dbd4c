"""The papers' networks and three small ones, registered with timm."""

from typing import Any

from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from fastssl.networks.interface import Network

SLOPE = 0.1
GRID = 3  # the side of the map that a clustering network's head sees


class ConvNet(Network):
    def __init__(self, layers: list[nn.Module], width: int, num_classes: int = 1000, in_chans: int = 3) -> None:
        super().__init__()
        self.num_classes, self.num_features = num_classes, width
        self.body = nn.Sequential(*layers)
        self.head = ClassifierHead(width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, SLOPE, mode="fan_out")

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def forward_features(self, images: Tensor) -> Tensor:
        return self.body(images)

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(maps, pre_logits=pre_logits)


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = _activation(inputs)
        self.residual = nn.Sequential(_conv(inputs, outputs, stride), _activation(outputs), _conv(outputs, outputs))
        self.project = None if inputs == outputs and stride == 1 else _conv(inputs, outputs, stride, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated).add_(x if self.project is None else self.project(activated))


def _conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def _activation(width: int) -> nn.Module:
    # BatchNorm keeps its quick momentum: the EMA averages its statistics along with the weights.
    return nn.Sequential(nn.BatchNorm2d(width), nn.LeakyReLU(SLOPE, inplace=True))


def _wide_resnet(name: str, widths: list[int], strides: list[int], **options: Any) -> Network:
    layers = [_conv(3, 16)]
    for inputs, width, stride in zip([16, *widths], widths, strides):
        layers += [WideBlock(inputs, width, stride), *(WideBlock(width, width, 1) for _ in range(3))]
    return build_model_with_cfg(ConvNet, name, layers=[*layers, _activation(widths[-1])], width=widths[-1], **options)


def _plain_cnn(name: str, widths: list[int], strides: list[int], **options: Any) -> Network:
    layers: list[nn.Module] = []
    for inputs, width, stride in zip([3, *widths], widths, strides):
        layers += [_conv(inputs, width, stride), _activation(width)]
    return build_model_with_cfg(ConvNet, name, layers=layers, width=widths[-1], **options)


def _flat_cnn(name: str, widths: list[int], **options: Any) -> Network:
    """IIC's shape. The head sees where each feature is, and not only its mean."""
    layers: list[nn.Module] = []
    for inputs, width in zip([3, *widths], widths[:-1]):
        layers += [_conv(inputs, width), nn.MaxPool2d(2), _activation(width)]
    layers += [
        _conv(widths[-2], widths[-1]),
        _activation(widths[-1]),
        nn.AdaptiveAvgPool2d(GRID),
        nn.PixelUnshuffle(GRID),
    ]
    return build_model_with_cfg(ConvNet, name, layers=layers, width=widths[-1] * GRID**2, **options)


default_cfgs = generate_default_cfgs(
    {
        name: {"input_size": (3, size, size), "classifier": "head.fc", "num_classes": 10}
        for name, size in dict(wrn_28_2=32, wrn_28_8=32, wrn_37_2=96, tiny_cnn=32, small_cnn=32, flat_cnn=24).items()  # noqa: C408
    }
)


@register_model
def wrn_28_2(**options: Any) -> Network:
    return _wide_resnet("wrn_28_2", [32, 64, 128], [1, 2, 2], **options)


@register_model
def wrn_28_8(**options: Any) -> Network:
    return _wide_resnet("wrn_28_8", [128, 256, 512], [1, 2, 2], **options)


@register_model
def wrn_37_2(**options: Any) -> Network:
    return _wide_resnet("wrn_37_2", [32, 64, 128, 256], [2, 2, 2, 2], **options)


@register_model
def tiny_cnn(**options: Any) -> Network:
    return _plain_cnn("tiny_cnn", [16, 32, 32, 64, 64], [1, 2, 1, 2, 1], **options)


@register_model
def small_cnn(**options: Any) -> Network:
    return _plain_cnn("small_cnn", [32, 64, 64, 128, 128, 128], [1, 2, 1, 2, 1, 1], **options)


@register_model
def flat_cnn(**options: Any) -> Network:
    return _flat_cnn("flat_cnn", [16, 32, 64, 128], **options)
