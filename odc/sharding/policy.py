"""Sharding policies: where published shards and gradient sums live during a step."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from odc.comm import Accumulator, Connection, Sums
from odc.registry import Registry

_MOST_EAGER_UNITS = 3
_LEAD_S, _LEAD_PER_UNIT_S = 0.02, 0.002
"""How far ahead of its GPU a host should end backward, to queue the update and the next step in time."""


@dataclass(frozen=True)
class UnitSize:
    """One rank's share of a unit."""

    shard_bytes: int
    gradient_numel: int


def usual_numel(units: Sequence[UnitSize]) -> int:
    """The gradient shard of an ordinary layer, by which accumulators size their staging."""
    return statistics.median_low([unit.gradient_numel for unit in units if unit.gradient_numel] or [0])


def scatters_of(sums: Sums, units: Sequence[UnitSize]) -> list[Callable[[torch.Tensor, int, float], None]]:
    """How each unit's gradient goes to `sums`: lazily, unless the rest of backward is needed as a lead."""
    trained = [index for index, unit in enumerate(units) if unit.gradient_numel]
    lead_s = _LEAD_S + _LEAD_PER_UNIT_S * len(trained)
    # Units are in the order of forward. Those that backward has yet to reach are taken to be like the last.
    gaps = {
        index: lead_s / following if following else math.inf
        for following, index in enumerate(trained[:_MOST_EAGER_UNITS])
    }
    return [partial(sums.scatter_lazily, least_gap_s=gaps.get(index, 0.0)) for index in range(len(units))]


class Store(ABC):
    """The units' parameters and gradients, as every rank can reach them between `begin` and `settle`."""

    @abstractmethod
    def publish(self, unit: int, shard: torch.Tensor, offset: int = 0) -> None:
        """Take this rank's shard for the coming step, or the piece of it that starts at the byte `offset`."""

    @abstractmethod
    def begin(self) -> None:
        """Collective. Every rank has published, and has set its gradients to what the step adds to."""

    @abstractmethod
    def gather(self, unit: int, out: torch.Tensor) -> None:
        """Fill `out`, which already holds this rank's shard, with all shards in rank order."""

    @abstractmethod
    def accumulate(self, unit: int, rows: torch.Tensor, start: int, scale: float) -> None:
        """Add `scale * rows[r]` to rank r's gradient of the unit, from element `start` on."""

    @abstractmethod
    def settle(self) -> None:
        """Collective. What is issued after it sees every rank's contributions in `gradient`."""

    @abstractmethod
    def gradient(self, unit: int) -> torch.Tensor:
        """This rank's shard of the unit's gradient: flat, and the same memory at every step.

        It has the dtype of the accumulator's sums: fp32, or int64 under `deterministic`.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop serving peers."""


class Sharding(ABC):
    """An entry of `sharding.type`: which ranks hold weights and gradients, and how those travel in a step."""

    lockstep = False
    """Whether ranks must run the same number of microbatches."""

    def extra_bytes(self, published: float, gradients: float, ranks: int, ranks_per_host: int) -> float:
        """What a rank holds beyond its own shards, given the whole model's published and gradient bytes."""
        return 0.0

    def stays_in_hosts(self, ranks: int, ranks_per_host: int) -> bool:
        """Whether a microbatch's weights and gradients keep off the network."""
        return ranks == ranks_per_host

    @abstractmethod
    def open(self, connection: Connection, accumulator: Accumulator, units: Sequence[UnitSize]) -> Store:
        """Collective. Allocates all that steps will need, since a rank with no work reaches no lazy path."""


SHARDINGS: Registry[Sharding] = Registry("sharding policy", Sharding)
