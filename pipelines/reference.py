"""A plan executed with Pillow, one image at a time: the standard that the engines are held to."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from fastssl.pipelines.policy import CUTOUT_FILL, OPS, Plan


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


PILLOW_OPS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, _: image,
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "brightness": lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    "color": lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    "contrast": lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    "sharpness": lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    "posterize": lambda image, bits: ImageOps.posterize(image, int(bits)),
    "solarize": lambda image, level: ImageOps.solarize(image, int(np.ceil(level))),
    "rotate": lambda image, degrees: image.rotate(degrees),
    "shear_x": lambda image, slope: _affine(image, 1, slope, 0, 0, 1, 0),
    "shear_y": lambda image, slope: _affine(image, 1, 0, 0, slope, 1, 0),
    "translate_x": lambda image, share: _affine(image, 1, 0, share * image.width, 0, 1, 0),
    "translate_y": lambda image, share: _affine(image, 1, 0, 0, 0, 1, share * image.height),
}


def render(encoded: list[bytes], plan: Plan, size: int) -> np.ndarray:
    """(n, size, size, 3) pixels."""
    return np.stack([_view(data, plan.rows(row), size) for row, data in enumerate(encoded)])


def _view(data: bytes, plan: Plan, size: int) -> np.ndarray:
    """`plan` is one row. Pillow takes Python's numbers, and not NumPy's."""
    image = Image.open(io.BytesIO(data)).convert("RGB").crop(plan.crop.region.tolist())
    image = _square(image.resize(plan.crop.scaled.tolist(), Image.Resampling.BILINEAR), plan.crop.corner, size)
    if plan.flip:
        image = ImageOps.mirror(image)
    if plan.shift is not None:
        pad = int(np.abs(plan.shift).max())
        padded = Image.fromarray(np.pad(np.asarray(image), [(pad, pad), (pad, pad), (0, 0)], "reflect"))
        image = _square(padded, plan.shift + pad, size)
    for op, magnitude in zip(plan.ops.tolist(), plan.magnitudes.tolist()):
        image = PILLOW_OPS[OPS[op]](image, magnitude)
    if plan.cutout is not None:
        image.paste(CUTOUT_FILL, plan.cutout.tolist())
    return np.asarray(image)


def _square(image: Image.Image, corner: np.ndarray, size: int) -> Image.Image:
    left, top = corner.tolist()
    return image.crop((left, top, left + size, top + size))
