"""Gradient sums that do not depend on the order in which contributions arrive.

Floating-point addition is not associative, and integer addition is. So each contribution is cut to a
multiple of RESOLUTION and added as an int64, under any sharding policy and accumulator. The sums become
fp32 once the step has settled.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from odc.comm import Accumulator, Connection, Shards, Sums
from odc.comm.gather import ALIGNMENT, aligned_offsets
from odc.sharding.policy import Sharding, Store, UnitSize

RESOLUTION = 2.0**-46
LIMIT = 2.0**16
"""What the largest elements of a unit's contributions may add up to: half of what an int64 holds."""
_BOUND_RESOLUTION = 2.0**-24  # Multiples of it add up exactly in fp64, so in any order, well past LIMIT.


@dataclass(frozen=True)
class FixedPoint(Sharding):
    inner: Sharding

    def stays_in_hosts(self, ranks: int, ranks_per_host: int) -> bool:
        return self.inner.stays_in_hosts(ranks, ranks_per_host)

    def open(self, connection: Connection, accumulator: Accumulator, units: Sequence[UnitSize]) -> Store:
        return FixedPointStore(connection, self.inner.open(connection, _Integers(accumulator), units), units)


@dataclass(frozen=True)
class _Integers(Accumulator):
    inner: Accumulator

    def open(
        self, connection: Connection, numel: int, usual_numel: int, dtype: torch.dtype = torch.float32
    ) -> Sums:
        return self.inner.open(connection, numel, usual_numel, torch.int64)


class FixedPointStore(Store):
    """An integer sum wraps round in silence and has no NaN, so senders keep a bound on their adds."""

    def __init__(self, connection: Connection, inner: Store, units: Sequence[UnitSize]) -> None:
        self._group, self._inner = connection.group, inner
        numels = [unit.gradient_numel for unit in units]
        *starts, total = aligned_offsets(numels, ALIGNMENT // 4)
        flat = torch.zeros(total, dtype=torch.float32, device=self._group.device)
        self._gradients = [flat.narrow(0, start, numel) for start, numel in zip(starts, numels, strict=True)]
        self._bounds = torch.zeros(len(units), dtype=torch.float64, device=self._group.device)
        self._published = Shards(connection, [self._bounds.nbytes])

    def publish(self, unit: int, shard: torch.Tensor, offset: int = 0) -> None:
        self._inner.publish(unit, shard, offset)

    def begin(self) -> None:
        self._bounds.zero_()
        self._inner.begin()

    def gather(self, unit: int, out: torch.Tensor) -> None:
        self._inner.gather(unit, out)

    def accumulate(self, unit: int, rows: torch.Tensor, start: int, scale: float) -> None:
        if rows.numel():
            largest = torch.stack(rows.aminmax()).abs().amax().double()
            self._bounds[unit].add_(
                (largest * (abs(scale) / _BOUND_RESOLUTION)).ceil(), alpha=_BOUND_RESOLUTION
            )
        self._inner.accumulate(unit, rows, start, scale / RESOLUTION)

    def settle(self) -> None:
        self._published.publish(0, self._bounds)
        self._inner.settle()
        everyone = self._bounds.new_empty(self._group.size, len(self._bounds))
        self._published.gather(0, everyone)
        bounds = everyone.sum(0).tolist()
        for unit, bound in enumerate(bounds):
            if bound != 0:
                integers = self._inner.gradient(unit)
                if bound < LIMIT:
                    self._gradients[unit].add_(integers.float(), alpha=RESOLUTION)
                else:
                    self._gradients[unit].fill_(math.nan if math.isnan(bound) else math.inf)
                integers.zero_()
        if self._group.rank == 0 and (over := [bound for bound in bounds if LIMIT <= bound < math.inf]):
            logging.getLogger("odc").warning(
                f"Gradient overflow: a sum may reach {max(over):.3g}, and deterministic sums hold {LIMIT:g}. "
                "This step's gradient is infinite. If that recurs, scale the loss down."
            )

    def gradient(self, unit: int) -> torch.Tensor:
        return self._gradients[unit]

    def close(self) -> None:
        self._inner.close()
