"""Recipes, and how settings resolve: defaults < method < recipe < command line."""

from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fastssl.errors import UserError, unknown
from fastssl.methods import METHODS, Method
from fastssl.networks import model_card
from fastssl.pipelines.sources.label_file import read_text
from fastssl.recipes.config import Config
from fastssl.runtime.files import PathLike
from fastssl.settings import flatten

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
M = TypeVar("M", bound=BaseModel)


def resolve(recipe: PathLike, overrides: dict[str, Any]) -> tuple[Config, type[Method]]:
    """`overrides` may be nested or dotted. Its `method` is a name, a Method class, or a mapping of settings."""
    layers = _layers(recipe)
    given = _flat(overrides)
    named = [layer["method.name"] for layer, _ in [*layers, (given, None)] if "method.name" in layer]
    chosen = named[-1] if named else "flexmatch"
    if isinstance(chosen, type) and issubclass(chosen, Method):
        name, method = f"{chosen.__module__}.{chosen.__qualname__}", chosen
    elif isinstance(chosen, str) and chosen in METHODS:
        name, method = chosen, METHODS[chosen]
    else:
        raise unknown("method", str(chosen), METHODS)

    settings = dict(method.defaults)
    for layer, by_method in layers:
        # Settings written for another method do not carry over.
        foreign = layer.get("method.name", name) != name
        settings |= {key: value for key, value in layer.items() if not (foreign and key.startswith("method."))}
        settings |= by_method.get(name, {})
    settings |= given
    if given.get("labels_per_class") and not given.get("labeled_list"):
        settings["labeled_list"] = None
    tree = _nested(settings)
    own = {key: value for key, value in tree.get("method", {}).items() if key != "name"}
    tree["method"] = {"name": name} | _validate(method.Config, own, "method.").model_dump(mode="json")
    config = _validate(Config, tree)
    model_card(config.model)
    return config, method


def method_config(config: Config, method: type[Method]) -> Any:
    return method.Config(**{key: value for key, value in config.method.items() if key != "name"})


def read_config(path: Path) -> Config:
    """A run's resolved settings. Its method is only a name here, so one from outside the package is never imported."""
    return _validate(Config, _read_yaml(path))


def dump(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, default_flow_style=None, allow_unicode=True)


def _layers(recipe: PathLike, seen: tuple[Path, ...] = ()) -> list[tuple[dict[str, Any], dict[str, dict[str, Any]]]]:
    """The recipe after those it builds on: for each, its settings and those that it has for single methods."""
    path = BUILT_IN.get(str(recipe)) or (seen[-1].parent if seen else Path()) / Path(recipe).expanduser()
    if not path.is_file():
        raise UserError(f"No recipe file at {path}.") if path.suffix else unknown("recipe", str(recipe), BUILT_IN)
    if (path := path.resolve()) in seen:
        raise UserError(f"{path} builds on itself through 'base'.")
    settings = _read_yaml(path)
    base, groups = settings.pop("base", None), settings.pop("for_methods", {})
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise UserError(f"{path}: for_methods must map method names to settings.")
    by_method: dict[str, dict[str, Any]] = {}
    for names, group in groups.items():
        for name in str(names).replace(",", " ").split():
            if name not in METHODS:
                raise unknown("method", name, METHODS)
            by_method[name] = by_method.get(name, {}) | _flat(group)
    return [*(_layers(str(base), (*seen, path)) if base else []), (_flat(settings), by_method)]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold 'key: value' lines.")
    return settings


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat = flatten(settings)
    return {"method.name" if key == "method" else key: str(v) if isinstance(v, Path) else v for key, v in flat.items()}


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise UserError(f"Unknown key '{key}': '{parent}' has no settings under it.")
        node[leaf] = value
    return tree


def _validate(model: type[M], values: dict[str, Any], prefix: str = "") -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        given = flatten(values)
        path = [".".join(map(str, fault["loc"][:end])) for end in range(len(fault["loc"]), 0, -1)]
        key = next((key for key in path if key in given), path[0] if path else "")
        if fault["type"] == "extra_forbidden":
            known = {prefix + name for name in [*model.model_fields, *flatten(model.model_construct().model_dump())]}
            known |= {f"method.{name}" for name in values.get("method", {})}
            raise unknown("key", prefix + key, known) from error
        raise UserError(f"{prefix}{key}={given.get(key, fault['input'])}: {fault['msg']}.") from error
