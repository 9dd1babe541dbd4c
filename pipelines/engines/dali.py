"""The DALI engine: one graph, for the GPU and the CPU alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, pipeline_def, types
from torch import Tensor

from fastssl.pipelines.engines import Engine, pieces
from fastssl.pipelines.policy import CUTOUT_FILL, FIRST_WARP, LUMA, OPS, SMOOTH, Plan, Policy, affine, posterize_mask
from fastssl.runtime.hardware import synchronize

Node = Any  # a value in DALI's graph
AUTOCONTRAST, EQUALIZE, BRIGHTNESS, COLOR, CONTRAST, SHARPNESS, POSTERIZE, SOLARIZE = map(
    OPS.index, ["autocontrast", "equalize", "brightness", "color", "contrast", "sharpness", "posterize", "solarize"]
)
SPACE = (0, 1)  # the axes of an image but its channels


class DaliEngine(Engine):
    def __init__(self, policy: Policy, device: torch.device) -> None:
        super().__init__(policy, device)
        self._pipelines: dict[tuple[int | None, ...], Pipeline] = {}

    def render(self, ids: np.ndarray, encoded: Mapping[int, bytes], plans: Sequence[Plan]) -> list[Tensor]:
        runs = pieces(np.max([plan.region[:, 2:] for plan in plans], axis=0).prod(axis=1))
        views = [self._run(ids[rows], encoded, [plan.rows(rows) for plan in plans]) for rows in runs]
        if len(views) == 1:
            return views[0]
        joined = [torch.cat(parts) for parts in zip(*views)]
        synchronize(self.device)  # DALI may reuse the pieces' memory as soon as they are let go
        return joined

    def _run(self, ids: np.ndarray, encoded: Mapping[int, bytes], plans: Sequence[Plan]) -> list[Tensor]:
        inputs: dict[str, Any] = {"encoded": [np.frombuffer(encoded[i], np.uint8) for i in ids.tolist()]}
        for view, plan in enumerate(plans):
            inputs |= {f"{name}_{view}": np.ascontiguousarray(v) for name, v in _inputs(plan, self.policy).items()}
        shape = tuple(plan.ops.shape[1] if _is_strong(plan) else None for plan in plans)
        on_gpu = self.device.type == "cuda"
        if shape not in self._pipelines or self._pipelines[shape].max_batch_size < len(ids):
            self._pipelines[shape] = build(self.policy, shape, len(ids), on_gpu, self.device.index if on_gpu else None)
        outputs = self._pipelines[shape].run(torch.cuda.current_stream(self.device) if on_gpu else None, **inputs)
        return [torch.from_dlpack(output.as_tensor()).permute(0, 3, 1, 2) for output in outputs]


def build(policy: Policy, shape: Sequence[int | None], batch: int, on_gpu: bool, device_id: int | None) -> Pipeline:
    """`shape` has an entry for each view: its number of ops, or None where it is not a strong view."""
    # The loader reads ahead, so DALI need not.
    return _graph(
        policy, shape, on_gpu,
        batch_size=batch, num_threads=torch.get_num_threads(), device_id=device_id, prefetch_queue_depth=1,
    )  # fmt: skip


def _is_strong(plan: Plan) -> bool:
    return bool(plan.ops.shape[1] or plan.cutout.any())


def _inputs(plan: Plan, policy: Policy) -> dict[str, np.ndarray]:
    """The plan as DALI's operators take it: rows before columns, and one resampling for crop, resize and flip."""
    origin = plan.region[:, :2]
    step = (plan.region[:, 2:] - origin) / plan.scaled
    start, end = origin + plan.corner * step, origin + (plan.corner + policy.size) * step
    start[plan.flip, 0], end[plan.flip, 0] = end[plan.flip, 0], start[plan.flip, 0]
    inputs = {"start": start[:, ::-1].astype(np.float32), "end": end[:, ::-1].astype(np.float32)}
    if policy.augment.style == "shift":
        inputs["shift"] = plan.shift[:, ::-1].astype(np.int32)
    if _is_strong(plan):
        inputs["cutout_at"] = plan.cutout[:, 1::-1].astype(np.float32)
        inputs["cutout_size"] = (plan.cutout[:, 2:] - plan.cutout[:, :2])[:, ::-1].astype(np.float32)
    for slot, (ops, magnitudes) in enumerate(zip(plan.ops.T, plan.magnitudes.T)):
        inputs[f"op{slot}"] = ops.astype(np.int32)
        inputs[f"matrix{slot}"] = affine(ops, magnitudes, policy.size)
        inputs[f"level{slot}"] = np.where(ops == POSTERIZE, posterize_mask(magnitudes), magnitudes).astype(np.float32)
    return inputs


