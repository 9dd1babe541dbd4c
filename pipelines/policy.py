"""The augmentation policy. It turns random numbers into a plan, which an engine only executes."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from fastssl.batch import View
from fastssl.errors import unknown
from fastssl.settings import Settings, Share

# FlexMatch's RandAugment: each op and the range of its uniform magnitude.
RANGES: dict[str, tuple[float, float]] = {
    "identity": (0, 0),
    "autocontrast": (0, 0),
    "equalize": (0, 0),
    "brightness": (0.05, 0.95),
    "color": (0.05, 0.95),
    "contrast": (0.05, 0.95),
    "sharpness": (0.05, 0.95),
    "posterize": (4, 8),  # bits, rounded down
    "solarize": (0, 256),
    "rotate": (-30, 30),
    "shear_x": (-0.3, 0.3),
    "shear_y": (-0.3, 0.3),
    "translate_x": (-0.3, 0.3),
    "translate_y": (-0.3, 0.3),
}
OPS = tuple(RANGES)
FIRST_WARP = OPS.index("rotate")  # this op and all after it are affine
CUTOUT_FILL = (125, 123, 114)
LUMA = (0.299, 0.587, 0.114)
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13  # what sharpness blends with
MAX_ASPECT = 4  # a longer image is cut before it is resized, to bound the work


class Augment(Settings):
    style: Literal["shift", "crop"] = "shift"  # the papers' policy for small images, or for ImageNet
    whole: bool = False  # squeeze the whole image into the square, in place of cutting off its ends
    flip: bool = True
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.125
    crop_share: Annotated[float, Field(ge=0.25, le=1)] = 0.875
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    ops: Annotated[tuple[str, ...], Field(min_length=1)] = OPS
    ranges: dict[str, tuple[float, float]] = {}
    count: Annotated[NonNegativeInt, Field(le=16)] = 3
    probability: Share = 1
    cutout: Share = 0.5

    @model_validator(mode="after")
    def _known_ops(self) -> Self:
        for op in (*self.ops, *self.ranges):
            if op not in OPS:
                raise unknown("augmentation op", op, OPS)
        return self


class Crop(NamedTuple):
    """Which square to take of each of n images."""

    region: np.ndarray  # (n, 4) left, top, right, bottom: the source pixels to keep
    scaled: np.ndarray  # (n, 2) width and height to resize them to
    corner: np.ndarray  # (n, 2) left and top of the square cut from that

    def rows(self, which: np.ndarray | int) -> "Crop":
        return Crop(self.region[which], self.scaled[which], self.corner[which])


@dataclass(frozen=True)
class Plan:
    """How to make one view of each of n images. The parts apply in this order, and None is a part left out."""

    crop: Crop
    fixed_crop: bool  # the crop is the plain view's, whatever is drawn, so its square can be shared and kept
    flip: np.ndarray  # (n,)
    shift: np.ndarray | None  # (n, 2) x and y by which the square moves over its own reflection
    ops: np.ndarray  # (n, k) places in OPS; k is 0 but in a strong view
    magnitudes: np.ndarray  # (n, k)
    cutout: np.ndarray | None  # (n, 4) left, top, right, bottom

    def rows(self, which: np.ndarray | int) -> "Plan":
        arrays = {name: value[which] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, crop=self.crop.rows(which), **arrays)


@dataclass(frozen=True)
class Policy:
    augment: Augment
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def draws(self) -> int:
        """How many uniform numbers `plan` takes for each image."""
        return 8 + 3 * self.augment.count

    @property
    def fixed_crop(self) -> bool:
        """Whether all views of an image start from one square."""
        return self.augment.style == "shift"

    @property
    def crop_share(self) -> float:
        """How much of the short side a plain view shows."""
        return 1 if self.fixed_crop or self.augment.whole else self.augment.crop_share

    def plan(self, view: View, sizes: np.ndarray, draws: np.ndarray | None = None) -> Plan:
        """`sizes` holds (width, height) rows. A plain view takes no draws."""
        n = len(sizes)
        plan = Plan(
            crop=self._square(sizes, np.full((n, 2), 0.5), self.crop_share),
            fixed_crop=True,
            flip=np.zeros(n, bool),
            shift=None,
            ops=np.empty((n, 0), np.int64),
            magnitudes=np.empty((n, 0)),
            cutout=None,
        )
        if view == "plain" or draws is None:
            return plan
        place, shape, flip, cutout, for_ops = np.split(draws, [2, 4, 5, 8], axis=1)
        plan = replace(plan, flip=(flip[:, 0] < 0.5) & self.augment.flip)
        if self.fixed_crop:
            reach = int(self.size * self.augment.shift)
            plan = replace(plan, shift=(place * (2 * reach + 1)).astype(np.int64) - reach)
        elif view == "weak":
            plan = replace(plan, crop=self._square(sizes, place, self.augment.crop_share), fixed_crop=False)
        else:
            region = self._random_region(sizes, place, shape)
            crop = Crop(region, scaled=np.full((n, 2), self.size), corner=np.zeros((n, 2), np.int64))
            plan = replace(plan, crop=crop, fixed_crop=False)
        if view == "strong":
            which, level, chance = np.split(for_ops, 3, axis=1)
            ops, magnitudes = self._rand_augment(which, level, chance)
            plan = replace(plan, ops=ops, magnitudes=magnitudes, cutout=self._cutout(cutout))
        return plan

    def _square(self, sizes: np.ndarray, place: np.ndarray, share: float) -> Crop:
        """Resize the short side and cut a square, with torchvision's rounding, so that exports match."""
        # To show the whole image, each side counts as the short one.
        short = sizes if self.augment.whole else sizes.min(axis=1, keepdims=True)
        kept = np.minimum(sizes, MAX_ASPECT * short)
        start = np.rint((sizes - kept) * place).astype(np.int64)
        scaled = int(self.size / share) * kept // short
        return Crop(np.hstack([start, start + kept]), scaled, np.rint((scaled - self.size) * place).astype(np.int64))

    def _random_region(self, sizes: np.ndarray, place: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """A random-resized crop. The area is drawn from the range that fits, in place of drawing until it does."""
        ratio = (4 / 3) ** (2 * shape[:, :1] - 1)
        areas = sizes**2 if self.augment.whole else sizes.prod(axis=1, keepdims=True)
        unit = np.sqrt(areas * np.hstack([ratio, 1 / ratio]))
        largest = (sizes / unit).min(axis=1, keepdims=True) ** 2
        smallest = np.minimum(self.augment.min_area, largest)
        extent = np.clip(np.rint(unit * np.sqrt(smallest + shape[:, 1:] * (largest - smallest))), 1, sizes)
        start = np.floor((sizes - extent + 1) * place)
        return np.hstack([start, start + extent]).astype(np.int64)

    def _rand_augment(self, which: np.ndarray, level: np.ndarray, chance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        choices = np.array([OPS.index(op) for op in self.augment.ops])
        ops = np.where(chance < self.augment.probability, choices[(which * len(choices)).astype(np.int64)], 0)
        low, high = np.array(list((RANGES | self.augment.ranges).values())).T
        return ops, low[ops] + level * (high - low)[ops]

    def _cutout(self, draws: np.ndarray) -> np.ndarray:
        """As in the reference, a box that would cross the left or top edge slides in, and the other edges clip it."""
        side = draws[:, :1] * self.augment.cutout * self.size
        start = np.maximum(0, draws[:, 1:] * self.size - side / 2).astype(np.int64)
        return np.hstack([start, np.minimum(self.size, start + np.rint(side).astype(np.int64))])


def affine(ops: np.ndarray, magnitudes: np.ndarray, size: int) -> np.ndarray:
    """(n, 2, 3) matrices from output to input coordinates; the identity for ops that move nothing."""
    degrees, shear_x, shear_y, move_x, move_y = (
        np.where(ops == op, magnitudes, 0) for op in range(FIRST_WARP, len(OPS))
    )
    cos, sin, middle = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), size / 2
    x = [cos, shear_x - sin, middle * (1 - cos + sin) + move_x * size]
    y = [shear_y + sin, cos, middle * (1 - cos - sin) + move_y * size]
    return np.ascontiguousarray(np.array([x, y], np.float32).transpose(2, 0, 1))


def posterize_mask(bits: np.ndarray) -> np.ndarray:
    return (0xFF00 >> np.clip(bits, 0, 8).astype(np.int64)).astype(np.uint8)
