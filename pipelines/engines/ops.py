"""The ops in batched torch, with Pillow's arithmetic. Images are (n, 3, H, W) uint8."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastssl.pipelines.operations import LUMA


def autocontrast(images: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    varies = high > low
    return _truncated((images - low * varies).float().mul_(torch.where(varies, 255.001 / (high - low), 1)))


def equalize(images: Tensor) -> Tensor:
    values = images.flatten(2).long()
    ones = torch.ones((), dtype=torch.float32, device=images.device).expand(values.shape)
    counts = ones.new_zeros(len(images), 3, 256).scatter_add_(2, values, ones)
    brightest = counts.gather(2, images.amax((2, 3)).long()[..., None])
    step = ((values.shape[2] - brightest) / 255).floor_()
    table = counts.cumsum(2).sub_(counts).add_((step / 2).floor_()).div_(step).clamp_(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=images.device))
    return table.byte().gather(2, values).view_as(images)


def invert(images: Tensor) -> Tensor:
    return ~images


def blur(images: Tensor) -> Tensor:
    """The mean of the ring two pixels away. Pillow leaves the border alone."""
    pixels, blurred = images.short(), images.clone()
    ring = _window_sums(pixels, 5) - _window_sums(pixels[..., 1:-1, 1:-1], 3)
    blurred[..., 2:-2, 2:-2] = (ring + 8) >> 4
    return blurred


def smooth(images: Tensor) -> Tensor:
    pixels, smoothed = images.short(), images.clone()
    sums = _window_sums(pixels, 3).add_(pixels[..., 1:-1, 1:-1], alpha=4)
    smoothed[..., 1:-1, 1:-1] = _truncated(sums.float().div_(13).round_())
    return smoothed


def blend(base: Tensor, images: Tensor, share: Tensor) -> Tensor:
    base = base.float()
    return _bytes(images.float().sub_(base).mul_(share).add_(base))


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _bytes(images.float().mul_(factor))


def color(images: Tensor, factor: Tensor) -> Tensor:
    return blend(_grey(images.float()), images, factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return blend(_grey(images.float().mean((2, 3), keepdim=True)), images, factor)


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    return blend(smooth(images), images, factor)


def posterize(images: Tensor, mask: Tensor) -> Tensor:
    return images & mask.byte()


def solarize(images: Tensor, level: Tensor) -> Tensor:
    # The sign of level - 1 - value marks the pixels to invert, and shifts are faster than comparisons.
    inverts = (level.ceil().short() - 1 - images.short()).bitwise_right_shift_(15)
    return images ^ inverts.byte()


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Nearest sampling through (n, 2, 3) matrices, with black outside."""
    height, width = images.shape[2:]
    columns, rows = (torch.arange(side, device=images.device) + 0.5 for side in (width, height))
    across, down, offset = matrices[..., None, None].unbind(2)
    # Coordinates in the image with a black border of one pixel, which stands for all that is outside.
    x, y = (across * columns + (down * rows[:, None] + (offset + 1))).floor_().unbind(1)
    places = x.clamp_(0, width + 1).add_(y.clamp_(0, height + 1), alpha=width + 2)
    return take(F.pad(images, (1, 1, 1, 1)), places.long())


def take(images: Tensor, pixels: Tensor) -> Tensor:
    """The pixels at (n, H, W) flat places."""
    return images.flatten(2).gather(2, pixels.flatten(1)[:, None].expand(-1, 3, -1)).unflatten(2, pixels.shape[1:])


def _grey(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2]).round_()


def _window_sums(pixels: Tensor, side: int) -> Tensor:
    for axis in (2, 3):
        first, *others = pixels.unfold(axis, side, 1).unbind(-1)
        pixels = sum(others, first)
    return pixels


def _bytes(pixels: Tensor) -> Tensor:
    return _truncated(pixels.clamp_(0, 255))


def _truncated(pixels: Tensor) -> Tensor:
    """A CPU's direct cast to bytes is not vectorised, and takes three times as long."""
    return pixels.short().byte()


# An op of the first kind is blended in by its magnitude, and one of the second takes it.
FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    op.__name__: op for op in (autocontrast, equalize, invert, blur, smooth)
}
COLOUR_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    op.__name__: op for op in (brightness, color, contrast, sharpness, posterize, solarize)
}
