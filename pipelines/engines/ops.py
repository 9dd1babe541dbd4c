"""RandAugment's ops in batched torch, with Pillow's arithmetic. Images are (n, 3, H, W) uint8."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastssl.pipelines.policy import LUMA


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    varies = high > low
    return (images - low * varies).float().mul_(torch.where(varies, 255.001 / (high - low), 1)).byte()


def equalize(images: Tensor, _: Tensor) -> Tensor:
    values = images.flatten(2).long()
    ones = torch.ones((), dtype=torch.float32, device=images.device).expand(values.shape)
    counts = ones.new_zeros(len(images), 3, 256).scatter_add_(2, values, ones)
    brightest = counts.gather(2, images.amax((2, 3)).long()[..., None])
    step = ((values.shape[2] - brightest) / 255).floor_()
    table = counts.cumsum(2).sub_(counts).add_((step / 2).floor_()).div_(step).clamp_(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=images.device))
    return table.byte().gather(2, values).view_as(images)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _bytes(images.float().mul_(factor))


def color(images: Tensor, factor: Tensor) -> Tensor:
    pixels = images.float()
    return _blend(_grey(pixels), pixels, factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    pixels = images.float()
    return _blend(_grey(pixels.mean((2, 3), keepdim=True)), pixels, factor)


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    pixels = images.float()
    inner = pixels[..., 1:-1, 1:-1]  # Pillow leaves the border alone
    rows = (pixels[..., :-2, :] + pixels[..., 1:-1, :]).add_(pixels[..., 2:, :])
    smooth = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).add_(inner, alpha=4).div_(13).round_()
    inner.sub_(smooth).mul_(factor).add_(smooth)
    return _bytes(pixels)


def posterize(images: Tensor, mask: Tensor) -> Tensor:
    return images & mask.byte()


def solarize(images: Tensor, level: Tensor) -> Tensor:
    # The sign of level - 1 - value marks the pixels to invert, and shifts are faster than comparisons.
    invert = (level.ceil().short() - 1 - images.short()).bitwise_right_shift_(15)
    return images ^ invert.byte()


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Nearest sampling through (n, 2, 3) matrices, with black outside."""
    size = images.shape[-1]
    centres = torch.arange(size, device=images.device) + 0.5
    across, down, offset = matrices[..., None, None].unbind(2)
    # Coordinates in the image with a black border of one pixel, which stands for all that is outside.
    x, y = (across * centres + (down * centres[:, None] + (offset + 1))).clamp_(0, size + 1).floor_().unbind(1)
    return take(torch.nn.functional.pad(images, (1, 1, 1, 1)), torch.add(x, y, alpha=size + 2).long())


def take(images: Tensor, pixels: Tensor) -> Tensor:
    """The pixels at (n, H, W) flat places."""
    return images.flatten(2).gather(2, pixels.flatten(1)[:, None].expand(-1, 3, -1)).unflatten(2, pixels.shape[1:])


def _grey(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2]).round_()


def _blend(base: Tensor, pixels: Tensor, factor: Tensor) -> Tensor:
    return _bytes(pixels.sub_(base).mul_(factor).add_(base))


def _bytes(pixels: Tensor) -> Tensor:
    return pixels.clamp_(0, 255).byte()


COLOUR_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    op.__name__: op for op in (autocontrast, equalize, brightness, color, contrast, sharpness, posterize, solarize)
}
