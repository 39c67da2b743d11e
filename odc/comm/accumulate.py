"""Scatter-accumulate: sums that any rank adds to, whenever it likes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from odc.comm.transport import Connection
from odc.errors import UsageError
from odc.registry import Registry


class Sums(ABC):
    """`numel` fp32 or int64 sums on each rank, zero at first. One thread at a time adds and flushes.

    An owner may read or reset `local` after every rank has flushed and then passed a barrier, and
    until the next barrier.
    """

    def __init__(self, connection: Connection, numel: int, dtype: torch.dtype = torch.float32) -> None:
        self._connection = connection
        self._group = connection.group
        window = connection.window(dtype.itemsize * numel)
        self.local = window.local.view(dtype)
        self._add_bytes = window.add if dtype == torch.float32 else window.add_integers
        if dtype != torch.float32:
            # An empty add, so that a GPU builds its kernels now and not in a step.
            self._add(self.local[:0], self._group.rank, 0, 1.0)

    @abstractmethod
    def add(self, values: Mapping[int, torch.Tensor], start: int = 0, scale: float = 1.0) -> None:
        """Add `scale * values[owner]`, flat tensors of any float dtype, to each owner's sums from `start`.

        Integer sums take them as `Window.add_integers` does.
        """

    def scatter(self, rows: torch.Tensor, start: int = 0, scale: float = 1.0) -> None:
        """Add row r of `rows` to rank r's sums."""
        by_rank = rows.unbind()
        self.add({owner: by_rank[owner] for owner in [*self._group.peers, self._group.rank]}, start, scale)

    def scatter_lazily(
        self, rows: torch.Tensor, start: int = 0, scale: float = 1.0, least_gap_s: float = 0.0
    ) -> None:
        """As `scatter`, when much computation follows. A later add may then wait for this rank's GPU.

        It is a plain `scatter` if it comes less than `least_gap_s` after the add before it.
        """
        self.scatter(rows, start, scale)

    def serve(self) -> None:  # noqa: B027
        """Do now what peers are waiting for. It is never required, but can spare a switch of threads."""

    def flush(self) -> None:  # noqa: B027
        """Order all that this rank has added before what it issues next."""

    def close(self) -> None:  # noqa: B027
        """Stop serving peers."""

    def _add(self, values: torch.Tensor, owner: int, start: int, scale: float) -> None:
        self._add_bytes(values, owner, self.local.itemsize * start, scale)


class Accumulator(ABC):
    """A way to add into the memory of other ranks."""

    @abstractmethod
    def open(
        self, connection: Connection, numel: int, usual_numel: int, dtype: torch.dtype = torch.float32
    ) -> Sums:
        """Collective. `usual_numel`, the usual size of an add to one owner, is what sizes any staging."""


ACCUMULATORS: Registry[Accumulator] = Registry("accumulator", Accumulator)


@ACCUMULATORS.register("direct")
@dataclass(frozen=True)
class Direct(Accumulator):
    """The sender adds into the owner's mapped memory itself. On GPUs it needs native peer atomics."""

    def open(
        self, connection: Connection, numel: int, usual_numel: int, dtype: torch.dtype = torch.float32
    ) -> Sums:
        with connection.group.together():
            for peer in connection.group.peers:
                if not connection.can_add_to(peer):
                    raise UsageError(
                        f"The accumulator 'direct' needs atomic adds from rank {connection.group.rank} to "
                        f"rank {peer}, which their link lacks. Use 'daemon'."
                    )
        return DirectSums(connection, numel, dtype)


class DirectSums(Sums):
    def add(self, values: Mapping[int, torch.Tensor], start: int = 0, scale: float = 1.0) -> None:
        for owner, tensor in values.items():
            self._add(tensor, owner, start, scale)
