"""The paper's three policies: first each rank gets its share of the samples, then each share is packed."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from odc.balance.partition import PARTITIONERS, Partitioner
from odc.balance.plan import POLICIES, Plan, Policy, Workload
from odc.balance.refine import refine

DEFAULT_POLICY = "lb-split"
"""What `auto` stands for under ODC, in training and in the commands that plan."""

# Under stealing, samples share a microbatch only up to this part of their rank's work. Finer microbatches
# end a step more evenly, but each one gathers the whole model again.
STEALING_GRAIN = 0.1

_Share = list[int]
_Microbatches = list[list[int]]


@dataclass(frozen=True)
class _Partitioning(Policy):
    partitioner: str | dict[str, Any] | None = "karmarkar-karp"
    """None deals samples round-robin."""
    refine: bool = True

    def __post_init__(self) -> None:
        _ = self._partitioner  # A wrong name fails with the config, not at the first step.

    @cached_property
    def _partitioner(self) -> Partitioner | None:
        if self.partitioner is None:
            return None
        return PARTITIONERS.create(self.partitioner, "balance.partitioner")

    def _divide(self, costs: Sequence[float], speeds: Sequence[float], equal_counts: bool) -> list[list[int]]:
        if self._partitioner is None:
            parts = [list(range(first, len(costs), len(speeds))) for first in range(len(speeds))]
        else:
            parts = self._partitioner(costs, speeds, equal_counts=equal_counts)
        return refine(parts, costs, speeds, equal_counts=equal_counts) if self.refine else parts

    def _pack(self, share: _Share, count: int, workload: Workload) -> _Microbatches | None:
        """`share` as at most `count` microbatches of even cost, or None if one of them is over the cap."""
        if len(share) <= count:
            return [[sample] for sample in share]
        if count == 1:
            microbatches = [share]
        else:
            parts = self._divide([workload.costs[sample] for sample in share], [1.0] * count, False)
            microbatches = [[share[index] for index in part] for part in parts if part]
        fits = max(map(workload.tokens_of, microbatches)) <= workload.microbatch_tokens
        return microbatches if fits else None


@POLICIES.register("local-sort")
@dataclass(frozen=True)
class LocalSort(_Partitioning):
    """Samples dealt round-robin and sorted on each rank, one a microbatch."""

    partitioner: str | dict[str, Any] | None = None
    refine: bool = False

    def plan(self, workload: Workload) -> Plan:
        shares = self._divide(workload.costs, workload.speeds, equal_counts=True)
        return _costliest_first([[[sample] for sample in share] for share in shares], workload)


@POLICIES.register("lb-micro")
@dataclass(frozen=True)
class LbMicro(_Partitioning):
    """Equal numbers of samples and of microbatches on every rank, as collectives need."""

    def plan(self, workload: Workload) -> Plan:
        shares = self._divide(workload.costs, workload.speeds, equal_counts=True)
        count = max(_fewest_possible(share, workload) for share in shares)
        # The share that last failed to fit is tried first, so a count that is too low is soon given up.
        order = sorted(range(workload.ranks), key=lambda rank: -workload.tokens_of(shares[rank]))
        packed: dict[int, _Microbatches] = {}
        while len(packed) < workload.ranks:
            rank = order[len(packed)]
            microbatches = self._pack(shares[rank], count, workload)
            if microbatches is None:
                order.insert(0, order.pop(len(packed)))
                packed, count = {}, _next_count(count)
            else:
                packed[rank] = microbatches
        return _costliest_first([packed[rank] for rank in range(workload.ranks)], workload).padded()


@POLICIES.register("lb-mini")
@dataclass(frozen=True)
class LbMini(_Partitioning):
    """Equal time on every rank, in as many microbatches as each needs."""

    def plan(self, workload: Workload) -> Plan:
        costs = workload.packed_costs
        shares = self._divide(costs, workload.speeds, equal_counts=False)
        if workload.stealing and costs and min(workload.speeds) == max(workload.speeds):
            # Nobody can help a slow rank with the costliest sample, so no one rank may get it every step.
            costliest = costs.index(max(costs))
            holder = next((rank for rank, share in enumerate(shares) if costliest in share), 0)
            turn = (holder - costliest) % workload.ranks
            shares = shares[turn:] + shares[:turn]
        return self._packed(shares, workload)

    def _packed(self, shares: Sequence[_Share], workload: Workload) -> Plan:
        if workload.stealing:
            return _costliest_first([_pack_finely(share, workload) for share in shares], workload)
        lengths, most = workload.lengths, workload.packed_to
        tighter = dataclasses.replace(workload, microbatch_tokens=most)
        ranks = [
            [[sample] for sample in share if lengths[sample] > most]
            + self._pack_tightly([sample for sample in share if lengths[sample] <= most], tighter)
            for share in shares
        ]
        return _costliest_first(ranks, workload)

    def _pack_tightly(self, share: _Share, workload: Workload) -> _Microbatches:
        """Microbatches of even cost, unless that takes more of them than filling each to the cap."""
        filled = _first_fit(share, workload)
        count = _fewest_possible(share, workload)
        while count <= len(filled):
            if (even := self._pack(share, count, workload)) is not None:
                return even
            count = _next_count(count)
        return filled


def _fewest_possible(share: _Share, workload: Workload) -> int:
    cap = workload.microbatch_tokens
    over_half = sum(2 * workload.lengths[sample] > cap for sample in share)
    return max(1, over_half, -(-workload.tokens_of(share) // cap))


def _next_count(count: int) -> int:
    # Trying every count would take quadratic time on a rank with hundreds of microbatches.
    return count + 1 + count // 32


def _first_fit(share: _Share, workload: Workload) -> _Microbatches:
    microbatches: _Microbatches = []
    room: list[int] = []
    for sample in sorted(share, key=workload.lengths.__getitem__, reverse=True):
        length = workload.lengths[sample]
        place = next((place for place, free in enumerate(room) if free >= length), len(room))
        if place == len(room):
            microbatches.append([])
            room.append(workload.microbatch_tokens)
        microbatches[place].append(sample)
        room[place] -= length
    return microbatches


def _pack_finely(share: _Share, workload: Workload) -> _Microbatches:
    grain = STEALING_GRAIN * workload.cost_of(share)
    microbatches: _Microbatches = []
    cost, tokens = 0.0, 0
    for sample in sorted(share, key=workload.costs.__getitem__, reverse=True):
        cost += workload.costs[sample]
        tokens += workload.lengths[sample]
        if not microbatches or cost > grain or tokens > workload.packed_to:
            microbatches.append([])
            cost, tokens = workload.costs[sample], workload.lengths[sample]
        microbatches[-1].append(sample)
    return microbatches


def _costliest_first(ranks: list[_Microbatches], workload: Workload) -> Plan:
    return Plan.of(
        sorted((sorted(each) for each in rank), key=workload.cost_of, reverse=True) for rank in ranks
    )
