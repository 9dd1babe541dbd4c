"""Fast semi-supervised image classification."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["UserError", "compare", "evaluate", "export", "loader", "pack", "predict", "report", "train"]

if TYPE_CHECKING:
    from fastssl.errors import UserError
    from fastssl.tools.compare import compare
    from fastssl.tools.evaluate import evaluate
    from fastssl.tools.export import export
    from fastssl.tools.loader import loader
    from fastssl.tools.pack import pack
    from fastssl.tools.predict import predict
    from fastssl.tools.report import report
    from fastssl.tools.train import train
else:

    def __getattr__(name: str) -> Any:
        # Lazy, so that `--help` and pack's workers never import torch.
        if name not in __all__:
            raise AttributeError(f"module 'fastssl' has no attribute {name!r}")
        return getattr(import_module("fastssl.errors" if name == "UserError" else f"fastssl.tools.{name}"), name)
