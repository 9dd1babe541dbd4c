"""The base of every group of settings."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, ConfigDict, Field

from fastssl.errors import UserError

MAX_YAML_VALUES = 100_000
Share = Annotated[float, Field(ge=0, le=1)]
ImageSize = int | tuple[int, int]  # a square's side, or the height and the width


class Sides(NamedTuple):
    height: int
    width: int

    @classmethod
    def of(cls, size: ImageSize) -> "Sides":
        return cls(size, size) if isinstance(size, int) else cls(*size)

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def __str__(self) -> str:
        return f"{self.height:,} px" if self.height == self.width else f"{self.height:,} × {self.width:,} px"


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
