"""The stores of the steps that are under way. Each is an ordinary one, and they share one set of inboxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from odc.comm import Accumulator, Connection, Sums
from odc.sharding.full import Full, FullStore
from odc.sharding.hybrid import Hybrid, form_groups
from odc.sharding.policy import Sharding, Store, UnitSize


@dataclass(frozen=True)
class OneOfSeveral(Sharding):
    """`inner`, for one of `count` stores."""

    inner: Full | Hybrid
    count: int

    def stays_in_hosts(self, ranks: int, ranks_per_host: int) -> bool:
        return self.inner.stays_in_hosts(ranks, ranks_per_host)

    def open(self, connection: Connection, accumulator: Accumulator, units: Sequence[UnitSize]) -> Store:
        if isinstance(self.inner, Full):
            return _FullStore(connection, accumulator, units, self.inner.host_cache_gib * 2**30 / self.count)
        if len(form_groups(connection.hosts, self.inner.group_size)) == 1:
            return _FullStore(connection, accumulator, units)
        return self.inner.open(connection, accumulator, units)


class _FullStore(FullStore):
    def gather(self, unit: int, out: torch.Tensor) -> None:
        """FSDP2 has filled this rank's row from newer weights, so that is fetched too, as under hybrid."""
        self._shards.gather(unit, out)
        self._sums.serve()


class SharedAccumulator(Accumulator):
    """Gives each of `count` stores a slice of one set of sums, which the caller flushes and closes."""

    whole: Sums

    def __init__(self, inner: Accumulator, count: int) -> None:
        self._inner, self._count, self._opened = inner, count, 0

    def open(
        self, connection: Connection, numel: int, usual_numel: int, dtype: torch.dtype = torch.float32
    ) -> Sums:
        if not self._opened:
            self.whole = self._inner.open(connection, self._count * numel, usual_numel, dtype)
        self._opened += 1
        return _Slice(self.whole, (self._opened - 1) * numel, numel)

    def close(self) -> None:
        if self._opened:
            self.whole.close()


class _Slice(Sums):
    """Its `flush` does nothing: a store settles on one thread while another adds for later steps."""

    def __init__(self, whole: Sums, first: int, numel: int) -> None:
        self._whole, self._first = whole, first
        self.local = whole.local.narrow(0, first, numel)

    def add(self, values: Mapping[int, torch.Tensor], start: int = 0, scale: float = 1.0) -> None:
        self._whole.add(values, self._first + start, scale)

    def scatter(self, rows: torch.Tensor, start: int = 0, scale: float = 1.0) -> None:
        self._whole.scatter(rows, self._first + start, scale)

    def scatter_lazily(
        self, rows: torch.Tensor, start: int = 0, scale: float = 1.0, least_gap_s: float = 0.0
    ) -> None:
        self._whole.scatter_lazily(rows, self._first + start, scale, least_gap_s)

    def serve(self) -> None:
        self._whole.serve()
