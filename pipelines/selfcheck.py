"""An engine on a GPU is trusted only once its views have agreed with Pillow's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from fastssl.errors import first_line
from fastssl.pipelines import reference
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.engines.base import Engine
from fastssl.pipelines.policy import Plan, Policy
from fastssl.pipelines.synthetic import encode, picture

MEAN_DIFFERENCE = 3  # levels of 255; decoders and filters round differently, and a wrong view is off by tens
SOURCE_SIZE = (200, 150)
SMALLEST_CHECKED = 64  # on smaller views, the border that a filter may differ on is too large a share
PLAIN_ENGINE = EngineChoice("torch", torch.device("cpu"))


def trusted_engine(choice: EngineChoice, policy: Policy) -> tuple[EngineChoice, list[str]]:
    """The chosen engine, or the first plainer one that passes the check, and what was wrong with each before it."""
    fallbacks = []
    for candidate in dict.fromkeys([choice, choice._replace(name="torch"), PLAIN_ENGINE]):
        if candidate == PLAIN_ENGINE or not (fault := find_fault(candidate, policy)):
            break
        fallbacks.append(f"The {candidate.name} engine on {candidate.device} is not used: {fault}.")
    return candidate, fallbacks


def find_fault(choice: EngineChoice, policy: Policy) -> str | None:
    try:
        gap = largest_gap(choice.make(replace(policy, size=tuple(np.maximum(policy.sides, SMALLEST_CHECKED).tolist()))))
    except Exception as error:  # decoders and drivers raise many kinds
        return f"it failed with {first_line(error)}"
    return None if gap <= MEAN_DIFFERENCE else f"a view is {gap:.1f} levels from Pillow's on average"


def largest_gap(engine: Engine) -> float:
    """Over generated images, on which a right engine's gap is known, with one image for each op."""
    policy, random, count = engine.policy, np.random.default_rng(0), len(engine.policy.augment.ops)
    draws = random.random((count, policy.draws))
    files = [encode(picture(random, SOURCE_SIZE, grain=2), "JPEG" if row % 2 else "PNG") for row in range(count)]
    sizes = np.array([SOURCE_SIZE] * count)
    plain, weak, strong = (policy.plan(view, sizes, draws) for view in ("plain", "weak", "strong"))
    cropped_alone = replace(strong, ops=plain.ops, magnitudes=plain.magnitudes, boxes=plain.boxes)

    # The ops start from Pillow's own crops, since equalize and solarize magnify a decoder's rounding.
    crops = [_as_png(pixels) for pixels in reference.render(files, plain, policy)]
    whole = replace(policy, augment=policy.augment.model_copy(update={"crop_share": 1, "count": 1, "probability": 1}))
    draws = np.full((count, whole.draws), 0.25)
    draws[:, -3] = (np.arange(count) + 0.5) / count  # which op
    one_op_each = whole.with_drawn_ops(whole.plan("plain", np.tile(policy.extent, (count, 1))), draws)
    return max(_gap(engine, files, [plain, weak, cropped_alone]), _gap(engine, crops, [one_op_each]))


def _gap(engine: Engine, files: list[bytes], plans: Sequence[Plan]) -> float:
    gaps = [
        np.abs(engine.pixels(view).astype(int) - reference.render(files, plan, engine.policy))
        for plan, view in zip(plans, engine.render(files, plans))
    ]
    return float(np.mean(gaps, axis=(2, 3, 4)).max())


def _as_png(pixels: np.ndarray) -> bytes:
    return encode(Image.fromarray(pixels), "PNG")
