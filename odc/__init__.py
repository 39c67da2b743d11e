"""On-Demand Communication: sharded data-parallel training whose ranks meet once a step."""

import importlib
from typing import TYPE_CHECKING, Any

from odc.errors import CommError, OdcError, UsageError

if TYPE_CHECKING:
    from odc.schedule import Scheduler
    from odc.sharding import Engine, attach

__all__ = ["CommError", "Engine", "OdcError", "Scheduler", "UsageError", "attach"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `odc.balance` and `odc --help` never import torch.
    if package := {"Engine": "sharding", "attach": "sharding", "Scheduler": "schedule"}.get(name):
        return getattr(importlib.import_module(f"odc.{package}"), name)
    raise AttributeError(f"module 'odc' has no attribute {name!r}")
