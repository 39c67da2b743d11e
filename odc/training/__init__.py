"""The trainer behind `odc train`."""

import importlib
from typing import TYPE_CHECKING, Any

from odc.launch.signals import Stopped

if TYPE_CHECKING:
    from odc.training.callbacks import CALLBACKS, Callback, Request, Run
    from odc.training.config.tree import Config
    from odc.training.metrics import StepResult
    from odc.training.optimizers import OPTIMIZERS, Optimizer
    from odc.training.run import train

__all__ = [
    "CALLBACKS",
    "OPTIMIZERS",
    "Callback",
    "Config",
    "Optimizer",
    "Request",
    "Run",
    "StepResult",
    "Stopped",
    "train",
]

_MODULES = {
    **dict.fromkeys(["CALLBACKS", "Callback", "Request", "Run"], "callbacks"),
    **dict.fromkeys(["OPTIMIZERS", "Optimizer"], "optimizers"),
    "Config": "config.tree",
    "StepResult": "metrics",
    "train": "run",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `odc train` can speak before it imports PyTorch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
