"""`doctor`: try each part on this machine, and name the fix for what fails."""

import platform
import shutil
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np

from fastssl.pipelines.synthetic import encode, picture

PACKAGES = ["fastssl", "torch", "torchvision", "timm", "accelerate", "numpy", "pillow"]
DALI_BUILDS = ["nvidia-dali-cuda130", "nvidia-dali-cuda120"]
MEAN_DIFFERENCE = 3  # levels of 255; decoders and filters round differently, and a wrong op is off by tens


def doctor() -> bool:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {
        name: found[0].version for name in PACKAGES + DALI_BUILDS if (found := list(metadata.distributions(name=name)))
    }
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if not _check("imports", _imports, "Install torch and torchvision together, as a pair that matches."):
        return False

    from fastssl.pipelines.engines import why_no_dali
    from fastssl.runtime.hardware import choose_device, choose_precision, describe

    device = choose_device()
    print(f"Device: {device} ({describe(device)}), precision {choose_precision('auto', device)}")
    passed = [
        _check("GPU", partial(_gpu, device), "Install the torch build for your driver's CUDA version."),
        _check("torch engine", partial(_engine, "torch", device), "Reinstall torchvision to match torch."),
    ]
    if obstacle := why_no_dali(device):
        print(f"--   dali engine: {obstacle}. The torch engine takes its place.")
    else:
        fix = "Keep only {} or, for drivers before 580, only {}. Or use --engine torch.".format(*DALI_BUILDS)
        passed.append(_check("dali engine", partial(_engine, "dali", device), fix))
    if device.type == "cuda":
        passed.append(
            _check("compiler", partial(_compiler, device), "Install a C compiler, or train with compile=false.")
        )
    return all(passed)


def _check(name: str, trial: Callable[[], str], fix: str) -> bool:
    try:
        print(f"ok   {name}: {trial()}")
    except Exception as error:  # whatever it is, it is the finding
        print(f"FAIL {name}: {' '.join(str(error).split())[:400]}\n     Fix: {fix}")
        return False
    return True


def _imports() -> str:
    import fastssl.tools.api.train  # noqa: F401

    return "torch, torchvision, timm and accelerate load"


def _gpu(device: Any) -> str:
    if device.type != "cuda" and shutil.which("nvidia-smi"):
        raise RuntimeError("an NVIDIA driver is installed, but torch finds no GPU")
    return "in use" if device.type == "cuda" else "none, so training runs on the CPU"


def _engine(name: Any, device: Any) -> str:
    from fastssl.pipelines import reference
    from fastssl.pipelines.engines import make_engine
    from fastssl.pipelines.policy import OPS, Augment, Policy

    random, worst = np.random.default_rng(0), 0.0
    for augment, size, source in ((Augment(count=1), 32, (32, 32)), (Augment(style="crop", count=1), 96, (200, 150))):
        encoded = [encode(picture(random, source, grain=2), "JPEG" if op % 2 else "PNG") for op in range(len(OPS))]
        policy = Policy(augment, size, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
        draws = random.random((len(OPS), policy.draws))
        draws[:, 8] = (np.arange(len(OPS)) + 0.5) / len(OPS)  # one image for each op
        plans = [policy.plan(view, np.array([source] * len(OPS)), draws) for view in ("plain", "weak", "strong")]
        engine = make_engine(name, policy, device)
        for plan, view in zip(plans, engine.render(np.arange(len(OPS)), dict(enumerate(encoded)), plans)):
            gaps = np.abs(engine.pixels(view).astype(int) - reference.render(encoded, plan, size))
            worst = max(worst, gaps.mean(axis=(1, 2, 3)).max())
    if worst > MEAN_DIFFERENCE:
        raise RuntimeError(f"an image is {worst:.1f} levels from Pillow's on average")
    return f"every op agrees with Pillow, within {worst:.2f} of 255 levels on average"


def _compiler(device: Any) -> str:
    import torch

    torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device)).cpu()
    return "torch.compile works"
