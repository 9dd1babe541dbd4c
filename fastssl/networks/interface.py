"""What the trainer needs of a network."""

from typing import Any, cast

from torch import Tensor, nn


class Network(nn.Module):
    """timm's interface. Its models have these methods without deriving from this class."""

    def forward_features(self, images: Tensor) -> Any:
        """Feature maps or tokens, before pooling."""
        raise NotImplementedError

    def forward_head(self, maps: Any, pre_logits: bool = False) -> Tensor:
        """Logits, or the pooled features."""
        raise NotImplementedError

    def get_classifier(self) -> nn.Module | tuple[nn.Module, ...]:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


class Adapted(Network):
    """Any module that ends in a linear layer, cut in two there. Its weights are stored under its own names."""

    def __init__(self, module: nn.Module, head_name: str, head: nn.Linear) -> None:
        super().__init__()
        module.set_submodule(head_name, nn.Identity())
        self.body, self.head, self.head_name = module, head, head_name
        self.register_state_dict_post_hook(_to_own_names)
        self.register_load_state_dict_pre_hook(_from_own_names)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.body(images)

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        return maps if pre_logits else self.head(maps)

    def get_classifier(self) -> nn.Module:
        return self.head


def _to_own_names(adapted: Adapted, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    taken = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    for key, value in taken.items():
        part, _dot, name = key.partition(".")
        state[prefix + (name if part == "body" else f"{adapted.head_name}.{name}")] = value


def _from_own_names(adapted: Adapted, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    taken, head = {key.removeprefix(prefix): state.pop(key) for key in list(state)}, f"{adapted.head_name}."
    for key, value in taken.items():
        state[prefix + (f"head.{key.removeprefix(head)}" if key.startswith(head) else f"body.{key}")] = value


def final_layers(network: Network, classes: int) -> list[nn.Linear | nn.Conv2d]:
    """The layers that give logits. A distilled model has two, and averages them."""
    classifier = network.get_classifier()
    heads = classifier if isinstance(classifier, tuple) else [classifier]
    layers = [layer for head in heads for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [layer for layer in layers if len(layer.weight) == classes]


def classifier_of(network: Network) -> nn.Module:
    """Of a network that has just one."""
    return cast(nn.Module, network.get_classifier())
