"""Transports that reach other hosts: `nixl`, `mpi`, and `auto`, which mixes one of them with mapped memory.

connection.py sends each access near or far. Far data goes through transfers.py, and far signals,
counters and failures through mesh.py. nixl.py and mpi.py are the engines.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from odc.comm.group import Group
from odc.comm.hostmem import host_identity
from odc.comm.net import mpi, nixl
from odc.comm.net.backend import OVER_TCP, Backend
from odc.comm.net.connection import NetConnection
from odc.comm.net.interface import host_report, job_interface
from odc.comm.shm import ShmConnection
from odc.comm.transport import TRANSPORTS, Connection, Transport
from odc.errors import UsageError

_log = logging.getLogger("odc")


@dataclass(frozen=True)
class _Network(Transport):
    interface: str | None = None
    """Where to listen. By default loopback on one host, else gloo's, else the one that leads to rank 0."""
    chunk_bytes: int = 2**21
    """The size of the pieces in which data crosses the network, four at a time."""

    def __post_init__(self) -> None:
        if not 0 < self.chunk_bytes < 2**28:
            raise UsageError(f"A transport's chunk_bytes must be from 1 to 2^28, not {self.chunk_bytes}.")

    def _connect(
        self, group: Group, hosts: list[int], colors: Sequence[int], network: str, staging: bool | None = None
    ) -> NetConnection:
        """Ranks of one color map each other's memory."""
        reports = group.exchange(host_report())
        with group.together():
            interface = job_interface(reports, self.interface)

        def open_backend(peers: Sequence[int]) -> Backend:
            if network == "mpi":
                return mpi.MpiBackend(group, one_host=not any(hosts))
            return nixl.NixlBackend(group, peers, interface, staging)

        near = _mapped(group.split(colors))
        assert isinstance(near, ShmConnection)
        connection = NetConnection(group, near, interface, open_backend, self.chunk_bytes)
        connection.hosts = hosts
        return connection


@TRANSPORTS.register("auto")
@dataclass(frozen=True)
class Auto(_Network):
    """`shm` or `cuda-ipc` inside each host. Between hosts, `nixl` if it is installed, else `mpi`."""

    network: Literal["auto", "nixl", "mpi"] = "auto"
    staging: bool | None = None
    """The most bytes that one transfer carries, as for `nixl`."""

    def connect(self, group: Group) -> Connection:
        hosts = _find_hosts(group)
        if not any(hosts):
            return _logged(_mapped(group))
        connection = self._connect(group, hosts, hosts, self._choose(group), self.staging)
        inside, between = connection.near.description, connection.description
        connection.description = f"{inside} inside each of {max(hosts) + 1} hosts; between them {between}"
        return _logged(connection)

    def _choose(self, group: Group) -> str:
        refusals = []
        for network in ("nixl", "mpi") if self.network == "auto" else (self.network,):
            try:
                _check(group, network)
                return network
            except UsageError as error:
                refusals.append(f"\n- {error}")
        raise UsageError(
            "The ranks are on several hosts, and no transport connects them:" + "".join(refusals)
        )


@TRANSPORTS.register("nixl")
@dataclass(frozen=True)
class Nixl(_Network):
    """NIXL between all ranks, over RDMA or TCP, under any launcher."""

    staging: bool | None = None
    """Whether windows are relayed through host memory. By default those on GPUs are, unless there is RDMA."""

    def connect(self, group: Group) -> Connection:
        _check(group, "nixl")
        return _logged(self._connect(group, _find_hosts(group), range(group.size), "nixl", self.staging))


@TRANSPORTS.register("mpi")
@dataclass(frozen=True)
class Mpi(_Network):
    """MPI's one-sided windows between all ranks, under `mpirun`."""

    def connect(self, group: Group) -> Connection:
        _check(group, "mpi")
        return _logged(self._connect(group, _find_hosts(group), range(group.size), "mpi"))


def _check(group: Group, network: str) -> None:
    with group.together():
        if network == "mpi":
            mpi.check(group)
        else:
            nixl.load()


def _find_hosts(group: Group) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(host, len(numbers)) for host in group.exchange(host_identity())]


def _mapped(group: Group) -> Connection:
    return TRANSPORTS.create("cuda-ipc" if group.device.type == "cuda" else "shm").connect(group)


def _logged(connection: Connection) -> Connection:
    group, description = connection.group, connection.description
    if group.rank == 0:
        starves_gpus = group.device.type == "cuda" and any(connection.hosts) and OVER_TCP in description
        level = logging.WARNING if starves_gpus else logging.INFO
        _log.log(level, "%d ranks are connected by %s.", group.size, description)
    return connection
