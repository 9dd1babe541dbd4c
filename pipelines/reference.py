"""A plan executed with Pillow, one image at a time: the standard that the engines are held to."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from fastssl.pipelines.operations import CUTOUT_FILL, OPS
from fastssl.pipelines.policy import Plan, Policy
from fastssl.settings import Sides


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _blended(change: Callable[[Image.Image], Image.Image]) -> Callable[[Image.Image, float], Image.Image]:
    return lambda image, share: change(image) if share == 1 else Image.blend(image, change(image), share)


def _rescale(image: Image.Image, cut: float) -> Image.Image:
    return _affine(image, 1 - 2 * cut, 0, cut * image.width, 0, 1 - 2 * cut, cut * image.height)


PILLOW_OPS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, _: image,
    "autocontrast": _blended(ImageOps.autocontrast),
    "equalize": _blended(ImageOps.equalize),
    "invert": _blended(ImageOps.invert),
    "blur": _blended(lambda image: image.filter(ImageFilter.BLUR)),
    "smooth": _blended(lambda image: image.filter(ImageFilter.SMOOTH)),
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
    "rescale": _rescale,
}


def render(encoded: list[bytes], plan: Plan, policy: Policy) -> np.ndarray:
    """(n, height, width, 3) pixels."""
    return np.stack([_view(data, plan.rows(row), policy) for row, data in enumerate(encoded)])


def _view(data: bytes, plan: Plan, policy: Policy) -> np.ndarray:
    """`plan` is one row. Pillow takes Python's numbers, and not NumPy's."""
    size, resampling = policy.sides, Image.Resampling[policy.augment.interpolation.upper()]
    image = Image.open(io.BytesIO(data)).convert("RGB").crop(plan.crop.region.tolist())
    image = _cut(image.resize(plan.crop.scaled.tolist(), resampling), plan.crop.corner, size)
    if plan.flip:
        image = ImageOps.mirror(image)
    if plan.shift is not None:
        pad = int(np.abs(plan.shift).max())
        padded = Image.fromarray(np.pad(np.asarray(image), [(pad, pad), (pad, pad), (0, 0)], "reflect"))
        image = _cut(padded, plan.shift + pad, size)
    for op, magnitude, box in zip(plan.ops.tolist(), plan.magnitudes.tolist(), plan.boxes.tolist()):
        if OPS[op] == "cutout":
            image.paste(CUTOUT_FILL, box)
        else:
            image = PILLOW_OPS[OPS[op]](image, magnitude)
    if plan.cutout is not None:
        image.paste(CUTOUT_FILL, plan.cutout.tolist())
    return np.asarray(image)


def _cut(image: Image.Image, corner: np.ndarray, size: Sides) -> Image.Image:
    left, top = corner.tolist()
    return image.crop((left, top, left + size.width, top + size.height))
