"""The DALI engine: one graph, for the GPU and the CPU alike."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia import dali
from nvidia.dali import Pipeline, fn, math, pipeline_def, types
from torch import Tensor

from fastssl.pipelines.engines.base import Engine, source_pixels, split_by_pixels
from fastssl.pipelines.operations import BLUR, CUTOUT_FILL, FIRST_WARP, LUMA, OPS, SMOOTH, affine, posterize_mask
from fastssl.pipelines.policy import Plan, Policy
from fastssl.runtime.hardware import host_threads

Node = Any  # a value in DALI's graph
SPACE = (0, 1)  # the axes of an image but its channels


class Layout(NamedTuple):
    """Which parts a view's plan has, and so which operators its graph has."""

    shift: bool
    ops: int
    cutout: bool


class DaliEngine(Engine):
    def __init__(self, policy: Policy, device: torch.device) -> None:
        super().__init__(policy, device)
        self._pipelines: dict[tuple[Layout, ...], Pipeline] = {}

    def render(self, encoded: Sequence[bytes], plans: Sequence[Plan]) -> list[Tensor]:
        # DALI's results are copied into torch's memory. Lent to torch, each would synchronise the whole device from a
        # thread of DALI's when it is freed, and break any graph capture under way.
        views = [torch.empty(len(encoded), *self.policy.sides, 3, device=self.device) for _ in plans]
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        for rows in split_by_pixels(source_pixels([plan.crop for plan in plans])):
            outputs = self._run([encoded[row] for row in rows], [plan.rows(rows) for plan in plans], stream)
            for output, view in zip(outputs, views):
                _copy(output, view[rows[0] : rows[-1] + 1], stream)
        return [view.permute(0, 3, 1, 2) for view in views]

    def _run(self, encoded: list[bytes], plans: Sequence[Plan], stream: torch.cuda.Stream | None) -> Sequence[Any]:
        inputs: dict[str, Any] = {"encoded": [np.frombuffer(data, np.uint8) for data in encoded]}
        for view, plan in enumerate(plans):
            inputs |= {f"{name}_{view}": np.ascontiguousarray(v) for name, v in _inputs(plan, self.policy).items()}
        layouts = tuple(Layout(plan.shift is not None, plan.ops.shape[1], plan.cutout is not None) for plan in plans)
        if layouts not in self._pipelines or self._pipelines[layouts].max_batch_size < len(encoded):
            self._pipelines[layouts] = build(self.policy, layouts, len(encoded), self.device)
        return self._pipelines[layouts].run(stream, **inputs)


def build(policy: Policy, layouts: Sequence[Layout], batch: int, device: torch.device) -> Pipeline:
    on_gpu = device.type == "cuda"
    return _graph(
        policy,
        layouts,
        on_gpu,
        batch_size=batch,
        num_threads=host_threads(device),
        device_id=device.index if on_gpu else None,
        prefetch_queue_depth=1,  # the loader reads ahead, so DALI need not
    )


def why_not_on_this_driver() -> str | None:
    """A build of DALI runs on any driver for its major version of CUDA, or a later one."""
    built, driver = int(str(dali.__cuda_version__)[:2]), dali.backend.GetCudaVersion() // 1000
    if driver >= built:
        return None
    advice = " (replace nvidia-dali-cuda130 with nvidia-dali-cuda120)" if driver == 12 else ""
    return f"This DALI needs CUDA {built}, and the driver has CUDA {driver}{advice}"


def _copy(output: Any, target: Tensor, stream: torch.cuda.Stream | None) -> None:
    """Returns when the copy is done, since DALI then takes its memory back."""
    assert output.dtype == types.FLOAT and output.shape() == [tuple(target.shape[1:])] * len(target)
    address = ctypes.c_void_p(target.data_ptr())
    if stream is None:
        output.copy_to_external(address)
    else:
        output.copy_to_external(address, ctypes.c_void_p(stream.cuda_stream), non_blocking=False)


