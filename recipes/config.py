"""Every setting of a run. Each group is declared beside the code that uses it."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from fastssl.errors import UserError
from fastssl.networks.factory import Blueprint
from fastssl.pipelines.engines import EngineName
from fastssl.pipelines.loader import LoaderConfig
from fastssl.pipelines.policy import Augment, Policy
from fastssl.pipelines.sources.labels import Labeling
from fastssl.pipelines.store.pixels import SHORT_SIDE
from fastssl.runtime.hardware import MachineConfig
from fastssl.settings import Settings
from fastssl.training.step import StepConfig
from fastssl.training.trainer import LoopConfig

Side = Annotated[int, Field(ge=8, le=2048)]
Means = tuple[float, float, float]
Deviations = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
MACHINE_KEYS = {*MachineConfig.model_fields, "engine"}
# A run may resume with other values of these. They change the weights by rounding at most, or are the places of files
# whose content has a fingerprint.
FREE_TO_CHANGE = {*LoopConfig.model_fields, *MACHINE_KEYS, *Labeling._fields, "data", "labeled_list"}
FREE_TO_CHANGE |= {"read_threads", "trackers"}


class ModelConfig(Settings):
    data: str | None = None
    labels: str | None = None
    path_column: str | int | None = None
    label_column: str | int | None = None
    classes: str | None = None
    short_side: Annotated[int, Field(ge=8)] | Literal["auto"] = "auto"  # to which the cache shrinks training images
    minutes: PositiveFloat | None = None  # either of these two sets the number of steps
    petaflops: PositiveFloat | None = None
    method: dict[str, Any] = {"name": "flexmatch"}
    model: str = "wrn_28_2"
    model_args: dict[str, Any] = {}
    pretrained: bool = False
    weights: str | None = None
    propagate: bool = False  # start from labels that are spread over the pool's frozen features
    frozen: bool = False  # and stop there
    teacher: str | None = None  # a run, whose guesses are the labels
    augment: Augment = Augment()
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _former_name(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "template_head" not in given:
            return given
        return {k: v for k, v in given.items() if k != "template_head"} | {"propagate": bool(given["template_head"])}

    @field_validator("model_args")
    @classmethod
    def _only_the_architecture(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        # A stored run must not be able to make timm read or fetch other files.
        if loading := [key for key in arguments if key.startswith(("pretrained", "checkpoint_path", "cache_dir"))]:
            raise UserError(f"model_args.{loading[0]} is not allowed. Use pretrained or weights.")
        return arguments

    def labeling(self) -> Labeling:
        return Labeling(self.labels, self.path_column, self.label_column, self.classes)

    @property
    def cached_side(self) -> int:
        return SHORT_SIDE if self.short_side == "auto" else self.short_side

    @property
    def starts_trained(self) -> bool:
        return self.pretrained or self.weights is not None


class Common(LoopConfig, StepConfig, LoaderConfig, ModelConfig):
    """The settings that have no automatic value."""


class Resolved(Common):
    """What a run does, with every value known. Where it does so is a Machine."""

    steps: PositiveInt
    image_size: Side | tuple[Side, Side]
    mean: Means
    std: Deviations

    def policy(self) -> Policy:
        return Policy(self.augment, self.image_size, self.mean, self.std)

    def blueprint(self, classes: int, module: Any = None) -> Blueprint:
        return Blueprint(self.model, self.model_args, classes, self.image_size, module)


class Config(MachineConfig, Common):
    """Settings as they are given and stored."""

    engine: EngineName = "auto"
    steps: PositiveInt | Literal["auto"] = 2**20
    unlabeled_ratio: PositiveInt | Literal["auto"] = 7  # type: ignore[assignment]
    image_size: Side | tuple[Side, Side] | Literal["auto"] = 32
    mean: Means | None = None  # unset, these two are the model's own
    std: Deviations | None = None

    def resolved(self) -> Resolved:
        """Once the values that depend on the data are filled in, as a run's are."""
        return Resolved.model_validate(self.model_dump(exclude=MACHINE_KEYS))
