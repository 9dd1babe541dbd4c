"""Fast semi-supervised image classification."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
_HOMES = {
    "UserError": "errors",
    "Model": "tools.assembly.model",
    "report": "tools.report",
    "tune_process": "runtime.allocator",
}
__all__ = [
    "Model",
    "UserError",
    "compare",
    "embed",
    "evaluate",
    "export",
    "label",
    "load",
    "loader",
    "pack",
    "predict",
    "report",
    "train",
    "tune_process",
]

if TYPE_CHECKING:
    from fastssl.errors import UserError
    from fastssl.runtime.allocator import tune_process
    from fastssl.tools.api.compare import compare
    from fastssl.tools.api.embed import embed
    from fastssl.tools.api.evaluate import evaluate
    from fastssl.tools.api.export import export
    from fastssl.tools.api.label import label
    from fastssl.tools.api.load import load
    from fastssl.tools.api.loader import loader
    from fastssl.tools.api.pack import pack
    from fastssl.tools.api.predict import predict
    from fastssl.tools.api.train import train
    from fastssl.tools.assembly.model import Model
    from fastssl.tools.report import report
else:

    def __getattr__(name: str) -> Any:
        # Lazy, so that `--help` and pack's workers never import torch.
        if name not in __all__:
            raise AttributeError(f"module 'fastssl' has no attribute {name!r}")
        home = _HOMES.get(name, f"tools.api.{name}")
        return getattr(import_module(f"fastssl.{home}"), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *globals()})