@pipeline_def(enable_conditionals=True)
def _graph(policy: Policy, shape: Sequence[int | None], on_gpu: bool) -> tuple[Node, ...]:
    encoded = fn.external_source(name="encoded", dtype=types.UINT8)
    device = "mixed" if on_gpu else "cpu"
    image = fn.decoders.image(encoded, device=device, output_type=types.RGB, adjust_orientation=False)
    return tuple([_view(image, policy, view, slots) for view, slots in enumerate(shape)])


def _view(image: Node, policy: Policy, view: int, slots: int | None) -> Node:
    def given(name: str) -> Node:
        return fn.external_source(name=f"{name}_{view}")

    square = [policy.size, policy.size]
    image = fn.resize(image, size=square, roi_start=given("start"), roi_end=given("end"), antialias=True)
    if policy.augment.style == "shift":
        image = fn.slice(image, start=given("shift"), shape=square, axes=SPACE, out_of_bounds_policy="reflect_101")
    if slots is not None:
        for slot in range(slots):
            image = _apply(image, given(f"op{slot}"), given(f"level{slot}"), given(f"matrix{slot}"), policy.size)
        image = fn.erase(
            image, anchor=given("cutout_at"), shape=given("cutout_size"), axes=SPACE, fill_value=CUTOUT_FILL
        )
    # Given for a whole row of pixels, so that the CPU's inner loop is long enough to vectorise.
    mean, std = (np.tile(255 * np.array(part, np.float32), (1, policy.size, 1)) for part in (policy.mean, policy.std))
    return fn.normalize(image, mean=mean, stddev=std, axes=[0])


def _apply(image: Node, op: Node, level: Node, matrix: Node, size: int) -> Node:
    """DALI splits the batch at each branch, so an op runs only on the images that drew it."""
    if op >= FIRST_WARP:
        image = fn.warp_affine(image, matrix=matrix, interp_type=types.INTERP_NN, fill_value=0)
    elif op == BRIGHTNESS:
        image = fn.brightness(image, brightness=level)
    elif op == COLOR:
        image = fn.saturation(image, saturation=level)
    elif op == CONTRAST:
        grey = fn.reductions.sum(fn.reductions.mean(image, axes=SPACE) * np.array(LUMA, np.float32))
        image = fn.cast(image * level + grey * (1 - level), dtype=types.UINT8)
    elif op == SHARPNESS:
        kernel = level * (np.float32(np.pad([[1]], 1)) - SMOOTH) + SMOOTH
        image = fn.filter(image, kernel.gpu() if image.device == "gpu" else kernel)
    elif op == POSTERIZE:
        image = image & fn.cast(level, dtype=types.UINT8)
    elif op == SOLARIZE:
        image = image ^ ((image >= level) * np.uint8(255))
    elif op == AUTOCONTRAST:
        image = _autocontrast(image)
    elif op == EQUALIZE:
        image = _equalize(image, size)
    return image


def _autocontrast(image: Node) -> Node:
    low = fn.reductions.min(image, axes=SPACE, keep_dims=True)
    span = fn.cast(fn.reductions.max(image, axes=SPACE, keep_dims=True) - low, dtype=types.FLOAT)
    varies = span > 0
    return fn.cast((image - low * varies) * (varies * (255 / math.max(span, 1.0) - 1) + 1), dtype=types.UINT8)


def _equalize(image: Node, size: int) -> Node:
    """DALI counts from the darkest value and Pillow from the brightest, so Pillow's result is DALI's on the negative.

    Pillow also rounds its step down to whole pixels, which stretches small images and leaves tiny ones alone.
    """
    white = np.uint8(255)
    ranks = fn.equalize(image ^ white) ^ white
    is_peak = fn.reinterpret(image == fn.reductions.max(image, axes=SPACE, keep_dims=True), dtype=types.UINT8)
    step = (size * size - fn.reductions.sum(is_peak, axes=SPACE, keep_dims=True, dtype=types.FLOAT)) / 255
    whole = math.floor(step)
    return fn.cast(
        ranks * ((whole > 0) * step / math.max(whole, 1.0)) + image * (1.0 * (whole == 0)), dtype=types.UINT8
    )
