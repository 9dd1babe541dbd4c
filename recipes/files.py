"""Recipe files, and a run's stored settings."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from fastssl.errors import UserError, unknown
from fastssl.methods import METHODS
from fastssl.recipes.config import Config
from fastssl.runtime.files import PathLike, read_text
from fastssl.settings import flatten, load_yaml

BUILT_IN = {path.stem: path.resolve() for path in sorted(Path(__file__).parent.glob("*.yaml"))}
Flat = dict[str, Any]  # settings under their dotted keys


class Layer(NamedTuple):
    settings: Flat
    by_method: dict[str, Flat]
    built_in: str | None = None  # the recipe's name, if it is one of ours


def read_config(path: Path) -> Config:
    """A run's resolved settings. Its method is only a name here, so one from outside the package is never imported."""
    return validate(Config, _read_yaml(path))


def dump(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, default_flow_style=None, allow_unicode=True)


def read_layers(recipe: PathLike, seen: tuple[Path, ...] = ()) -> list[Layer]:
    """The recipe after those it builds on."""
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
            by_method[name] = by_method.get(name, {}) | as_flat(group)
    layer = Layer(as_flat(settings), by_method, path.stem if path in BUILT_IN.values() else None)
    return [*(read_layers(str(base), (*seen, path)) if base else []), layer]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = load_yaml(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold 'key: value' lines.")
    return settings


def as_flat(settings: dict[str, Any]) -> dict[str, Any]:
    flat = flatten(settings)
    return {"method.name" if key == "method" else key: str(v) if isinstance(v, Path) else v for key, v in flat.items()}


def as_tree(flat: dict[str, Any]) -> dict[str, Any]:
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


def validate[M: BaseModel](model: type[M], values: dict[str, Any], prefix: str = "") -> M:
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
