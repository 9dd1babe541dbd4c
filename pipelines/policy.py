"""The augmentation policy. It turns random numbers into a plan, which an engine only executes."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from fastssl.batch import View
from fastssl.errors import unknown
from fastssl.pipelines.operations import CTAUGMENT, OPS, RANDAUGMENT, Range, bins_of, learned_levels
from fastssl.settings import ImageSize, Settings, Share, Sides

MAX_ASPECT = 4  # a longer image is cut before it is resized, to bound the work


class Augment(Settings):
    style: Literal["shift", "crop"] = "shift"  # the papers' policy for small images, or for ImageNet
    whole: bool = False  # squeeze the whole image into the view, in place of cutting off its ends
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    flip: bool = True
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.125
    shift_weak: bool = True
    crop_share: Annotated[float, Field(ge=0.25, le=1)] = 0.875
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    policy: Literal["randaugment", "ctaugment"] = "randaugment"
    ops: Annotated[tuple[str, ...], Field(min_length=1)] = tuple(RANDAUGMENT)
    ranges: dict[str, Range] = {}
    count: Annotated[NonNegativeInt, Field(le=16)] = 3
    probability: Share = 1
    cutout: Share = 0.5
    grey: Share = 0  # of the strong views

    @model_validator(mode="before")
    @classmethod
    def _policys_defaults(cls, given: Any) -> Any:
        learns = isinstance(given, dict) and given.get("policy") == "ctaugment"
        return {"ops": OPS, "count": 2} | given if learns else given

    @model_validator(mode="after")
    def _known_ops(self) -> Self:
        for op in (*self.ops, *self.ranges):
            if op not in OPS:
                raise unknown("augmentation op", op, OPS)
        return self

    @property
    def learns(self) -> bool:
        return self.policy == "ctaugment"

    @property
    def all_ops(self) -> tuple[str, ...]:
        """Those that a plan may hold."""
        return (*self.ops, "color") if self.grey else self.ops

    @property
    def all_ranges(self) -> dict[str, Range]:
        """In the order of OPS."""
        return CTAUGMENT | ({} if self.learns else RANDAUGMENT) | self.ranges


class Crop(NamedTuple):
    """Which part to take of each of n images."""

    region: np.ndarray  # (n, 4) left, top, right, bottom: the source pixels to keep
    scaled: np.ndarray  # (n, 2) width and height to resize them to
    corner: np.ndarray  # (n, 2) left and top of the view that is cut from that

    def rows(self, which: np.ndarray | int) -> "Crop":
        return Crop(self.region[which], self.scaled[which], self.corner[which])

    def source(self, extent: np.ndarray) -> np.ndarray:
        """The whole source pixels that a view of this extent shows, so that no others need resampling."""
        origin, end = self.region[:, :2], self.region[:, 2:]
        step = (end - origin) / self.scaled
        length = np.maximum(1, np.rint(extent * step))
        start = np.minimum(origin + np.rint(self.corner * step), end - length)
        return np.hstack([start, start + length]).astype(np.int64)


@dataclass(frozen=True)
class Plan:
    """How to make one view of each of n images. The parts apply in this order, and None is a part left out."""

    crop: Crop
    fixed_crop: bool  # the crop is the plain view's, whatever is drawn, so its pixels can be shared and kept
    flip: np.ndarray  # (n,)
    shift: np.ndarray | None  # (n, 2) x and y by which the view moves over its own reflection
    ops: np.ndarray  # (n, k) places in OPS; k is 0 but in a strong view
    magnitudes: np.ndarray  # (n, k)
    boxes: np.ndarray  # (n, k, 4) left, top, right, bottom: what an op erases, if it is `cutout`
    cutout: np.ndarray | None  # (n, 4) and what is erased last

    def rows(self, which: np.ndarray | int) -> "Plan":
        arrays = {name: value[which] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, crop=self.crop.rows(which), **arrays)


@dataclass(frozen=True)
class Policy:
    augment: Augment
    size: ImageSize
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def sides(self) -> Sides:
        return Sides.of(self.size)

    @property
    def extent(self) -> np.ndarray:
        """The width and the height, as a plan's pairs have them."""
        return np.array(self.sides[::-1])

    @property
    def draws(self) -> int:
        """How many uniform numbers `plan` takes for each image."""
        return 8 + 3 * self.augment.count

    @property
    def fixed_crop(self) -> bool:
        """Whether all views of an image start from one crop."""
        return self.augment.style == "shift"

    @property
    def crop_share(self) -> float:
        """How much of the short side a plain view shows."""
        return 1 if self.fixed_crop or self.augment.whole else self.augment.crop_share

    def plan(self, view: View, sizes: np.ndarray, draws: np.ndarray | None = None) -> Plan:
        """`sizes` holds (width, height) rows. A plain view takes no draws. A strong one gets uniform levels."""
        n = len(sizes)
        plan = Plan(
            crop=self._fitted(sizes, np.full((n, 2), 0.5), self.crop_share),
            fixed_crop=True,
            flip=np.zeros(n, bool),
            shift=None,
            ops=np.empty((n, 0), np.int64),
            magnitudes=np.empty((n, 0)),
            boxes=np.empty((n, 0, 4), np.int64),
            cutout=None,
        )
        if view == "plain" or draws is None:
            return plan
        place, shape, flip, cutout, _ = np.split(draws, [2, 4, 5, 8], axis=1)
        plan = replace(plan, flip=(flip[:, 0] < 0.5) & self.augment.flip)
        if self.fixed_crop:
            moves = view == "strong" or self.augment.shift_weak
            reach = (self.extent * self.augment.shift * moves).astype(np.int64)
            plan = replace(plan, shift=(place * (2 * reach + 1)).astype(np.int64) - reach)
        elif view == "weak":
            region = self._fitted(sizes, place, self.augment.crop_share).source(self.extent)
            plan = replace(plan, crop=self._stretched(region), fixed_crop=False)
        else:
            plan = replace(plan, crop=self._stretched(self._random_region(sizes, place, shape)), fixed_crop=False)
        if view == "strong":
            side = np.ones(n) if self.augment.learns else cutout[:, 0]
            plan = replace(self.with_ops(plan, draws), cutout=self._boxes(side * self.augment.cutout, cutout[:, 1:]))
        return plan

    def with_ops(self, plan: Plan, draws: np.ndarray, weights: np.ndarray | None = None) -> Plan:
        """A strong view's: at uniform levels, or at those that CTAugment's `weights` favour."""
        plan = self.with_drawn_ops(plan, draws, weights)
        if not self.augment.grey:
            return plan
        # One more op, `color` at a factor of 0.
        greyed = _redrawn(draws[:, :1]) < self.augment.grey
        return replace(
            plan,
            ops=np.hstack([plan.ops, greyed * OPS.index("color")]),
            magnitudes=np.pad(plan.magnitudes, [(0, 0), (0, 1)]),
            boxes=np.pad(plan.boxes, [(0, 0), (0, 1), (0, 0)]),
        )

    def with_drawn_ops(self, plan: Plan, draws: np.ndarray, weights: np.ndarray | None = None) -> Plan:
        ops, levels, places = self._draw_ops(draws)
        if weights is not None:
            levels = learned_levels(ops, levels, weights)
        low, high = np.array(list(self.augment.all_ranges.values())).T
        magnitudes = low[ops] + levels * (high - low)[ops]
        sides = np.where(ops == OPS.index("cutout"), magnitudes, 0)
        return replace(plan, ops=ops, magnitudes=magnitudes, boxes=self._boxes(sides, places))

    def probe(self, sizes: np.ndarray, draws: np.ndarray) -> tuple[Plan, np.ndarray]:
        """The view that CTAugment learns from, which is a weak one with ops, and the (n, k) bins that it tries."""
        ops, levels, _ = self._draw_ops(draws)
        return self.with_drawn_ops(self.plan("weak", sizes, draws), draws), bins_of(ops, levels)

    def _draw_ops(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each op, its level from 0 to 1, and a place in the view."""
        which, levels, chance = np.split(draws[:, 8:], 3, axis=1)
        choices, applies = np.array([OPS.index(op) for op in self.augment.ops]), chance < self.augment.probability
        ops = np.where(applies, choices[(which * len(choices)).astype(np.int64)], 0)
        return ops, levels, _redrawn(np.stack([which, chance], axis=2))

    def _fitted(self, sizes: np.ndarray, place: np.ndarray, share: float) -> Crop:
        """Resize until a side fits and cut the view, with torchvision's and timm's rounding, so that exports match."""
        wanted = (self.extent / share).astype(np.int64)
        if self.augment.whole:
            kept, scaled = sizes, np.tile(wanted, (len(sizes), 1))
        else:
            side = (sizes / wanted).argmin(axis=1)
            before, after = np.take_along_axis(sizes, side[:, None], axis=1), wanted[side, None]
            kept = np.minimum(sizes, -(-MAX_ASPECT * before * wanted // after))
            rounding = np.floor if wanted[0] == wanted[1] else np.rint
            scaled = rounding(after * kept / before).astype(np.int64)
        start = np.rint((sizes - kept) * place).astype(np.int64)
        return Crop(np.hstack([start, start + kept]), scaled, np.rint((scaled - self.extent) * place).astype(np.int64))

    def _stretched(self, region: np.ndarray) -> Crop:
        return Crop(region, scaled=np.tile(self.extent, (len(region), 1)), corner=np.zeros((len(region), 2), np.int64))

    def _random_region(self, sizes: np.ndarray, place: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """A random-resized crop. The area is drawn from the range that fits, in place of drawing until it does."""
        ratio = (4 / 3) ** (2 * shape[:, :1] - 1)
        areas = sizes**2 if self.augment.whole else sizes.prod(axis=1, keepdims=True) * self.extent / self.extent[::-1]
        unit = np.sqrt(areas * np.hstack([ratio, 1 / ratio]))
        largest = (sizes / unit).min(axis=1, keepdims=True) ** 2
        smallest = np.minimum(self.augment.min_area, largest)
        extent = np.clip(np.rint(unit * np.sqrt(smallest + shape[:, 1:] * (largest - smallest))), 1, sizes)
        start = np.floor((sizes - extent + 1) * place)
        return np.hstack([start, start + extent]).astype(np.int64)

    def _boxes(self, shares: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """As in the reference, a box that would cross the left or top edge slides in, and the other edges clip it."""
        sides = shares[..., None] * self.extent
        start = np.maximum(0, centres * self.extent - sides / 2).astype(np.int64)
        return np.concatenate([start, np.minimum(self.extent, start + np.rint(sides).astype(np.int64))], axis=-1)


def _redrawn(draws: np.ndarray) -> np.ndarray:
    """The later digits of a draw are a new draw."""
    return draws * 2**20 % 1
