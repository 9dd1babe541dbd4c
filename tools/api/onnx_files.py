"""A run as ONNX files that carry all that their use needs."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastssl.errors import UserError, import_extra
from fastssl.pipelines.renderer import Renderer
from fastssl.runtime.console import say
from fastssl.runtime.files import PathLike, writing
from fastssl.tools.assembly.model import Model

TOLERANCE = 1e-3  # on probabilities, and on distances
FITTING_IMAGES, CHECKING_IMAGES = 128, 512
RANGE_IMAGES = 2  # the range of an activation is the mean of those of so many images
LEAST_AGREEMENT = 0.9  # of int8's answers with float32's


class Portable(nn.Module):
    """The logits and, where the run has a boundary, the distance from the known classes."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.student, self.boundary = copy.deepcopy((model.student, model.triage.boundary))
        self.names = ["logits", "distance"] if self.boundary else ["logits"]
        self.cpu().eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if not self.boundary:
            return (self.student.network(images),)
        logits, features = self.student(images)
        return logits, self.boundary(features)


def write_onnx(model: Model, path: Path) -> None:
    import_extra("onnxscript", "onnx")
    portable, policy = Portable(model), model.settings.policy()
    images = torch.randn(5, 3, *policy.sides, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            portable,
            (images[:2],),
            input_names=["images"],
            output_names=portable.names,
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    card = {
        "classes": model.classes,
        "height": policy.sides.height,
        "width": policy.sides.width,
        "crop_mode": "squash" if policy.augment.whole else "center",
        "crop_share": policy.crop_share,
        "interpolation": policy.augment.interpolation,
        "mean": policy.mean,
        "std": policy.std,
        "pixel_scale": model.conversion.scale,
        "sure_from": model.triage.sure_from,
    }
    program.model.metadata_props["fastssl"] = json.dumps(card)
    with writing(path):
        program.save(path)
    with torch.no_grad():
        logits, *distances = portable(images)
    theirs, *their_distances = _run(_session(path), images)
    gaps = [theirs.softmax(dim=1) - logits.softmax(dim=1), *(a / b - 1 for a, b in zip(their_distances, distances))]
    if not (gap := max(float(one.abs().max()) for one in gaps)) <= TOLERANCE:
        raise UserError(f"The ONNX model's outputs differ from torch's by {gap:.2g}. Export without --onnx.")


def write_int8(model: Model, place: PathLike | None, source: Path, path: Path) -> None:
    """Convolutions get the ranges that real images give. A transformer's vary too much, and are found as it runs."""
    quantization, onnx = import_extra("onnxruntime.quantization", "onnx"), import_extra("onnx", "onnx")
    try:
        data = model.own_data() if place is None else model.open(place)
    except UserError as error:
        raise UserError(f"--int8 needs images like the run's. Give a folder of them with --data. {error}") from error
    ids = np.random.default_rng(0).permutation(len(data.index))
    fitting, checking = np.split(ids[: FITTING_IMAGES + CHECKING_IMAGES], [min(FITTING_IMAGES, (len(ids) + 1) // 2)])
    renderer = Renderer(data, model.engine, model.device)

    graph = onnx.load(source)
    boundary = [node.name for node in graph.graph.node if any("Boundary" in note.value for note in node.metadata_props)]
    # With all 8 bits in the weights, sums overflow on the many x86 CPUs that lack VNNI.
    options = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": boundary}
    del graph.graph.value_info[:]  # the quantiser transposes weights, and would stumble over their old shapes
    with _quietly(), writing(path):
        if _weights_in(model, nn.Conv2d) > _weights_in(model, nn.Linear):
            views = renderer.plain_views(fitting, "Fitting int8")
            feeds = ({"images": _array(few)} for view in views for few in view.split(RANGE_IMAGES))
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            options |= {
                "activation_type": quantization.QuantType.QUInt8,
                "op_types_to_quantize": ["Conv", "Add", "Relu", "Clip"],
                "extra_options": {"CalibMovingAverage": True},  # or one odd image would set each range
            }
            quantization.quantize_static(graph, path, reader, **options)
        else:
            quantization.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], **options)
    _check_agreement(source, path, renderer.plain_views(checking if len(checking) else fitting, "Checking int8"))


def _check_agreement(source: Path, path: Path, views: Iterator[Tensor]) -> None:
    sessions, answers = (_session(source), _session(path)), []
    for view in views:
        answers.append(torch.stack([_answers(*_run(session, view)) for session in sessions]))
    exact, small = torch.cat(answers, dim=1)
    agreement = (exact == small).float().mean().item()
    found = f"The int8 model gives the same label, or unknown, on {agreement:.1%} of {len(exact):,} images"
    if agreement < LEAST_AGREEMENT:
        raise UserError(f"{found}, which is too few. Export without --int8, or distill into another model.")
    say(f"{found}, and takes {path.stat().st_size / 1e6:.1f} MB.")


def _answers(logits: Tensor, distances: Tensor | None = None) -> Tensor:
    """Each image's class, or -1 for unknown."""
    return logits.argmax(dim=1) if distances is None else logits.argmax(dim=1).masked_fill(distances > 1, -1)


def _weights_in(model: Model, kind: type[nn.Conv2d | nn.Linear]) -> int:
    return sum(layer.weight.numel() for layer in model.network.modules() if isinstance(layer, kind))


def _session(path: Path) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run(session: Any, images: Tensor) -> list[Tensor]:
    return [torch.from_numpy(output) for output in session.run(None, {"images": _array(images)})]


def _array(images: Tensor) -> np.ndarray:
    return images.cpu().contiguous().numpy()


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser gives its advice to the root logger, and would set that up for good."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
