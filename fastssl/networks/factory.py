"""Building a network: from timm's registry, or from a module of the user's."""

import copy
from typing import Any, NamedTuple, cast

import timm
import torch
from torch import Tensor, nn

from fastssl.errors import UserError, first_line, unknown
from fastssl.networks.dinov2 import is_small_dinov2, shrink_input
from fastssl.networks.interface import Adapted, Network, classifier_of, final_layers
from fastssl.networks.student import Student
from fastssl.settings import ImageSize, Sides

MODULE = "module:"  # before the class's name, in the settings of a run that was given an nn.Module


class Blueprint(NamedTuple):
    name: str
    arguments: dict[str, Any]
    classes: int
    image_size: ImageSize
    module: nn.Module | None = None  # the user's own, to copy in place of building `name`

    @property
    def sides(self) -> Sides:
        return Sides.of(self.image_size)

    @property
    def options(self) -> dict[str, Any]:
        """What timm needs beside the name and the number of classes."""
        return self.arguments | ({"img_size": self.image_size} if model_card(self.name).fixed_input_size else {})


class Survey(NamedTuple):
    features: int
    ends_in_classifier: bool


def model_card(name: str) -> timm.models.PretrainedCfg:
    """timm's description of a model: its input size and normalisation."""
    if name.startswith(MODULE):
        return timm.models.PretrainedCfg()
    if not timm.is_model(name):
        hint = "If it is a network of your own, add --import with the module or file that registers it."
        raise UserError(f"{unknown('model', name, timm.list_models())} {hint}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise unknown("model", name, timm.list_pretrained(name.partition(".")[0] + "*")) from error


def create_network(blueprint: Blueprint, pretrained: bool = False) -> Network:
    name = blueprint.name
    if blueprint.module is not None:
        network = _adopt(copy.deepcopy(blueprint.module).cpu().float(), blueprint)
    elif name.startswith(MODULE):
        raise UserError(f"The run's network is a {name.removeprefix(MODULE)}. In Python, pass one as model=.")
    elif pretrained and not model_card(name).has_weights:
        raise UserError(f"{name} has no pretrained weights. Choose another model, or set pretrained=false.")
    else:
        shrinks = pretrained and is_small_dinov2(name, blueprint.sides)
        options = blueprint.arguments if shrinks else blueprint.options
        try:
            network = timm.create_model(name, pretrained=pretrained, num_classes=blueprint.classes, **options)
        except Exception as error:  # the hub's client and timm's constructors raise many kinds
            hint = " Pretrained weights need huggingface.co once." if pretrained else ""
            raise UserError(f"Cannot build {name} at {blueprint.sides}: {first_line(error)}{hint}") from error
        if shrinks:
            shrink_input(network, blueprint.sides)
    return network.train().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def survey(network: Network, blueprint: Blueprint) -> Survey:
    """Found by a trial pass, which also shows that the network takes this size."""
    try:
        logits, features = Student(network.eval())(_trial_images(blueprint))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{blueprint.name} cannot take {blueprint.sides} images: {first_line(error)}") from error
    finally:
        network.train()
    classifier = classifier_of(network)
    fits = isinstance(classifier, nn.Linear) and classifier.weight.shape == (blueprint.classes, features.shape[1])
    return Survey(features.shape[1], fits and torch.equal(classifier(features), logits))


def load_weights(network: Network, blueprint: Blueprint, state: dict[str, Tensor], with_head: bool) -> bool:
    """Load all but the final layers, and those too if they are wanted and fit. Returns whether they were."""
    own = network.state_dict(keep_vars=True)
    final = {id(tensor) for layer in final_layers(network, blueprint.classes) for tensor in layer.parameters()}
    head = [key for key, tensor in own.items() if id(tensor) in final]

    def misfits(keys: list[str]) -> list[str]:
        return [key for key in keys if key not in state or key not in own or state[key].shape != own[key].shape]

    body = [key for key in own | state if key not in head]
    with_head = with_head and not misfits(head)
    if wrong := misfits(body):
        if blueprint.module is not None or not hasattr(network, "pretrained_cfg"):
            raise UserError(f"The weights do not fit {blueprint.name}, first at '{wrong[0]}'.")
        outputs = len(state[head[0]]) if head and head[0] in state else 0
        state = _converted_by_timm(blueprint, state, outputs, wrong[0])
    network.load_state_dict(own | {key: state[key] for key in own if with_head or key not in head})
    return with_head


def _converted_by_timm(blueprint: Blueprint, state: dict[str, Tensor], outputs: int, misfit: str) -> dict[str, Tensor]:
    """timm resizes position embeddings, and knows the names that the models' authors used."""
    source = {"state_dict": state, "num_classes": outputs, "custom_load": False, "label_offset": 0}
    try:
        donor = timm.create_model(
            blueprint.name, pretrained=True, pretrained_cfg_overlay=source, num_classes=outputs, **blueprint.options
        )
    except Exception as error:  # each family's converter raises its own kinds
        raise UserError(f"The weights do not fit {blueprint.name}, first at '{misfit}'. Set model.") from error
    return donor.state_dict()


@torch.no_grad()
def _adopt(module: nn.Module, blueprint: Blueprint) -> Network:
    """With timm's interface, and a new head if it has another number of outputs."""
    images = _trial_images(blueprint)
    try:
        logits = module.eval()(images)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The module cannot take {blueprint.sides} images: {first_line(error)}") from error
    if all(hasattr(module, name) for name in ("forward_features", "forward_head", "get_classifier")):
        if logits.shape[1] != blueprint.classes:
            if not callable(reset := getattr(module, "reset_classifier", None)):
                raise UserError(f"The module has {logits.shape[1]} outputs, and the data {blueprint.classes} classes.")
            reset(blueprint.classes)
        return cast(Network, module)
    linear = [(name, layer) for name, layer in module.named_modules() if name and isinstance(layer, nn.Linear)]
    adapted = Adapted(module, *linear[-1]) if linear else None
    if adapted is None or not isinstance(logits, Tensor) or not torch.equal(adapted(images), logits):
        raise UserError("The module must return the output of its last nn.Linear, or have timm's interface.")
    if adapted.head.out_features != blueprint.classes:
        adapted.head = nn.Linear(adapted.head.in_features, blueprint.classes)
    return adapted


def _trial_images(blueprint: Blueprint) -> Tensor:
    return torch.randn(1, 3, *blueprint.sides, generator=torch.Generator().manual_seed(0))
