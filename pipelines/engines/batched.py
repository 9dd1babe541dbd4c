"""The torch engine: each op runs once, on all the rows that drew it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image, decode_jpeg

from fastssl.pipelines.engines import Engine, ops, pieces
from fastssl.pipelines.policy import CUTOUT_FILL, FIRST_WARP, OPS, Plan, Policy, affine, posterize_mask
from fastssl.runtime.hardware import memory_of, to_device

HELD_SHARE = 0.15  # of the device's memory


class TorchEngine(Engine):
    def __init__(self, policy: Policy, device: torch.device, hold: np.ndarray | None = None) -> None:
        super().__init__(policy, device)
        shape = (3, policy.size, policy.size)
        # Only small-image views share one square, which can be kept. It fills as images come, so starting is quick.
        fits = hold is not None and len(hold) * np.prod(shape) < HELD_SHARE * memory_of(device)
        self._hold = hold if fits and policy.augment.style == "shift" else None
        self.holds = self._hold is not None
        held = 0 if self._hold is None else len(self._hold)
        self._squares = torch.empty((held, *shape), dtype=torch.uint8, device=device)
        self._filled = np.zeros(held, bool)
        mean, std = (torch.tensor(values).repeat(policy.size) for values in (policy.mean, policy.std))
        # Blocking copies, so that any stream may read them at once.
        self._scale, self._offset = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._fill = torch.tensor(CUTOUT_FILL, dtype=torch.uint8, device=device).view(3, 1, 1)

    def missing(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._hold is None else ids[~self._filled[self._hold.searchsorted(ids)]]

    def render(self, ids: np.ndarray, encoded: Mapping[int, bytes], plans: Sequence[Plan]) -> list[Tensor]:
        if self.policy.augment.style == "shift":
            views = [self._shared_squares(ids, encoded, plans[0])] * len(plans)
        else:
            views = self._resample([encoded[i] for i in ids.tolist()], plans)
        return [self._normalise(self._augment(view, plan)) for view, plan in zip(views, plans)]

    def _shared_squares(self, ids: np.ndarray, encoded: Mapping[int, bytes], plan: Plan) -> Tensor:
        if self._hold is None:
            return self._resample([encoded[i] for i in ids.tolist()], [plan])[0]
        slots = self._hold.searchsorted(ids)
        new = np.flatnonzero(~self._filled[slots])
        new = new[np.unique(slots[new], return_index=True)[1]]
        if len(new):
            (squares,) = self._resample([encoded[i] for i in ids[new].tolist()], [plan.rows(new)])
            self._squares.index_copy_(0, self._send(slots[new]), squares)
            self._filled[slots[new]] = True
        return self._squares.index_select(0, self._send(slots))

    def _resample(self, encoded: list[bytes], plans: Sequence[Plan]) -> list[Tensor]:
        """Decode each image once, and cut each plan's square from it."""
        boxes = np.stack([np.hstack([plan.region, plan.scaled, plan.corner]) for plan in plans], axis=1)
        pixels = boxes[..., 2:4].max(axis=1).prod(axis=1)
        # On the CPU, decoding frees the interpreter, so large images gain from threads.
        threads = torch.get_num_threads() if self.device.type != "cuda" and pixels.mean() > 2**14 else 1
        groups = pieces(pixels) if self.device.type == "cuda" else pieces(pixels, 2**20)

        def squares(rows: np.ndarray) -> list[list[Tensor]]:
            images = self._decode([encoded[row] for row in rows])
            return [[self._square(image, *box) for box in views] for image, views in zip(images, boxes[rows].tolist())]

        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            done = [views for group in (pool.map if threads > 1 else map)(squares, groups) for views in group]
        if threads > 1:
            torch.set_num_threads(threads)
        return [
            to_device(torch.stack(view), self.device) if view[0].is_cpu else torch.stack(view) for view in zip(*done)
        ]

    def _decode(self, encoded: list[bytes]) -> list[Tensor]:
        files = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in encoded]
        is_jpeg = [data[:2] == b"\xff\xd8" for data in encoded]
        if self.device.type != "cuda" or torch.version.hip or self.policy.augment.style == "shift":
            return [decode_image(file, ImageReadMode.RGB) for file in files]
        jpegs = [file for file, jpeg in zip(files, is_jpeg) if jpeg]
        decoded = iter(decode_jpeg(jpegs, ImageReadMode.RGB, self.device) if jpegs else ())
        return [
            next(decoded) if jpeg else to_device(decode_image(file, ImageReadMode.RGB), self.device)
            for file, jpeg in zip(files, is_jpeg)
        ]

    def _square(self, image: Tensor, left: int, top: int, right: int, bottom: int, *resized: int) -> Tensor:
        width, height, x, y = resized
        size = self.policy.size
        if image.shape[1:] == (size, size) == (height, width) == (bottom - top, right - left):
            return image
        region = image[None, :, top:bottom, left:right]
        scaled = F.interpolate(
            region if region.is_cpu else region.float(), (height, width), mode="bilinear", antialias=True
        )
        square = scaled[0, :, y : y + size, x : x + size]
        return square if square.is_cpu else square.round().byte()

    def _augment(self, squares: Tensor, plan: Plan) -> Tensor:
        size = self.policy.size
        if plan.shift.any() or plan.flip.any():
            reflected = size - 1 - np.abs(size - 1 - np.abs(plan.shift[..., None] + np.arange(size)))
            reflected[plan.flip, 0] = size - 1 - reflected[plan.flip, 0]
            x, y = self._send(reflected).unbind(1)
            images = ops.take(squares, (y * size)[:, :, None] + x[:, None, :])
        else:
            images = squares.clone()
        for drawn, magnitudes in zip(plan.ops.T, plan.magnitudes.T):
            self._apply(images, drawn, magnitudes)
        if plan.cutout.any():
            span = np.arange(size)
            inside = (plan.cutout[:, :2, None] <= span) & (span < plan.cutout[:, 2:, None])
            x, y = self._send(inside * np.uint8(255)).unbind(1)
            images ^= (images ^ self._fill).bitwise_and_(y[:, None, :, None] & x[:, None, None, :])
        return images

    def _apply(self, images: Tensor, drawn: np.ndarray, magnitudes: np.ndarray) -> None:
        """The plan is on the host, so grouping the rows never waits for the device."""
        groups = np.minimum(drawn, FIRST_WARP)
        order = np.argsort(groups, kind="stable")
        counts = np.bincount(groups, minlength=FIRST_WARP + 1).tolist()
        levels = np.where(drawn == OPS.index("posterize"), posterize_mask(magnitudes), magnitudes).astype(np.float32)
        by_group = zip(OPS, self._send(order).split(counts), self._send(levels[order, None, None, None]).split(counts))
        for name, rows, level in by_group:
            if name == "identity" or not len(rows):
                continue
            chosen = images.index_select(0, rows)
            if name in ops.COLOUR_OPS:
                chosen = ops.COLOUR_OPS[name](chosen, level)
            else:
                warped = order[-len(rows) :]
                chosen = ops.warp(chosen, self._send(affine(drawn[warped], magnitudes[warped], self.policy.size)))
            images.index_copy_(0, rows, chosen)

    def _normalise(self, images: Tensor) -> Tensor:
        lines = torch.stack(images.unbind(1), dim=3).flatten(2).float()
        return lines.mul_(self._scale).add_(self._offset).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)

    def _send(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)
