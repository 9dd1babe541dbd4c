"""The torch engine: each op runs once, on all the rows that drew it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from fastssl.pipelines.depth import PNG_START
from fastssl.pipelines.engines import ops
from fastssl.pipelines.engines.base import DECODED_PIXELS, Engine, source_pixels, split_by_pixels
from fastssl.pipelines.operations import CUTOUT_FILL, FIRST_WARP, OPS, affine, posterize_mask
from fastssl.pipelines.policy import Crop, Plan, Policy
from fastssl.runtime.hardware import host_threads, to_device

THREADED_PIXELS = 2**14  # decoding frees the interpreter, so images of more than this gain from threads
GROUP_PIXELS = 2**20  # a thread's share of the work
CACHED_PIXELS = 2**16  # so many, as floats, stay in a core's cache from one pass to the next
JPEG_START = b"\xff\xd8"


class TorchEngine(Engine):
    def __init__(self, policy: Policy, device: torch.device) -> None:
        super().__init__(policy, device)
        self._threads = host_threads(device)
        mean, std = (torch.tensor(values).repeat(policy.sides.width) for values in (policy.mean, policy.std))
        # Blocking copies, so that any stream may read them at once.
        self._scale, self._offset = (1 / (255 * std)).to(device), (-mean / std).to(device)
        self._fill = torch.tensor(CUTOUT_FILL, dtype=torch.uint8, device=device).view(3, 1, 1)

    def render(self, encoded: Sequence[bytes], plans: Sequence[Plan]) -> list[Tensor]:
        if all(plan.fixed_crop for plan in plans):
            crops = self.cut(encoded, [plans[0].crop]) * len(plans)
        else:
            # Random crops are made anew at every step, and need a GPU's speed. Fixed ones need to match an export's.
            nvjpeg = self.device.type == "cuda" and not torch.version.hip
            crops = self.cut(encoded, [plan.crop for plan in plans], nvjpeg)
        return [self.finish(one, plan) for one, plan in zip(crops, plans)]

    def cut(self, encoded: Sequence[bytes], crops: Sequence[Crop], nvjpeg: bool = False) -> list[Tensor]:
        """Decode each image once. For each crop, (n, 3, height, width) bytes on the device."""
        pixels = source_pixels(crops)
        boxes = [list(zip(*(part.tolist() for part in crop))) for crop in crops]
        threads = self._threads if not nvjpeg and pixels.mean() > THREADED_PIXELS else 1
        decode = self._decode_on_gpu if nvjpeg else _decode_on_host

        def cut_group(rows: np.ndarray) -> list[list[Tensor]]:
            images = decode([encoded[row] for row in rows])
            return [[self._crop(image, *view[row]) for view in boxes] for row, image in zip(rows, images)]

        groups = split_by_pixels(pixels, DECODED_PIXELS if nvjpeg else GROUP_PIXELS)
        own_threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                done = [views for group in (pool.map if threads > 1 else map)(cut_group, groups) for views in group]
        finally:
            if threads > 1:
                torch.set_num_threads(own_threads)
        return [to_device(_stacked(view), self.device) for view in zip(*done)]

    def finish(self, crops: Tensor, plan: Plan) -> Tensor:
        """All that follows the crop. `crops` is not changed."""
        return self._normalise(self._augment(crops, plan))

    def _decode_on_gpu(self, encoded: list[bytes]) -> list[Tensor]:
        jpegs = [_as_tensor(data) for data in encoded if data.startswith(JPEG_START)]
        # nvJPEG writes from a stream of its own, which waits for nothing, into memory that our queued kernels may read.
        torch.cuda.current_stream(self.device).synchronize()
        decoded = iter(decode_jpeg(jpegs, ImageReadMode.RGB, self.device) if jpegs else ())
        return [
            next(decoded) if data.startswith(JPEG_START) else to_device(_decode_on_host([data])[0], self.device)
            for data in encoded
        ]

    def _crop(self, image: Tensor, region: list[int], scaled: list[int], corner: list[int]) -> Tensor:
        (left, top, right, bottom), (width, height), (x, y) = region, scaled, corner
        sides = self.policy.sides
        if image.shape[1:] != (bottom - top, right - left):
            image = image[:, top:bottom, left:right]
        if image.shape[1:] != (height, width):
            # Only a dense batch of interleaved bytes takes the CPU's quick path.
            kept = _stacked([image]) if image.is_cpu else image[None].float()
            image = F.interpolate(kept, (height, width), mode=self.policy.augment.interpolation, antialias=True)[0]
        if (height, width) != sides:
            image = image[:, y : y + sides.height, x : x + sides.width]
        return image.round().clamp_(0, 255).byte() if image.is_floating_point() else image

    def _augment(self, crops: Tensor, plan: Plan) -> Tensor:
        if plan.shift is not None:
            images = self._shifted(crops, plan)
        elif plan.flip.any() or plan.ops.size or plan.cutout is not None:
            # The ops are faster on planes, and a view with none is faster left as it is.
            images = crops.clone(memory_format=torch.contiguous_format if plan.ops.size else torch.preserve_format)
            self._flip(images, np.flatnonzero(plan.flip))
        else:
            return crops
        for slot in range(plan.ops.shape[1]):
            images = self._apply(images, plan.ops[:, slot], plan.magnitudes[:, slot], plan.boxes[:, slot])
        return images if plan.cutout is None else self._erase(images, plan.cutout)

    def _shifted(self, crops: Tensor, plan: Plan) -> Tensor:
        """Flipped too, in the same pass."""
        assert plan.shift is not None
        x, y = (
            side - 1 - np.abs(side - 1 - np.abs(shift[:, None] + np.arange(side)))
            for shift, side in zip(plan.shift.T, self.policy.extent)
        )
        x[plan.flip] = self.policy.sides.width - 1 - x[plan.flip]
        return ops.take(crops, self._send(y * self.policy.sides.width)[:, :, None] + self._send(x)[:, None, :])

    def _flip(self, images: Tensor, rows: np.ndarray) -> None:
        if images.is_cpu:  # which flips one image quickly in either layout, and indexes slowly
            for row in rows.tolist():
                images[row : row + 1] = images[row : row + 1].flip(3)
        else:
            chosen = self._send(rows)
            images.index_copy_(0, chosen, images.index_select(0, chosen).flip(3))

    def _erase(self, images: Tensor, boxes: np.ndarray) -> Tensor:
        span = np.arange(max(self.policy.sides))
        inside = self._send(((boxes[:, :2, None] <= span) & (span < boxes[:, 2:, None])) * np.uint8(255))
        x, y = inside[:, 0, : images.shape[3]], inside[:, 1, : images.shape[2]]
        return images.bitwise_xor_((images ^ self._fill).bitwise_and_(y[:, None, :, None] & x[:, None, None, :]))

    def _apply(self, images: Tensor, drawn: np.ndarray, magnitudes: np.ndarray, boxes: np.ndarray) -> Tensor:
        """The rows are sorted by op and back. The plan is on the host, so that never waits for the device."""
        groups = np.minimum(drawn, FIRST_WARP)
        order = np.argsort(groups, kind="stable")
        ends = np.bincount(groups, minlength=FIRST_WARP + 1).cumsum().tolist()
        levels = np.where(drawn == OPS.index("posterize"), posterize_mask(magnitudes), magnitudes).astype(np.float32)
        there, back = self._send(np.stack([order, order.argsort()]))
        images, sent_levels = images.index_select(0, there), self._send(levels[order, None, None, None])
        for name, start, end in zip(OPS[1:], ends, ends[1:]):
            if start == end:
                continue
            rows, chosen, level = order[start:end], images[start:end], sent_levels[start:end]
            if name in ops.FILTERS:
                filtered = ops.FILTERS[name](chosen)
                chosen = filtered if (levels[rows] == 1).all() else ops.blend(chosen, filtered, level)
            elif name in ops.COLOUR_OPS:
                chosen = ops.COLOUR_OPS[name](chosen, level)
            elif name == "cutout":
                chosen = self._erase(chosen, boxes[rows])
            else:
                chosen = ops.warp(chosen, self._send(affine(drawn[rows], magnitudes[rows], *self.policy.extent)))
            images[start:end] = chosen
        return images.index_select(0, back)

    def _normalise(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        views = torch.empty(count, height, 3 * width, device=self.device)
        at_once = max(1, CACHED_PIXELS // (height * width)) if images.is_cpu else count
        for part, lines in zip(images.split(at_once), views.split(at_once)):
            pixels = part.permute(0, 2, 3, 1)
            if not pixels.is_contiguous():  # stacking the planes is faster than a copy that permutes them
                pixels = torch.stack(part.unbind(1), dim=3)
            lines.copy_(pixels.flatten(2)).mul_(self._scale).add_(self._offset)
        return views.unflatten(2, (-1, 3)).permute(0, 3, 1, 2)

    def _send(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)


def _stacked(crops: Sequence[Tensor]) -> Tensor:
    """With their colours interleaved, as a decoder gives them."""
    return torch.stack([crop.permute(1, 2, 0) for crop in crops]).permute(0, 3, 1, 2)


def _decode_on_host(encoded: list[bytes]) -> list[Tensor]:
    return [torch.from_numpy(np.atleast_3d(_decode(data))).permute(2, 0, 1).expand(3, -1, -1) for data in encoded]


def _decode(data: bytes) -> np.ndarray:
    if data.startswith(JPEG_START):
        return imagecodecs.jpeg_decode(data, outcolorspace="RGB")
    return imagecodecs.png_decode(data) if data.startswith(PNG_START) else imagecodecs.webp_decode(data, hasalpha=False)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
