"""The config's `launch` section, and how many local ranks it comes to. Neither needs PyTorch imported."""

import ctypes
import importlib.util
import runpy
from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from odc import limits
from odc.limits import check_limit

_CPU_RANKS = 2


@dataclass(frozen=True)
class LaunchOptions:
    """The config's `launch` section."""

    ranks: PositiveInt | None = None
    max_restarts: NonNegativeInt = 0

    def __post_init__(self) -> None:
        check_limit("launch.ranks", self.ranks, limits.MAX_LOCAL_RANKS)


def default_ranks(device: object) -> int:
    """For a value of `train.device`. The ranks refuse one that is wrong, or that asks for a missing GPU."""
    return (device != "cpu" and count_gpus()) or _CPU_RANKS


def count_gpus() -> int:
    """As `torch.cuda.device_count`. The driver, too, counts only what CUDA_VISIBLE_DEVICES shows."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None
    build = runpy.run_path(str(Path(str(spec.origin)).with_name("version.py")))
    if build.get("hip"):
        import torch

        return torch.cuda.device_count()
    if not build.get("cuda"):
        return 0
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
