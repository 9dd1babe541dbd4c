"""Generated images, for checks and benchmarks that have no data."""

import io

import numpy as np
from PIL import Image

IMAGENET_SIZES = [(500, 375), (500, 333), (375, 500), (500, 375)]


def picture(random: np.random.Generator, size: tuple[int, int], grain: float = 14) -> Image.Image:
    """Smooth colours with grain. At the default grain, a 500 × 375 JPEG is about ImageNet's mean of 110 KB."""
    coarse = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    noisy = np.asarray(coarse) + random.standard_normal((size[1], size[0], 1), np.float32) * grain
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def encode(image: Image.Image, form: str) -> bytes:
    image.save(file := io.BytesIO(), form, quality=95)
    return file.getvalue()
