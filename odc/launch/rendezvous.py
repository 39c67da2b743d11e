"""How the processes that `torchrun`, `mpirun` or `srun` has started find each other."""

import json
import os
import re
import socket
import zlib
from datetime import timedelta
from ipaddress import IPv4Address
from typing import Any

import torch.distributed as dist

from odc.comm.cuda import QUEUES_VARIABLE, queues_for
from odc.comm.net import interface, mpi
from odc.errors import CommError, OdcError, UsageError
from odc.launch.launchers import rank_and_size

TIMEOUT = timedelta(minutes=30)
LOOPBACK = interface.LOOPBACK.address
_REPORT_BYTES = 8192


def join(launcher: str) -> dist.Store:
    """Start the default process group, over gloo, and return the store through which its ranks met."""
    meet = {"torchrun": _meet_by_environment, "mpirun": _meet_by_mpi, "srun": _meet_by_slurm}[launcher]
    rank, size = rank_and_size(launcher, os.environ)
    # CUDA reads it once, when it starts, and under mpirun UCX may start CUDA as the ranks meet.
    os.environ.setdefault(QUEUES_VARIABLE, str(queues_for(size)))
    try:
        store = meet(rank, size)
        store = dist.PrefixStore(f"odc/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.set(f"host/{rank}", json.dumps(interface.host_report()))
        reports = [json.loads(each) for each in store.multi_get([f"host/{r}" for r in range(size)])]
        # Left alone, gloo listens where the host's name resolves to, which may be loopback or the internet.
        name = interface.job_interface(reports).name
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    except dist.DistError as error:
        raise CommError(f"The ranks that {launcher} started could not meet: {error}") from None
    return store


def serve_store(address: str, port: int = 0) -> dist.TCPStore:
    """A store that listens on `address` alone. By itself, TCPStore would listen on every interface."""
    try:
        listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise CommError(
            f"Cannot listen on {address}:{port}: {error}. Set MASTER_PORT to a free port."
        ) from None
    return store_on(listener)


def store_on(listener: socket.socket) -> dist.TCPStore:
    """A store that takes over a socket which is already listening."""
    address, port = listener.getsockname()
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _meet_by_environment(rank: int, size: int) -> dist.Store:
    env = os.environ
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(dist.rendezvous("env://", timeout=TIMEOUT))[0]
    address = env["MASTER_ADDR"]
    one_host = address in ("localhost", LOOPBACK) or env.get("LOCAL_WORLD_SIZE") == str(size)
    return _meet_at(address, int(env["MASTER_PORT"]), rank, one_host)


def _meet_by_mpi(rank: int, size: int) -> dist.Store:
    library = mpi.load()
    world = library.COMM_WORLD
    if world.size != size:
        raise UsageError(
            f"mpirun started {size} ranks, but mpi4py sees {world.size}: it has loaded another MPI "
            f"({library.get_vendor()[0]}). Use that library's own mpirun."
        )
    reports = _exchange_by_mpi(world, interface.host_report())
    served, port, failure = None, 0, None
    try:
        address = interface.job_interface(reports).address
        if rank == 0:
            served = serve_store(address)
            port = served.port
    except OdcError as error:  # Told to all, since a rank that left alone would wait in MPI_Finalize.
        address, failure = "", str(error)
    addresses, ports, failures = zip(*_exchange_by_mpi(world, [address, port, failure]), strict=True)
    world.Barrier()  # MPI makes no progress while gloo waits.
    if any(failures):
        raise UsageError(next(filter(None, failures)))
    return served or dist.TCPStore(addresses[0], ports[0], timeout=TIMEOUT)


def _exchange_by_mpi(world: Any, value: Any) -> list[Any]:
    """As JSON: mpi4py's lower-case calls would unpickle what they receive."""
    everyone = bytearray(_REPORT_BYTES * world.size)
    world.Allgather(json.dumps(value).encode().ljust(_REPORT_BYTES), everyone)
    return [json.loads(everyone[i : i + _REPORT_BYTES]) for i in range(0, len(everyone), _REPORT_BYTES)]


def _meet_by_slurm(rank: int, size: int) -> dist.Store:
    env = os.environ
    one_host = env.get("SLURM_STEP_NUM_NODES") == "1"
    address = LOOPBACK if one_host else env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    port = int(env.get("MASTER_PORT", 20_000 + zlib.crc32(step.encode()) % 10_000))
    return _meet_at(address, port, rank, one_host)


def _meet_at(address: str, port: int, rank: int, one_host: bool) -> dist.Store:
    if rank == 0 and not one_host and IPv4Address(interface.resolve(address) or 0).is_loopback:
        raise UsageError(
            f"On rank 0's host, {address} resolves to loopback, where no other host can reach it. "
            "Set MASTER_ADDR to that host's IP address."
        )
    return serve_store(address, port) if rank == 0 else dist.TCPStore(address, port, timeout=TIMEOUT)


def first_host(node_list: str) -> str:
    """Of a Slurm list such as "gpu[03-05,09],big1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]
