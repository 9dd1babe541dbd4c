"""`export`."""

from pathlib import Path

import safetensors.torch
import torch

from fastssl.networks.factory import MODULE
from fastssl.runs.checkpoints import on_host
from fastssl.runtime.files import PathLike, new_folder, write_atomic, write_json
from fastssl.runtime.process import as_guest
from fastssl.tools.api.load import load
from fastssl.tools.api.onnx_files import write_int8, write_onnx
from fastssl.tools.assembly.model import Model


def export(
    run: PathLike | Model, out: PathLike, *, onnx: bool = False, int8: bool = False, data: PathLike | None = None
) -> Path:
    """Write a new folder that `timm.create_model("local-dir:OUT", pretrained=True)` loads.

    `onnx` adds model.onnx, and `int8` also model.int8.onnx, fitted to and checked on the run's images, or on `data`.
    """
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
            "interpolation": policy.augment.interpolation,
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
        if onnx or int8:
            with as_guest(torch.device("cpu")):
                write_onnx(model, partial / "model.onnx")
                if int8:
                    write_int8(model, data, partial / "model.onnx", partial / "model.int8.onnx")
    return folder
