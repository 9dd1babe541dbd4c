"""What every engine does."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastssl.pipelines.policy import Crop, Plan, Policy
from fastssl.pipelines.synthetic import encode

DECODED_PIXELS = 2**27  # about this many at once, so that a batch of camera files cannot fill the memory


class Engine:
    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device = policy, device

    def render(self, encoded: Sequence[bytes], plans: Sequence[Plan]) -> list[Tensor]:
        """For each plan, a normalised float32 channels-last (n, 3, height, width) tensor on the device."""
        raise NotImplementedError

    def undecodable(self, encoded: Mapping[int, bytes], sizes: np.ndarray) -> int | None:
        """After a failure: the key of an image that a new engine of this kind fails on, though it reads a sound one."""
        engine = type(self)(self.policy, self.device)

        def fails(data: bytes, size: Sequence[int]) -> bool:
            try:
                engine.render([data], [self.policy.plan("plain", np.array([size]))])
            except RuntimeError as error:
                return "memory" not in str(error)
            return False

        if fails(encode(Image.new("RGB", (8, 8)), "JPEG"), (8, 8)):
            return None
        return next((key for (key, data), size in zip(encoded.items(), sizes) if fails(data, size)), None)

    def pixels(self, view: Tensor) -> np.ndarray:
        """A view as (n, height, width, 3) bytes again, to look at."""
        scaled = (view.permute(0, 2, 3, 1).cpu().numpy() * self.policy.std + self.policy.mean) * 255
        return np.rint(scaled).clip(0, 255).astype(np.uint8)


def source_pixels(crops: Sequence[Crop]) -> np.ndarray:
    """For each image, about how many pixels are decoded."""
    return np.max([crop.region[:, 2:] for crop in crops], axis=0).prod(axis=1)


def split_by_pixels(pixels: np.ndarray, budget: int = DECODED_PIXELS) -> list[np.ndarray]:
    """Runs of rows that each hold about `budget` pixels at most."""
    return np.split(np.arange(len(pixels)), np.flatnonzero(np.diff(np.cumsum(pixels) // budget)) + 1)
