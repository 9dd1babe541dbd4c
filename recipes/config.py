"""Every setting of a run. Each group is declared beside the code that uses it."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fastssl.pipelines.loader import LoaderConfig
from fastssl.pipelines.policy import Augment, Policy
from fastssl.settings import Settings
from fastssl.training.step import StepConfig
from fastssl.training.trainer import LoopConfig

Side = Annotated[int, Field(ge=8, le=2048)]
# A run may resume with other values of these. They change the weights by rounding at most, or are the places of files
# whose content has a fingerprint.
FREE_TO_CHANGE = {
    *LoopConfig.model_fields,
    *(
        "data",
        "labels",
        "labeled_list",
        "device",
        "engine",
        "precision",
        "compile",
        "cuda_graph",
        "read_threads",
        "trackers",
    ),
}


class ModelConfig(Settings):
    data: str | None = None
    labels: str | None = None
    method: dict[str, Any] = {"name": "flexmatch"}
    steps: PositiveInt | Literal["auto"] = 2**20
    model: str = "wrn_28_2"
    pretrained: bool = False
    template_head: NonNegativeFloat = 0  # start the head from the class templates, with logits of this scale
    image_size: Side | Literal["auto"] = 32
    mean: tuple[float, float, float] | None = None  # unset, these two are the model's own
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    augment: Augment = Augment()
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()


class Config(LoopConfig, StepConfig, LoaderConfig, ModelConfig):
    def policy(self) -> Policy:
        """Of a config whose automatic values are filled in."""
        assert self.mean and self.std
        return Policy(self.augment, int(self.image_size), self.mean, self.std)
