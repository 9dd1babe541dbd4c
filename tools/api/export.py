"""`export`."""

import copy
import warnings
from pathlib import Path

import safetensors.torch
import torch

from fastssl.errors import UserError, import_extra
from fastssl.networks import Network
from fastssl.networks.factory import MODULE
from fastssl.runs.checkpoints import on_host
from fastssl.runtime.files import PathLike, new_folder, write_atomic, write_json, writing
from fastssl.runtime.process import as_guest
from fastssl.settings import Sides
from fastssl.tools.api.load import Model, load

ONNX_TOLERANCE = 1e-3  # on probabilities


def export(run: PathLike | Model, out: PathLike, *, onnx: bool = False) -> Path:
    """Write a new folder that `timm.create_model("local-dir:OUT", pretrained=True)` loads."""
    model = run if isinstance(run, Model) else load(run, engine="torch", device="cpu")
    policy, folder = model.settings.policy(), Path(out).expanduser()
    card = getattr(model.network, "pretrained_cfg", {})
    name = model.settings.model
    architecture = card.get("architecture", name) if name.startswith(MODULE) else name.partition(".")[0]
    config = {
        "architecture": architecture,
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "model_args": model.blueprint.options,
        "pixel_scale": model.conversion.scale,
        "pretrained_cfg": {
            "input_size": [3, *policy.sides],
            "fixed_input_size": card.get("fixed_input_size", False),
            "interpolation": "bilinear",
            "crop_pct": policy.crop_share,
            "crop_mode": "squash" if policy.augment.whole else "center",
            "mean": policy.mean,
            "std": policy.std,
            "num_classes": len(model.classes),
            "first_conv": card.get("first_conv"),
            "classifier": card.get("classifier"),
        },
    }
    with new_folder(folder) as partial:
        write_json(partial / "config.json", config)
        write_atomic(partial / "model.safetensors", safetensors.torch.save(on_host(model.network.state_dict())))
        if onnx:
            with as_guest(torch.device("cpu")):
                _write_onnx(copy.deepcopy(model.network).cpu(), policy.sides, partial / "model.onnx")
    return folder


def _write_onnx(network: Network, sides: Sides, path: Path) -> None:
    runtime, _ = import_extra("onnxruntime", "onnx"), import_extra("onnxscript", "onnx")
    images = torch.randn(5, 3, *sides, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.to(memory_format=torch.contiguous_format),  # type: ignore[call-overload]
            (images[:2],),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    with writing(path):
        program.save(path)
    (logits,) = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"images": images.numpy()})
    with torch.no_grad():
        gap = (torch.from_numpy(logits).softmax(dim=1) - network(images).softmax(dim=1)).abs().max()
    if not gap <= ONNX_TOLERANCE:
        raise UserError(f"The ONNX model's probabilities differ from torch's by {gap:.2g}. Export without --onnx.")
