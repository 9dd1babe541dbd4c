"""The order of the unlabeled stream, and reading it."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from fastssl.pipelines.store.shards import PackedData
from fastssl.settings import Settings


class ShuffleConfig(Settings):
    shuffle_window: NonNegativeInt | Literal["auto"] = "auto"  # shards mixed at a time; 0 mixes them all
    shuffle_lanes: PositiveInt | Literal["auto"] = "auto"


def shuffle_for(config: ShuffleConfig, data: PackedData, pool: np.ndarray) -> dict[str, int]:
    found = {"shuffle_window": 0, "shuffle_lanes": 1}
    return {key: value for key, value in found.items() if getattr(config, key) == "auto"}