def _inputs(plan: Plan, policy: Policy) -> dict[str, np.ndarray]:
    """The plan as DALI's operators take it: rows before columns, and one resampling for crop, resize and flip."""
    region, scaled, corner = plan.crop
    origin = region[:, :2]
    step = (region[:, 2:] - origin) / scaled
    start, end = origin + corner * step, origin + (corner + policy.extent) * step
    start[plan.flip, 0], end[plan.flip, 0] = end[plan.flip, 0], start[plan.flip, 0]
    inputs = {"start": start[:, ::-1].astype(np.float32), "end": end[:, ::-1].astype(np.float32)}
    if plan.shift is not None:
        inputs["shift"] = plan.shift[:, ::-1].astype(np.int32)
    if plan.cutout is not None:
        inputs |= _box("cutout", plan.cutout)
    for slot, (ops, magnitudes) in enumerate(zip(plan.ops.T, plan.magnitudes.T)):
        levels = np.where(ops == OPS.index("posterize"), posterize_mask(magnitudes), magnitudes)
        inputs[f"op{slot}"] = ops.astype(np.int32)
        inputs[f"level{slot}"] = levels.astype(np.float32)
        inputs[f"matrix{slot}"] = affine(ops, magnitudes, *policy.extent)
        if "cutout" in policy.augment.ops:
            inputs |= _box(f"box{slot}", plan.boxes[:, slot])
    return inputs


def _box(name: str, boxes: np.ndarray) -> dict[str, np.ndarray]:
    corner, extent = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    return {f"{name}_at": corner[:, ::-1].astype(np.float32), f"{name}_size": extent[:, ::-1].astype(np.float32)}


@pipeline_def(enable_conditionals=True)
def _graph(policy: Policy, layouts: Sequence[Layout], on_gpu: bool) -> tuple[Node, ...]:
    image = fn.decoders.image(
        fn.external_source(name="encoded", dtype=types.UINT8),
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,
        jpeg_fancy_upsampling=True,  # as libjpeg does; the GPU's default repeats each colour sample
    )
    return tuple([_view(image, policy, view, layout) for view, layout in enumerate(layouts)])


def _view(image: Node, policy: Policy, view: int, layout: Layout) -> Node:
    def given(name: str) -> Node:
        return fn.external_source(name=f"{name}_{view}")

    def erased(image: Node, box: str) -> Node:
        return fn.erase(
            image, anchor=given(f"{box}_at"), shape=given(f"{box}_size"), axes=SPACE, fill_value=CUTOUT_FILL
        )

    sides = list(policy.sides)
    kind = types.INTERP_CUBIC if policy.augment.interpolation == "bicubic" else types.INTERP_LINEAR
    image = fn.resize(
        image, size=sides, roi_start=given("start"), roi_end=given("end"), interp_type=kind, antialias=True
    )
    if layout.shift:
        image = fn.slice(image, start=given("shift"), shape=sides, axes=SPACE, out_of_bounds_policy="reflect_101")
    for slot in range(layout.ops):
        image = _apply(image, given(f"op{slot}"), given(f"level{slot}"), given(f"matrix{slot}"), policy)
        if "cutout" in policy.augment.ops:  # the box is empty where another op was drawn
            image = erased(image, f"box{slot}")
    if layout.cutout:
        image = erased(image, "cutout")
    # Given for a whole row of pixels, so that the CPU's inner loop is long enough to vectorise.
    mean, std = (np.tile(255 * np.array(part, np.float32), (1, sides[1], 1)) for part in (policy.mean, policy.std))
    return fn.normalize(image, mean=mean, stddev=std, axes=[0])


def _apply(image: Node, op: Node, level: Node, matrix: Node, policy: Policy) -> Node:
    """DALI splits the batch at each branch, so an op runs only on the images that drew it."""
    if op >= FIRST_WARP:
        image = fn.warp_affine(image, matrix=matrix, interp_type=types.INTERP_NN, fill_value=0)
    else:
        # Each branch takes time, drawn or not. One that reads `level` must stay, or DALI would drop that input.
        names = [name for name in COLOUR_OPS if name in (*policy.augment.all_ops, "brightness")]
        image = _first_of(names, image, op, level, policy)
    return image


