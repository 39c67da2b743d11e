"""Hybrid sharding, after ZeRO++: each group of ranks serves itself a whole copy of the model.

Picture the ranks as a table with a group in each row. FSDP2 still gives every rank one shard. During a
step, each rank also holds the published shards and the gradient sums of its whole column, so its row
holds them all. Columns exchange shards at `publish` and sums at `settle`; all else stays inside rows.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch

from odc.comm import Accumulator, Connection
from odc.comm.daemon import Daemon
from odc.comm.gather import ALIGNMENT, aligned_offsets
from odc.comm.subgroup import Subgroup
from odc.errors import UsageError
from odc.sharding.full import Full
from odc.sharding.policy import SHARDINGS, Sharding, Store, UnitSize, scatters_of, usual_numel


@SHARDINGS.register("hybrid")
@dataclass(frozen=True)
class Hybrid(Sharding):
    """Parameters and gradients are sharded inside a group, and cross between groups once a step."""

    group_size: int | None = None
    """By default the ranks of a host."""
    gradient_dtype: Literal["fp32", "bf16"] = "fp32"
    """What a group's sums cross to other groups as. bf16 halves the bytes, and rounds each sum once."""

    def __post_init__(self) -> None:
        if self.group_size is not None and self.group_size < 1:
            raise UsageError(f"sharding.group_size={self.group_size}: it must be at least 1.")

    def extra_bytes(self, published: float, gradients: float, ranks: int, ranks_per_host: int) -> float:
        size = self.group_size or ranks_per_host
        return (published + gradients) / size - published / ranks if size < ranks else 0.0

    def stays_in_hosts(self, ranks: int, ranks_per_host: int) -> bool:
        return (self.group_size or ranks_per_host) <= ranks_per_host

    def open(self, connection: Connection, accumulator: Accumulator, units: Sequence[UnitSize]) -> Store:
        groups = form_groups(connection.hosts, self.group_size)
        if len(groups) == 1:  # The same thing, without a second copy of the gradient.
            return Full().open(connection, accumulator, units)
        wire = torch.bfloat16 if self.gradient_dtype == "bf16" else torch.float32
        return HybridStore(connection, accumulator, units, groups, wire)


def form_groups(hosts: Sequence[int], group_size: int | None) -> list[list[int]]:
    """The ranks of each group, ascending, given each rank's host. A host's ranks need not be consecutive."""
    counts = list(Counter(hosts).values())
    if len(set(counts)) > 1:
        other = next(host for host, count in enumerate(counts) if count != counts[0])
        raise UsageError(
            f"Hybrid sharding needs the same number of ranks on every host, but host 0 has {counts[0]} and "
            f"host {other} has {counts[other]}. Even them out, or use sharding.type=full."
        )
    ranks, per_host = len(hosts), counts[0]
    sizes = [n for n in range(1, ranks + 1) if ranks % n == 0 and (per_host % n == 0 or n % per_host == 0)]
    size = group_size or per_host
    if size not in sizes:
        raise UsageError(
            f"sharding.group_size={size} does not divide {ranks} ranks, {per_host} to a host, into equal "
            f"parts of a host or whole hosts. Choose from: {', '.join(map(str, sizes))}."
        )
    by_host = sorted(range(ranks), key=hosts.__getitem__)
    return [sorted(by_host[first : first + size]) for first in range(0, ranks, size)]


