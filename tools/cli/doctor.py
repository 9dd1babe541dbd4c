"""`doctor`: try each part on this machine. It names a fix only where it has found the cause."""

import platform
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Literal

from fastssl.errors import UserError

if TYPE_CHECKING:  # whether torch loads is one of the checks
    import torch

DALI_BUILDS = ["nvidia-dali-cuda130", "nvidia-dali-cuda120"]
PACKAGES = ["fastssl", "torch", "torchvision", "timm", "accelerate", "numpy", "pillow", *DALI_BUILDS]


def doctor() -> bool:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    versions = {name: metadata.version(name) for name in PACKAGES if any(metadata.distributions(name=name))}
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if not _check("imports", _imports):
        return False

    from fastssl.pipelines.engines import why_no_dali
    from fastssl.runtime.hardware import choose_device, choose_precision, describe

    device = choose_device()
    print(f"Device: {device} ({describe(device)}), precision {choose_precision('auto', device)}")
    passed = [_check("GPU", partial(_gpu, device)), _check("torch engine", partial(_engine, "torch", device))]
    if all(build in versions for build in DALI_BUILDS):
        passed.append(_check("dali engine", _two_dalis))
    elif obstacle := why_no_dali(device):
        print(f"--   dali engine: {obstacle}. The torch engine takes its place.")
    else:
        passed.append(_check("dali engine", partial(_engine, "dali", device)))
    if device.type == "cuda":
        passed.append(_check("compiler", partial(_compiler, device)))
    return all(passed)


def _check(name: str, trial: Callable[[], str]) -> bool:
    """A trial that knows what is wrong raises a UserError, which holds the fix."""
    try:
        print(f"ok   {name}: {trial()}")
        return True
    except UserError as error:
        print(f"FAIL {name}: {error}")
    except Exception as error:  # whatever it is, it is the finding
        print(f"FAIL {name}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
        print("     The cause is not known. Please report this output.")
    return False


def _imports() -> str:
    try:
        import fastssl.tools.api.train  # noqa: F401
    except ModuleNotFoundError as error:
        raise UserError(f"{error.name} is missing or too old. In the fastssl checkout, run pip install .") from error
    except RuntimeError as error:
        if "operator torchvision::" not in str(error):
            raise
        raise UserError("torchvision was built for another torch. Install the two together.") from error
    return "torch, torchvision, timm and accelerate load"


def _gpu(device: "torch.device") -> str:
    import torch

    from fastssl.runtime.hardware import why_unusable

    if device.type == "cuda":
        return "in use"
    if torch.cuda.is_available():
        card, builds = "sm_{}{}".format(*torch.cuda.get_device_capability()), torch.cuda.get_arch_list()
        if card not in builds:
            raise UserError(f"The card is {card}, and this torch is built for {', '.join(builds)}. Install another.")
        raise RuntimeError(why_unusable(torch.device("cuda", 0)))
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        return "none, so training runs on the CPU"
    if not torch.version.cuda:
        raise UserError("There is a GPU, but this torch is built without CUDA. Install a CUDA build.")
    torch.cuda.init()  # its error says why
    raise RuntimeError("the driver lists a GPU, but torch finds none")


def _two_dalis() -> str:
    builds = "{} or, for drivers before 580, {}".format(*DALI_BUILDS)
    raise UserError(f"Two builds of DALI have overwritten each other. Remove both, then install {builds}.")


def _engine(name: Literal["dali", "torch"], device: "torch.device") -> str:
    from fastssl.pipelines.engines import EngineChoice
    from fastssl.pipelines.policy import Augment, Policy
    from fastssl.pipelines.selfcheck import MEAN_DIFFERENCE, largest_gap

    mean, std = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
    policies = [Policy(Augment(), 32, mean, std), Policy(Augment(style="crop"), 96, mean, std)]
    gap = max(largest_gap(EngineChoice(name, device).make(policy)) for policy in policies)
    if gap > MEAN_DIFFERENCE:
        raise RuntimeError(f"a view is {gap:.1f} levels from Pillow's on average")
    return f"every op agrees with Pillow, within {gap:.2f} of 255 levels on average"


def _compiler(device: "torch.device") -> str:
    import torch

    from fastssl.runtime.hardware import why_no_compiler

    if obstacle := why_no_compiler(device):
        raise UserError(f"Steps are not compiled, because {obstacle}. Install it.")
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device)).cpu()
    return "torch.compile works"
