"""A network cut just before its last linear step, whatever else its head holds."""

import torch
from torch import Tensor, nn

from fastssl.batch import Output
from fastssl.errors import UserError
from fastssl.networks.interface import Network, final_layers
from fastssl.networks.student import Student
from fastssl.runtime.hardware import Precision


class Tapped(Student):
    """Its features are the inputs of the final layers, side by side. The logits are the mean of those layers'."""

    def __init__(
        self, network: Network, classes: int, precision: Precision = "fp32", ends_in_classifier: bool = False
    ) -> None:
        super().__init__(network, precision, ends_in_classifier)
        self.layers = final_layers(network, classes)
        self.widths = [layer.weight[0].numel() for layer in self.layers]

    def forward(self, images: Tensor, update_stats: bool = True) -> Output:
        if self.ends_in_classifier:
            return super().forward(images, update_stats)
        inputs: dict[nn.Module, Tensor] = {}

        def tap(layer: nn.Module, given: tuple[Tensor]) -> None:
            inputs[layer] = given[0].flatten(1).float()

        hooks = [layer.register_forward_pre_hook(tap) for layer in self.layers]
        try:
            logits = super().forward(images, update_stats).logits
        finally:
            for hook in hooks:
                hook.remove()
        if not inputs or [inputs[layer].shape[1] for layer in self.layers if layer in inputs] != self.widths:
            raise UserError("The network does not end in a linear layer. Choose another, or set propagate=false.")
        return Output(logits, torch.cat([inputs[layer] for layer in self.layers], dim=1))

    @torch.no_grad()
    def head(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias that take the features to the logits."""
        weight = torch.cat([layer.weight.flatten(1) for layer in self.layers], dim=1)
        bias = sum((layer.bias for layer in self.layers if layer.bias is not None), torch.zeros_like(weight[:, 0]))
        return weight / len(self.layers), bias / len(self.layers)

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        for layer, own in zip(self.layers, weight.split(self.widths, dim=1)):
            if layer.bias is None:
                raise UserError("The network's last layer has no bias. Give it one, or set propagate=false.")
            layer.weight.copy_(len(self.layers) * own.reshape(layer.weight.shape))
            layer.bias.copy_(bias)
