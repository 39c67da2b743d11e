"""The process of one rank, as `start_ranks` starts it."""

import ctypes
import gc
import os
import pickle
import pkgutil
import platform
import re
import signal
import sys
import traceback
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any

from odc.errors import OdcError
from tools.bench.machine import Machine, Mode, write_json

_PR_SET_PDEATHSIG = 1
_SLICED_MEMORY = 0.88  # The rest is for contexts and windows.


def main(folder: Path, rank: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    machine, function, settings = pickle.loads((folder / "job").read_bytes())
    # Before torch is imported, so that every thread inherits it.
    os.sched_setaffinity(0, [machine.cores[rank]] if machine.mode is Mode.cpu else machine.cores)
    if machine.mode is Mode.slices:
        _attach_to_mps()

    import torch
    import torch.distributed as dist

    from odc.launch.world import World

    run, timeout = pkgutil.resolve_name(function), timedelta(seconds=machine.timeout_s)
    gc.freeze()  # As `odc train` does, so that no collection walks all that has been imported.
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=machine.ranks, rank=rank)
    world = World.form(machine.device_type, machine.timeout_s)
    if machine.mode is Mode.slices:
        # Or what one rank's allocator keeps in its cache could starve another.
        torch.cuda.set_per_process_memory_fraction(_SLICED_MEMORY / machine.ranks)
    devices = world.group.exchange(_device(machine))
    for number, result in enumerate(chain([devices], run(world, settings, folder))):
        if rank == 0:
            write_json(folder / f"result-{number}", result)
    dist.barrier()


def _attach_to_mps() -> None:
    """Clients that leave this to torch often fail to attach."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if status := cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise OdcError(f"Cannot attach to MPS: CUDA error {status}.")


def _device(machine: Machine) -> dict[str, Any]:
    import torch

    if machine.mode is Mode.cpu:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return {"name": model[1] if model else platform.machine(), "torch": torch.__version__}
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {"name": properties.name, "sms": properties.multi_processor_count, "torch": torch.__version__}


if __name__ == "__main__":
    # Never a normal exit, which is slow, and after a failure could wait for ranks that will not come.
    try:
        main(Path(sys.argv[1]), int(sys.argv[2]))
    except BaseException:
        print(f"Rank {sys.argv[2]} failed:", traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
