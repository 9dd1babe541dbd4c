"""Images kept decoded on the device."""

import numpy as np
import torch
from torch import Tensor

from fastssl.runtime.hardware import memory_of, to_device
from fastssl.settings import Sides

MEMORY_SHARE = 0.15  # of the device's


class DecodedCache:
    """One crop for each of a sorted list of ids. It fills as images come, so starting is quick."""

    def __init__(self, ids: np.ndarray, size: Sides, device: torch.device) -> None:
        self._ids = ids
        self._crops = torch.empty((len(ids), 3, *size), dtype=torch.uint8, device=device)
        self._filled = np.zeros(len(ids), bool)

    @staticmethod
    def fits(count: int, size: Sides, device: torch.device) -> bool:
        return count * 3 * size.pixels < MEMORY_SHARE * memory_of(device)

    @property
    def is_full(self) -> bool:
        return bool(self._filled.all())

    def missing(self, ids: np.ndarray) -> np.ndarray:
        """The rows of `ids` that are not yet kept, one for each such id."""
        rows = np.flatnonzero(~self._filled[self._ids.searchsorted(ids)])
        return rows[np.unique(ids[rows], return_index=True)[1]]

    def put(self, ids: np.ndarray, crops: Tensor) -> None:
        self._crops.index_copy_(0, self._slots(ids), crops)
        self._filled[self._ids.searchsorted(ids)] = True

    def get(self, ids: np.ndarray) -> Tensor:
        return self._crops.index_select(0, self._slots(ids))

    def _slots(self, ids: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(self._ids.searchsorted(ids)), self._crops.device)
