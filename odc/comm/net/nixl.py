"""The NIXL backend: UCX over RDMA where there is a card, else over TCP."""

import base64
import ctypes
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from odc.comm.group import Group
from odc.comm.net.backend import OVER_TCP, Backend, Job, Region, environment_defaults
from odc.comm.net.interface import LOOPBACK, Interface
from odc.errors import CommError, UsageError

_PROGRESS_SLEEP_US = 100_000  # Traffic wakes NIXL's thread at once. At 0 it would spin.


def load() -> Any:
    """NIXL's bindings. Its Python wrapper cannot let the progress thread sleep."""
    try:
        with environment_defaults(_settings()):
            import nixl
    except ImportError as error:
        raise UsageError(
            f"The transport 'nixl' needs NIXL ({error}): pip install 'odc-train[nixl]'"
        ) from None
    # The wheel has its own libibverbs and libnl. Bound to the system's, as they would be once Open MPI has
    # loaded those, they crash the process as it exits.
    package = Path(nixl._bindings.__file__).parent
    for library in package.with_suffix(".libs").glob("libibverbs-*"):
        ctypes.CDLL(str(library), os.RTLD_DEEPBIND)
    return nixl._bindings


def _settings() -> dict[str, str]:
    settings = {"NIXL_LOG_LEVEL": "FATAL"}  # What it would log, it also raises.
    if not Path("/sys/module/efa").exists():
        # The wheel's module for AWS's EFA loads the system's libibverbs beside its own, and exit crashes.
        settings["UCX_MODULES"] = "^efa"
    return settings


def rdma_ports(root: Path = Path("/")) -> list[str]:
    """The active RDMA ports that this process can open, as UCX names them."""
    if not (root / "dev/infiniband").is_dir():  # A container sees its host's cards in /sys regardless.
        return []
    states = sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    return [f"{s.parents[2].name}:{s.parent.name}" for s in states if s.read_text().split()[-1] == "ACTIVE"]


class NixlBackend(Backend):
    def __init__(
        self, group: Group, peers: Sequence[int], interface: Interface, staging: bool | None
    ) -> None:
        self.group = group
        self.peers = peers
        self.nixl = load()
        ports = [] if interface == LOOPBACK else rdma_ports()
        if chosen := os.environ.get("UCX_NET_DEVICES"):
            ports = [port for port in ports if chosen == "all" or port in chosen.split(",")]
        rdma = all(group.exchange(bool(ports)))
        # Given the cards alone, UCX fails where it would otherwise fall back to TCP in silence.
        devices = chosen or (",".join(ports) if rdma else interface.name)
        self.description = f"nixl {'over RDMA' if rdma else OVER_TCP} ({devices})"
        # Over TCP, a read of GPU memory stalls while its owner computes.
        self.direct = (rdma or group.device.type == "cpu") if staging is None else not staging
        self.names = group.exchange(f"odc-{secrets.token_hex(8)}")
        self._regions: list[_NixlRegion] = []
        config = self.nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_SLEEP_US
        config.useListenThread = False
        config.syncMode = self.nixl.NIXL_THREAD_SYNC_STRICT
        with group.together(), environment_defaults(_settings() | {"UCX_NET_DEVICES": devices}):
            try:
                self.agent = self.nixl.nixlAgent(self.names[group.rank], config)
                self.agent.createBackend("UCX", {})
            except Exception as error:  # NIXL's errors have no common base.
                raise CommError(f"NIXL cannot start on {devices}: {error}.") from None

    def allocate(self, nbytes: int) -> Region:
        return self.expose(torch.zeros(nbytes, dtype=torch.uint8))

    def expose(self, memory: torch.Tensor) -> Region:
        self._regions.append(_NixlRegion(self, memory))
        return self._regions[-1]

    def close(self) -> None:
        # The agent goes first, and with it all access to the regions' memory.
        del self.agent
        self._regions.clear()


class _NixlRegion(Region):
    def __init__(self, backend: NixlBackend, memory: torch.Tensor) -> None:
        self.local = memory
        self._backend = backend
        group, agent = backend.group, backend.agent
        self._kind = backend.nixl.VRAM_SEG if memory.is_cuda else backend.nixl.DRAM_SEG
        self._device, keys = memory.device.index or 0, b""
        with group.together():
            if memory.nbytes:
                span = backend.nixl.nixlRegDList(
                    self._kind, [(memory.data_ptr(), memory.nbytes, self._device, "")]
                )
                try:
                    agent.registerMem(span)
                    keys = agent.getLocalPartialMD(span, True)
                except Exception as error:
                    hint = " Set the transport's `staging` to true." * memory.is_cuda
                    raise CommError(f"NIXL cannot register {memory.nbytes:,} bytes: {error}.{hint}") from None
        self._cards = group.exchange([memory.data_ptr(), self._device, base64.b64encode(keys).decode()])
        with group.together():
            for peer in backend.peers:
                try:
                    if keys := base64.b64decode(self._cards[peer][2]):
                        agent.loadRemoteMD(keys)
                except Exception as error:
                    raise CommError(
                        f"Rank {group.members[group.rank]} cannot reach rank {group.members[peer]} by "
                        f"{backend.description}: {error}. UCX_NET_DEVICES chooses other devices."
                    ) from None

    def read(self, out: torch.Tensor, owner: int, offset: int) -> Job:
        return self._transfer(self._backend.nixl.NIXL_READ, out, owner, offset)

    def write(self, values: torch.Tensor, owner: int, offset: int) -> Job:
        return self._transfer(self._backend.nixl.NIXL_WRITE, values, owner, offset)

    def _transfer(self, operation: Any, data: torch.Tensor, owner: int, offset: int) -> Job:
        nixl, agent = self._backend.nixl, self._backend.agent
        address, device, _ = self._cards[owner]
        ours = nixl.nixlXferDList(self._kind, [(data.data_ptr(), data.nbytes, self._device)])
        theirs = nixl.nixlXferDList(self._kind, [(address + offset, data.nbytes, device)])
        try:
            request = agent.createXferReq(operation, ours, theirs, self._backend.names[owner])
            status = agent.postXferReq(request)
            while status == nixl.NIXL_IN_PROG:
                yield
                status = agent.getXferStatus(request)
            agent.releaseXferReq(request)
        except Exception as error:
            raise CommError(f"NIXL lost rank {self._backend.group.members[owner]} ({error}).") from None