def _first_of(names: list[str], image: Node, op: Node, level: Node, policy: Policy) -> Node:
    """A chain of branches, one for each name."""
    if names:
        if op == OPS.index(names[0]):
            image = COLOUR_OPS[names[0]](image, level, policy)
        else:
            image = _first_of(names[1:], image, op, level, policy)
    return image


def _filtered(image: Node, kernel: np.ndarray, share: Node) -> Node:
    unit = np.pad(np.ones((1, 1), np.float32), len(kernel) // 2)
    blended = share * (kernel - unit) + unit
    return fn.filter(image, blended.gpu() if image.device == "gpu" else blended)


def _blended(name: str, image: Node, changed: Node, share: Node, policy: Policy) -> Node:
    return changed if policy.augment.all_ranges[name] == (1, 1) else _bytes(image + share * (changed - 1.0 * image))


def _bytes(values: Node) -> Node:
    """On a CPU this is faster than `cast`."""
    return fn.brightness(values, dtype=types.UINT8)


def _contrast(image: Node, factor: Node) -> Node:
    grey = fn.reductions.sum(fn.reductions.mean(image, axes=SPACE) * np.array(LUMA, np.float32))
    if image.device == "cpu":  # an operator's named arguments cannot come from a GPU
        return fn.contrast(image, contrast=factor, contrast_center=grey)
    return _bytes(image * factor + grey * (1 - factor))


def _autocontrast(image: Node) -> Node:
    low = fn.reductions.min(image, axes=SPACE, keep_dims=True)
    span = fn.cast(fn.reductions.max(image, axes=SPACE, keep_dims=True) - low, dtype=types.FLOAT)
    varies = span > 0
    return _bytes((image - low * varies) * (varies * (255 / math.max(span, 1.0) - 1) + 1))


def _equalize(image: Node, pixels: int) -> Node:
    """DALI counts from the darkest value and Pillow from the brightest, so Pillow's result is DALI's on the negative.

    Pillow also rounds its step down to whole pixels, which stretches small images and leaves tiny ones alone.
    """
    white = np.uint8(255)
    ranks = fn.equalize(image ^ white) ^ white
    is_peak = fn.reinterpret(image == fn.reductions.max(image, axes=SPACE, keep_dims=True), dtype=types.UINT8)
    step = (pixels - fn.reductions.sum(is_peak, axes=SPACE, keep_dims=True, dtype=types.FLOAT)) / 255
    whole = math.floor(step)
    return _bytes(ranks * ((whole > 0) * step / math.max(whole, 1.0)) + image * (1.0 * (whole == 0)))


COLOUR_OPS: dict[str, Callable[[Node, Node, Policy], Node]] = {
    "autocontrast": lambda x, level, policy: _blended("autocontrast", x, _autocontrast(x), level, policy),
    "equalize": lambda x, level, policy: _blended("equalize", x, _equalize(x, policy.sides.pixels), level, policy),
    "invert": lambda x, level, _: fn.brightness(x, brightness=1 - 2 * level, brightness_shift=level),
    "blur": lambda x, level, _: _filtered(x, BLUR, level),
    "smooth": lambda x, level, _: _filtered(x, SMOOTH, level),
    "brightness": lambda x, level, _: fn.brightness(x, brightness=level),
    "color": lambda x, level, _: _bytes(fn.saturation(x, saturation=level, dtype=types.FLOAT)),
    "contrast": lambda x, level, _: _contrast(x, level),
    "sharpness": lambda x, level, _: _filtered(x, SMOOTH, 1 - level),
    "posterize": lambda x, level, _: x & fn.cast(level, dtype=types.UINT8),
    "solarize": lambda x, level, _: x ^ ((x >= level) * np.uint8(255)),
}
