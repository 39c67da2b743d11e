"""Full sharding: each rank serves its own shard to all others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from odc.comm import Accumulator, Connection, Shards
from odc.comm.gather import ALIGNMENT, aligned_offsets
from odc.errors import UsageError
from odc.sharding.cache import CachedShards
from odc.sharding.policy import SHARDINGS, Sharding, Store, UnitSize, scatters_of, usual_numel


@SHARDINGS.register("full")
@dataclass(frozen=True)
class Full(Sharding):
    """Parameters, gradients and optimizer state are all sharded over all ranks."""

    host_cache_gib: float = 0.0
    """Device memory, over all of a host's ranks, that keeps other hosts' shards for the rest of a step."""

    def __post_init__(self) -> None:
        if not self.host_cache_gib >= 0:
            raise UsageError(f"sharding.host_cache_gib={self.host_cache_gib}: it must be 0 or more.")

    def extra_bytes(self, published: float, gradients: float, ranks: int, ranks_per_host: int) -> float:
        return min(self.host_cache_gib * 2**30, published * (1 - ranks_per_host / ranks)) / ranks_per_host

    def open(self, connection: Connection, accumulator: Accumulator, units: Sequence[UnitSize]) -> Store:
        return FullStore(connection, accumulator, units, self.host_cache_gib * 2**30)


class FullStore(Store):
    def __init__(
        self,
        connection: Connection,
        accumulator: Accumulator,
        units: Sequence[UnitSize],
        cache_bytes: float = 0.0,
    ) -> None:
        self._connection = connection
        self._numels = [unit.gradient_numel for unit in units]
        *self._starts, total = aligned_offsets(self._numels, ALIGNMENT // 4)
        nbytes = [unit.shard_bytes for unit in units]
        caches = cache_bytes > 0 and any(connection.hosts)
        self._shards = CachedShards(connection, nbytes, cache_bytes) if caches else Shards(connection, nbytes)
        self._sums = accumulator.open(connection, total, usual_numel(units))
        self._scatters = scatters_of(self._sums, units)

    def publish(self, unit: int, shard: torch.Tensor, offset: int = 0) -> None:
        self._shards.publish(unit, shard, offset)

    def begin(self) -> None:
        if isinstance(self._shards, CachedShards):
            self._shards.begin()
        else:
            self._connection.barrier("begin the step")

    def gather(self, unit: int, out: torch.Tensor) -> None:
        self._shards.gather(unit, out, own=False)
        self._sums.serve()

    def accumulate(self, unit: int, rows: torch.Tensor, start: int, scale: float) -> None:
        self._scatters[unit](rows, self._starts[unit] + start, scale)

    def settle(self) -> None:
        self._sums.flush()
        self._connection.barrier("finish the step")

    def gradient(self, unit: int) -> torch.Tensor:
        return self._sums.local.narrow(0, self._starts[unit], self._numels[unit])

    def close(self) -> None:
        self._sums.close()