class HybridStore(Store):
    """For each unit, a rank keeps its column's shards end to end, and likewise their sums.

    So a gather or an accumulate is one transfer for each rank of the group, however many groups there
    are, and one local copy between the order of columns and the order of ranks.
    """

    def __init__(
        self,
        connection: Connection,
        accumulator: Accumulator,
        units: Sequence[UnitSize],
        groups: list[list[int]],
        wire: torch.dtype,
    ) -> None:
        places = {rank: (row, n) for row, ranks in enumerate(groups) for n, rank in enumerate(ranks)}
        row_of, column_of = zip(*(places[rank] for rank in range(len(places))), strict=True)
        self._group, self._column = Subgroup(connection, row_of), Subgroup(connection, column_of)
        self._height, self._width = len(groups), len(groups[0])
        by_column = sorted(places, key=lambda rank: (column_of[rank], rank))
        self._by_column = torch.tensor(by_column).to(connection.group.device)
        self._by_rank = torch.tensor(by_column).argsort().to(connection.group.device)

        *self._offsets, nbytes = aligned_offsets([self._height * unit.shard_bytes for unit in units])
        self._shards = connection.window(nbytes)
        self._shard_bytes = [unit.shard_bytes for unit in units]
        self._numels = [unit.gradient_numel for unit in units]
        *self._starts, numel = aligned_offsets(self._numels, ALIGNMENT // 4)
        layer = usual_numel(units)
        with ExitStack() as cleanup:
            self._partial = accumulator.open(self._group, self._height * numel, self._height * layer)
            cleanup.callback(self._partial.close)
            dtype = self._partial.local.dtype
            self._wire = wire if dtype.is_floating_point else dtype  # Integer sums cross whole.
            # A `.grad` that was carried over lives only here, so it counts once. The daemon is the
            # accumulator that crosses any link.
            self._total = Daemon().open(self._column, numel, layer * self._wire.itemsize // 2, dtype)
            cleanup.callback(self._total.close)
            self._cleanup = cleanup.pop_all()
        self._scatters, self._has_added = scatters_of(self._partial, units), False

    def publish(self, unit: int, shard: torch.Tensor, offset: int = 0) -> None:
        # No rank still reads the last step's shards, since `settle` met them all.
        column = self._column.group
        offset += self._offsets[unit] + column.rank * self._shard_bytes[unit]
        with self._column.overlapping():
            for holder in (*column.peers, column.rank):
                self._shards.put(shard, self._column.ranks[holder], offset)

    def begin(self) -> None:
        # Together they meet all ranks: a gather reads the columns of the whole group.
        self._column.barrier("begin the step")
        self._group.barrier("begin the step")

    def gather(self, unit: int, out: torch.Tensor) -> None:
        columns = torch.empty_like(out).view(self._width, -1)
        with self._group.overlapping():
            for holder in (*self._group.group.peers, self._group.group.rank):
                self._shards.get(columns[holder], self._group.ranks[holder], self._offsets[unit])
        ranks = len(self._by_rank)
        torch.index_select(columns.view(ranks, -1), 0, self._by_rank, out=out.view(ranks, -1))
        self._partial.serve()

    def accumulate(self, unit: int, rows: torch.Tensor, start: int, scale: float) -> None:
        self._has_added = True
        first, numel = self._height * self._starts[unit] + start, self._numels[unit]
        columns = rows.index_select(0, self._by_column).view(self._width, self._height, rows.shape[1])
        if rows.shape[1] == numel:
            self._scatters[unit](columns.flatten(1), first, scale)
        else:  # Some parameters got no gradient, which leaves gaps between the shards.
            for index in range(self._height):
                self._partial.scatter(columns[:, index], first + index * numel, scale)

    def settle(self) -> None:
        self._partial.flush()
        # A group that is done sends at once, while others may still work.
        if self._group.anyone(self._has_added, "finish the step"):
            for start, numel in zip(self._starts, self._numels, strict=True):
                sums = self._partial.local.narrow(0, self._height * start, self._height * numel)
                self._send(sums.view(self._height, numel), start)
            self._total.flush()
            self._partial.local.zero_()
        self._has_added = False
        self._column.barrier("finish the step")

    def gradient(self, unit: int) -> torch.Tensor:
        return self._total.local.narrow(0, self._starts[unit], self._numels[unit])

    def close(self) -> None:
        self._cleanup.close()

    def _send(self, sums: torch.Tensor, start: int) -> None:
        column, rounded = self._column.group, sums.to(self._wire)
        theirs = {owner: rounded[owner] for owner in column.peers}
        self._total.add(theirs | {column.rank: sums[column.rank]}, start)
