"""The torch engine: each op runs once, on all the rows that drew it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image, decode_jpeg

from fastssl.pipelines.engines import ops
from fastssl.pipelines.engines.base import DECODED_PIXELS, Engine, source_pixels, split_by_pixels
from fastssl.pipelines.policy import CUTOUT_FILL, FIRST_WARP, OPS, Crop, Plan, Policy, affine, posterize_mask
from fastssl.runtime.hardware import host_threads, to_device

THREADED_PIXELS = 2**14  # decoding frees the interpreter, so images of more than this gain from threads
GROUP_PIXELS = 2**20  # a thread's share of the work
JPEG_START = b"\xff\xd8"


class TorchEngine(Engine):
    def __init__(self, policy: Policy, device: torch.device) -> None:
        super().__init__(policy, device)
        self._threads = host_threads(device)
        mean, std = (torch.tensor(values).repeat(policy.size) for values in (policy.mean, policy.std))
        # Blocking copies, so that any stream may read them at once.
        self._scale, self._offset = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._fill = torch.tensor(CUTOUT_FILL, dtype=torch.uint8, device=device).view(3, 1, 1)

    def render(self, encoded: Sequence[bytes], plans: Sequence[Plan]) -> list[Tensor]:
        if all(plan.fixed_crop for plan in plans):
            squares = self.cut(encoded, [plans[0].crop]) * len(plans)
        else:
            # Random crops are made anew at every step, and need a GPU's speed. Fixed ones need to match an export's.
            nvjpeg = self.device.type == "cuda" and not torch.version.hip
            squares = self.cut(encoded, [plan.crop for plan in plans], nvjpeg)
        return [self.finish(one, plan) for one, plan in zip(squares, plans)]

    def cut(self, encoded: Sequence[bytes], crops: Sequence[Crop], nvjpeg: bool = False) -> list[Tensor]:
        """Decode each image once. For each crop, (n, 3, size, size) bytes on the device."""
        pixels = source_pixels(crops)
        boxes = [list(zip(*(part.tolist() for part in crop))) for crop in crops]
        threads = self._threads if not nvjpeg and pixels.mean() > THREADED_PIXELS else 1
        decode = self._decode_on_gpu if nvjpeg else _decode_on_host

        def squares(rows: np.ndarray) -> list[list[Tensor]]:
            images = decode([encoded[row] for row in rows])
            return [[self._square(image, *view[row]) for view in boxes] for row, image in zip(rows, images)]

        groups = split_by_pixels(pixels, DECODED_PIXELS if nvjpeg else GROUP_PIXELS)
        own_threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                done = [views for group in (pool.map if threads > 1 else map)(squares, groups) for views in group]
        finally:
            if threads > 1:
                torch.set_num_threads(own_threads)
        return [to_device(torch.stack(view), self.device) for view in zip(*done)]

    def finish(self, squares: Tensor, plan: Plan) -> Tensor:
        """All that follows the crop. `squares` is not changed."""
        return self._normalise(self._augment(squares, plan))

    def _decode_on_gpu(self, encoded: list[bytes]) -> list[Tensor]:
        jpegs = [_as_tensor(data) for data in encoded if data.startswith(JPEG_START)]
        # nvJPEG writes from a stream of its own, which waits for nothing, into memory that our queued kernels may read.
        torch.cuda.current_stream(self.device).synchronize()
        decoded = iter(decode_jpeg(jpegs, ImageReadMode.RGB, self.device) if jpegs else ())
        return [
            next(decoded) if data.startswith(JPEG_START) else to_device(_decode_on_host([data])[0], self.device)
            for data in encoded
        ]

    def _square(self, image: Tensor, region: list[int], scaled: list[int], corner: list[int]) -> Tensor:
        (left, top, right, bottom), (width, height), (x, y) = region, scaled, corner
        size = self.policy.size
        if image.shape[1:] == (size, size) == (height, width) == (bottom - top, right - left):
            return image
        kept = image[None, :, top:bottom, left:right]
        resized = F.interpolate(kept if kept.is_cpu else kept.float(), (height, width), mode="bilinear", antialias=True)
        square = resized[0, :, y : y + size, x : x + size]
        return square if square.is_cpu else square.round().byte()

    def _augment(self, squares: Tensor, plan: Plan) -> Tensor:
        size = self.policy.size
        if plan.shift is not None or plan.flip.any():
            shift = np.zeros((len(squares), 2), np.int64) if plan.shift is None else plan.shift
            reflected = size - 1 - np.abs(size - 1 - np.abs(shift[..., None] + np.arange(size)))
            reflected[plan.flip, 0] = size - 1 - reflected[plan.flip, 0]
            x, y = self._send(reflected).unbind(1)
            images = ops.take(squares, (y * size)[:, :, None] + x[:, None, :])
        else:
            images = squares.clone()
        for drawn, magnitudes in zip(plan.ops.T, plan.magnitudes.T):
            self._apply(images, drawn, magnitudes)
        if plan.cutout is not None:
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


def _decode_on_host(encoded: list[bytes]) -> list[Tensor]:
    return [decode_image(_as_tensor(data), ImageReadMode.RGB) for data in encoded]


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
