"""The papers' networks, registered with timm, and the one way in which any timm model is called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
import torch
from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from fastssl.batch import Output
from fastssl.errors import UserError, unknown
from fastssl.runtime.hardware import AUTOCAST, Precision

SLOPE = 0.1
Network = Any  # a timm model: an nn.Module with forward_features, forward_head and get_classifier


class ConvNet(nn.Module):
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

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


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


default_cfgs = generate_default_cfgs(
    {
        name: {"input_size": (3, size, size), "classifier": "head.fc", "num_classes": 10}
        for name, size in dict(wrn_28_2=32, wrn_28_8=32, wrn_37_2=96, tiny_cnn=32, small_cnn=32).items()  # noqa: C408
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


def model_card(name: str) -> Any:
    """timm's description of a model: its input size and normalisation."""
    if not timm.is_model(name):
        raise unknown("model", name, timm.list_models())
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise unknown("model", name, timm.list_pretrained(name.partition(".")[0] + "*")) from error


def size_options(name: str, image_size: int) -> dict[str, int]:
    return {"img_size": image_size} if model_card(name).fixed_input_size else {}


def create_network(name: str, classes: int, image_size: int, pretrained: bool = False) -> Network:
    if pretrained and not model_card(name).has_weights:
        raise UserError(f"{name} has no pretrained weights. Choose another model, or set pretrained=false.")
    try:
        network = timm.create_model(name, pretrained=pretrained, num_classes=classes, **size_options(name, image_size))
    except Exception as error:  # the hub's client and timm's constructors raise many kinds
        hint = " Pretrained weights need huggingface.co once." if pretrained else ""
        raise UserError(f"Cannot build {name} at {image_size} px: {str(error).partition(chr(10))[0]}{hint}") from error
    return network.to(memory_format=torch.channels_last)


class Student(nn.Module):
    """A network under mixed precision, with outputs in float32 for thresholds and mutual information."""

    def __init__(self, network: Network, precision: Precision = "fp32") -> None:
        super().__init__()
        self.network = network
        self.dtype = AUTOCAST.get(precision)
        self.norms = [module for module in network.modules() if getattr(module, "track_running_stats", False)]

    def forward(self, images: Tensor, update_stats: bool = True) -> Output:
        """`update_stats=False` leaves BatchNorm's running statistics alone."""
        autocast = torch.autocast(images.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False)
        with autocast, _untracked([] if update_stats else self.norms):
            maps = self.network.forward_features(images)
            if maps.is_cpu and maps.dim() == 4:
                # Pooling hands back a channels-first gradient, which sends BatchNorm's backward pass down a slow path.
                # This view's gradient has the layout of its input.
                maps = maps.as_strided(maps.shape, maps.stride())
            logits, features = self.network.forward_head(maps), self.network.forward_head(maps, pre_logits=True)
        return Output(logits.float(), features.float())

    @torch.no_grad()
    def guess(self, images: Tensor, update_stats: bool = True) -> Output:
        """A pass without gradient."""
        return self(images, update_stats)

    def together(self, *views: Tensor) -> list[Output]:
        """Several views in one pass, so that they share BatchNorm's batch statistics."""
        sizes = [len(view) for view in views]
        logits, features = self(torch.cat(views))
        return [Output(*parts) for parts in zip(logits.split(sizes), features.split(sizes))]


@contextmanager
def _untracked(norms: list[Any]) -> Iterator[None]:
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True


def feature_width(network: Network, name: str, image_size: int) -> int:
    """Found by a trial pass, which also shows that the model takes this size."""
    try:
        return Student(network.eval()).guess(torch.zeros(1, 3, image_size, image_size)).features.shape[1]
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{name} cannot take {image_size} px images: {str(error).partition(chr(10))[0]}") from error
    finally:
        network.train()
