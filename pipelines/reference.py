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
    return np.stack([_view(data, Plan(*row), size) for data, *row in zip(encoded, *plan)])


def _view(data: bytes, plan: Plan, size: int) -> np.ndarray:
    image = Image.open(io.BytesIO(data)).convert("RGB").crop(tuple(plan.region))
    image = image.resize(tuple(plan.scaled), Image.Resampling.BILINEAR).crop((*plan.corner, *(plan.corner + size)))
    if plan.flip:
        image = ImageOps.mirror(image)
    pad = int(np.abs(plan.shift).max())
    padded = Image.fromarray(np.pad(np.asarray(image), [(pad, pad), (pad, pad), (0, 0)], "reflect"))
    image = padded.crop((*(plan.shift + pad), *(plan.shift + pad + size)))
    for op, magnitude in zip(plan.ops, plan.magnitudes):
        image = PILLOW_OPS[OPS[op]](image, float(magnitude))
    image.paste(CUTOUT_FILL, tuple(plan.cutout))
    return np.asarray(image)
