"""Recipes, and how settings resolve: defaults < method < recipe < command line."""

from typing import Any

from torch import nn

from fastssl.errors import UserError, unknown
from fastssl.methods import METHODS, Method
from fastssl.networks.factory import MODULE, model_card
from fastssl.recipes.config import Config, ModelConfig
from fastssl.recipes.files import Flat, Layer, as_flat, as_tree, read_layers, validate
from fastssl.recipes.origin import with_origin
from fastssl.runtime.files import PathLike

DEFAULT_METHOD = "flexmatch"
LENGTHS = {"steps": "auto", "minutes": None, "petaflops": None}  # each, as it is when another is given


def resolve(recipe: PathLike, overrides: dict[str, Any], stored: Config | None = None) -> tuple[Config, type[Method]]:
    """`overrides` may be nested or dotted. Its `method` is a name, a Method class, or a mapping of settings.

    A run's `stored` settings take the place of our recipes, so that retuning one strands no run.
    """
    layers, given = read_layers(recipe), with_origin(_module_named(as_flat(overrides)))
    if stored:
        layers = [Layer(as_flat(stored.model_dump()), {}), *(layer for layer in layers if not layer.built_in)]
    named = [flat["method.name"] for flat in [*(layer.settings for layer in layers), given] if "method.name" in flat]
    name, method = _method(named[-1] if named else DEFAULT_METHOD, stored)
    # A subclass keeps the tuning of the nearest method that has a name, as far as it has the same keys.
    parent = next((key for kind in method.__mro__ for key, known in METHODS.items() if known is kind), name)

    settings = dict(method.defaults)
    for layer in layers:
        # Settings written for another method do not carry over.
        foreign = layer.settings.get("method.name", name) not in (name, parent)
        own = {key: value for key, value in layer.settings.items() if not (foreign and key.startswith("method."))}
        settings |= _one_length(with_origin(own)) | {
            k: v for k, v in layer.by_method.get(parent, {}).items() if _has(method, k)
        }
    if len(lengths := [key for key in LENGTHS if given.get(key) not in (None, "auto")]) > 1:
        raise UserError(f"Give {lengths[0]} or {lengths[1]}, not both: each sets the length of the run.")
    settings |= _one_length(given)
    if given.get("labels_per_class") and not given.get("labeled_list"):
        settings["labeled_list"] = None
    tree = as_tree(settings)
    own = {key: value for key, value in tree.get("method", {}).items() if key != "name"}
    tree["method"] = {"name": name} | validate(method.Config, own, "method.").model_dump(mode="json")
    config = validate(Config, tree)
    if config.model != "auto":
        model_card(config.model)
    return config, method


def family(recipe: PathLike) -> str | None:
    """The recipe of ours that this one is, or builds on."""
    return next((layer.built_in for layer in reversed(read_layers(recipe)) if layer.built_in), None)


def method_shown(config: ModelConfig) -> str:
    """A frozen run takes from its method only whether to use the unlabeled images."""
    name = config.method["name"]
    return "propagation" if config.frozen and name != "supervised" else name


def method_config(settings: dict[str, Any], method: type[Method]) -> Method.Config:
    return method.Config(**{key: value for key, value in settings.items() if key != "name"})


def _method(chosen: Any, stored: Config | None) -> tuple[str, type[Method]]:
    if isinstance(chosen, type) and issubclass(chosen, Method):
        return f"{chosen.__module__}.{chosen.__qualname__}", chosen
    if isinstance(chosen, str) and chosen in METHODS:
        return chosen, METHODS[chosen]
    if stored and chosen == stored.method["name"]:
        raise UserError(f"The run's method is {chosen}. To resume it, pass that class as method= again.")
    raise unknown("method", str(chosen), METHODS)


def _one_length(layer: Flat) -> Flat:
    """Whichever way a layer sets the run's length, it replaces the way of those before."""
    return LENGTHS | layer if any(layer.get(key) for key in LENGTHS) else layer


def _has(method: type[Method], key: str) -> bool:
    return not key.startswith("method.") or key.removeprefix("method.") in method.Config.model_fields


def _module_named(given: Flat) -> Flat:
    """A module goes into the settings as its class's name, with its normalisation if timm made it."""
    if not isinstance(module := given.get("model"), nn.Module):
        return given
    card = getattr(module, "pretrained_cfg", {})
    name = f"{MODULE}{type(module).__module__}.{type(module).__qualname__}"
    return {key: card[key] for key in ("mean", "std") if key in card} | given | {"model": name}
