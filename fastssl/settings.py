"""The base of every group of settings."""

from collections.abc import Iterable
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field

from fastssl.errors import UserError

MAX_YAML_VALUES = 100_000
Share = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, protected_namespaces=()
    )


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def load_yaml(text: str) -> Any:
    """Aliases let a few lines stand for billions of values, so those are counted first."""
    try:
        waiting = [yaml.compose(text, yaml.SafeLoader)]
        for _ in range(MAX_YAML_VALUES):
            node = waiting.pop()
            if isinstance(node, yaml.MappingNode):
                waiting += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                waiting += node.value
            if not waiting:
                return yaml.safe_load(text)
            if len(waiting) > MAX_YAML_VALUES:
                break
    except RecursionError as error:
        raise yaml.YAMLError("it is nested too deeply") from error
    raise yaml.YAMLError(f"with its aliases written out, it holds over {MAX_YAML_VALUES:,} values")


def parse_settings(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words, with YAML values."""
    settings = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or key.startswith("-"):
            raise UserError(f"Cannot understand '{word}'. Settings are written key=value; see --help for the options.")
        try:
            settings[key] = load_yaml(text)
        except yaml.YAMLError as error:
            raise UserError(f"Cannot read the value in '{word}'. Write a list as [a,b].") from error
    return settings
