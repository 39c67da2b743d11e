"""The MPI backend: one window, from `Win.Allocate`, through which owners relay their memory.

That is the kind of window which every MPI serves well. And since a relay's target is the rank that
asked for it, and is waiting, nothing needs to drive MPI's progress while a rank computes or idles.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import torch

from odc.comm.group import Group
from odc.comm.net.backend import OVER_TCP, Backend, Job, Region, environment_defaults
from odc.comm.net.nixl import rdma_ports
from odc.errors import CommError, UsageError

INSTALL = "pip install 'odc-train[mpi]', and pip install mpich if this machine has no MPI of its own"
# The size of the job and of this host's part of it, under Open MPI and under MPICH.
_SIZES = (("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS"))
_SHM_MIB = 6  # For each rank. MPICH 5 takes 5.2.


def load() -> Any:
    """mpi4py's `MPI`, started so that it listens on as little as it can be told to."""
    if "mpi4py.MPI" not in sys.modules:
        check_shared_memory(os.environ)
    try:
        with environment_defaults(listening_settings(os.environ)):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"MPI needs mpi4py and an MPI library ({cause}): {INSTALL}") from None
    return MPI


def check_shared_memory(environment: Mapping[str, str]) -> None:
    """MPI maps /dev/shm as it starts, without reserving it, and dies of a bus error if it is too small."""
    ranks = next((int(environment[here]) for _, here in _SIZES if here in environment), 1)
    if os.path.isdir("/dev/shm"):
        # Neighbours may have taken their share of what is free already.
        total, _, free = shutil.disk_usage("/dev/shm")
        if total and (total < ranks * _SHM_MIB * 2**20 or free < _SHM_MIB * 2**20):
            raise UsageError(
                f"MPI needs {ranks * _SHM_MIB} MiB of /dev/shm for this host's {ranks} ranks, but it has "
                f"{free / 2**20:.1f} MiB free. Enlarge it (docker run --shm-size), or use torchrun."
            )


def listening_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """MPI opens its sockets as it starts, so only the launcher's variables can tell the job's interface."""
    if all(environment.get(whole) == environment.get(here) for whole, here in _SIZES):
        # Open MPI's TCP listens on every interface whatever it is told, and one host needs none.
        return {
            "UCX_NET_DEVICES": "lo",
            "FI_TCP_IFACE": "lo",
            "FI_SOCKETS_IFACE": "lo",
            "OMPI_MCA_btl": "^tcp",
        }
    if not (name := environment.get("GLOO_SOCKET_IFNAME", "").split(",")[0]):
        return {}
    return {
        "UCX_NET_DEVICES": ",".join([*rdma_ports(), name]),
        "FI_TCP_IFACE": name,
        "FI_SOCKETS_IFACE": name,
        "OMPI_MCA_btl_tcp_if_include": name,
    }


def check(group: Group) -> None:
    """Raise UsageError unless this rank can use MPI to reach a group of this size."""
    launched = any(name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"))
    launched &= "TORCHELASTIC_RUN_ID" not in os.environ  # `srun torchrun` gives all its ranks one identity.
    mpi = load() if launched or "mpi4py.MPI" in sys.modules else None
    if mpi is None or mpi.COMM_WORLD.size < group.size:
        raise UsageError(
            "The transport 'mpi' needs ranks that mpirun has started, and these are not. "
            "Start them with mpirun, or use 'nixl', which works under any launcher."
        )
    if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
        raise UsageError(
            "The transport 'mpi' needs MPI_THREAD_SERIALIZED or more: set mpi4py.rc.thread_level."
        )


class MpiBackend(Backend):
    def __init__(self, group: Group, one_host: bool) -> None:
        self._mpi = load()
        world = self._mpi.COMM_WORLD
        ranks = group.exchange(world.rank)
        if len(set(ranks)) < group.size:
            raise UsageError("The transport 'mpi' needs mpirun itself to start every rank, and none other.")
        # MPI does not say what it chose. Without a card, though, it can only be TCP.
        rdma = all(group.exchange(bool(rdma_ports())))
        link = "inside one host" if one_host else "with RDMA cards" if rdma else OVER_TCP
        self.description = f"mpi {link} ({self._mpi.get_vendor()[0]})"
        self._communicator = world.Create_group(world.group.Incl(ranks))
        self._windows: list[Any] = []

    def allocate(self, nbytes: int) -> Region:
        try:
            window = self._mpi.Win.Allocate(nbytes, comm=self._communicator)
        except self._mpi.Exception as error:
            raise CommError(
                f"MPI cannot make a window: {error}. Between hosts, Open MPI 4 needs "
                "`mpirun --mca osc pt2pt -x MPI4PY_RC_THREAD_LEVEL=serialized`."
            ) from None
        window.Lock_all(self._mpi.MODE_NOCHECK)
        self._windows.append(window)
        self._communicator.Barrier()  # A rank that went on to gloo now could leave a peer stuck in MPI.
        return _MpiRegion(window)

    def progress(self) -> None:
        self._communicator.Iprobe()

    def leave(self) -> Job:
        yield from _until(self._communicator.Ibarrier())  # Or Free would spin until the last rank came.
        for window in self._windows:
            window.Unlock_all()
            window.Free()
        self._communicator.Free()


class _MpiRegion(Region):
    def __init__(self, window: Any) -> None:
        self._window = window
        self.local = torch.frombuffer(window.tomemory(), dtype=torch.uint8)

    def read(self, out: torch.Tensor, owner: int, offset: int) -> Job:
        yield from _until(self._window.Rget(out.numpy(), owner, offset))

    def write(self, values: torch.Tensor, owner: int, offset: int) -> Job:
        yield from _until(self._window.Rput(values.numpy(), owner, offset))
        # Only Flush proves arrival, but it spins. A read behind the write waits most of that time out.
        yield from _until(self._window.Rget(bytearray(1), owner, offset))
        self._window.Flush(owner)


def _until(request: Any) -> Job:
    while not request.Test():
        yield
