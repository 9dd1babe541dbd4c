"""Weights to start from: a model on the hub, a folder in timm's format, one of our runs, or a file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import timm
from torch import Tensor

from fastssl.errors import UserError, first_line
from fastssl.recipes.files import Flat, as_flat, read_config
from fastssl.runs.folder import Run

HUB, FOLDER = "hf-hub:", "local-dir:"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
NOT_ARCHITECTURE = ("img_size", "num_classes")
SMALLEST_ADAPTABLE = 224  # a model trained on smaller images than this goes on at its own size


class Start(NamedTuple):
    state: dict[str, Tensor]
    classes: list[str] | None  # those of its head, if it names them


def with_origin(layer: Flat) -> Flat:
    """Settings that name a hub's model or a folder, with the architecture and the preprocessing found there."""
    model, weights = layer.get("model"), layer.get("weights")
    if isinstance(model, str) and model.startswith((HUB, FOLDER)):
        source = _canonical(model)
        wanted = source if layer.get("pretrained", True) else None
        return _settings_of(source) | {"weights": wanted} | {key: layer[key] for key in layer if key != "model"}
    if not isinstance(weights, str):
        return layer
    source = _canonical(weights)
    describes_itself = source.startswith(HUB) or Path(source).is_dir()
    return (_settings_of(source) if describes_itself and model is None else {}) | layer | {"weights": source}


def read_start(source: str) -> Start:
    if _is_run(source):
        run = Run(source)
        return Start(run.weights()[0], run.card()["classes"])
    if source.startswith(HUB) or Path(source).is_dir():
        path, classes = _file(source, *WEIGHT_FILES), _timm_config(source).get("label_names")
    elif not (path := Path(source)).is_file():
        raise UserError(f"No file or folder at {source}. Set weights to a checkpoint, an export or a run.")
    else:
        classes = None
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
    except Exception as error:  # each format's reader raises its own kinds
        raise UserError(f"{path} is damaged, or holds more than tensors. Save a plain state_dict.") from error
    if averaged := {key.removeprefix("ema."): value for key, value in state.items() if key.startswith("ema.")}:
        state = averaged  # one of our checkpoints
    return Start({key: value for key, value in state.items() if isinstance(value, Tensor)}, classes)


def _canonical(source: str) -> str:
    return source if source.startswith(HUB) else str(Path(source.removeprefix(FOLDER)).expanduser().resolve())


def _is_run(source: str) -> bool:
    return not source.startswith(HUB) and Run(source).card_path.is_file()


def _settings_of(source: str) -> Flat:
    if _is_run(source):
        Run(source).card()  # which refuses a newer format
        stored = read_config(Run(source).config_path)
        found = stored.model_dump(include={"model", "model_args", "mean", "std", "image_size"})
        return as_flat(found | {"pretrained": False})
    config = _timm_config(source)
    card = config.get("pretrained_cfg", config)
    arguments = {k: v for k, v in (config.get("model_args") or {}).items() if k not in NOT_ARCHITECTURE}
    found = {"model": config["architecture"], "model_args": arguments, "pretrained": False}
    found |= {key: card[key] for key in ("mean", "std") if key in card}
    if (side := card.get("input_size", [SMALLEST_ADAPTABLE])[-1]) < SMALLEST_ADAPTABLE:
        found["image_size"] = side
    return as_flat(found)


def _timm_config(source: str) -> dict[str, Any]:
    try:
        config = json.loads(_file(source, "config.json").read_bytes())
    except ValueError as error:
        raise UserError(f"The config.json of {source} is damaged ({error}).") from error
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise UserError(f"{source} is not in timm's format: its config.json names no architecture.")
    return config


def _file(source: str, *names: str) -> Path:
    """The first of these that the folder, or the hub's model, has."""
    from huggingface_hub import hf_hub_download

    cause = ""
    for name in names:
        if source.startswith(HUB):
            repository, _, revision = source.removeprefix(HUB).partition("@")
            try:
                return Path(hf_hub_download(repository, name, revision=revision or None))
            except Exception as error:  # the hub's client raises many kinds
                cause = cause or f" ({first_line(error)})"
        elif Path(source, name).is_file():
            return Path(source, name)
    raise UserError(f"Cannot find {names[0]} in {source}{cause}. Name a timm model, an export or a run.")
