"""What a policy is given, what it returns, and the registry of policies."""

import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from odc.balance.cost import CostModel
from odc.errors import UsageError
from odc.registry import Registry

Microbatch = tuple[int, ...]
"""Samples that run packed together, as indices into the step."""

Part = tuple[tuple[int, int], ...]
"""One rank's tokens of a split sample, as ascending (start, stop) spans."""


@dataclass(frozen=True)
class Split:
    """A sample that two or more ranks run together. `spans[i]` belongs to `ranks[i]`, and they tile it."""

    sample: int
    ranks: tuple[int, ...]
    spans: tuple[Part, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        """How many tokens each of its ranks holds."""
        return tuple(sum(stop - start for start, stop in part) for part in self.spans)


def longest_sample(ranks: int, microbatch_tokens: int) -> int:
    """The longest sample that splitting can place: a full microbatch on every rank."""
    return ranks * microbatch_tokens


@dataclass(frozen=True)
class Workload:
    """One step's samples and the ranks that will run them.

    A policy reads `lengths` for what fits and `costs` for what takes time, and assumes no link between them.
    """

    lengths: tuple[int, ...]
    ranks: int
    microbatch_tokens: int
    cost: CostModel
    speeds: tuple[float, ...] = ()
    """Each rank's relative speed. Left empty, it becomes 1 for every rank."""
    stealing: bool = False
    """Whether idle ranks will take others' unstarted microbatches, which calls for finer ones."""
    splittable: bool = True
    """Whether the model and the objective allow a sample to be split."""
    hosts: tuple[int, ...] = ()
    """Each rank's host. Left empty, it becomes 0 for every rank."""
    packing_tokens: int | None = None
    """Microbatches above this are slower for each token, so samples are best packed only up to it."""

    def __post_init__(self) -> None:
        for name in ("ranks", "microbatch_tokens"):
            if getattr(self, name) < 1:
                raise UsageError(f"{name}={getattr(self, name)}: it must be at least 1.")
        if self.packing_tokens is not None and self.packing_tokens < 1:
            raise UsageError(f"packing_tokens={self.packing_tokens}: it must be at least 1.")
        # Squaring the int32 of an array would overflow.
        object.__setattr__(self, "lengths", tuple(map(int, self.lengths)))
        if min(self.lengths, default=0) < 0:
            raise UsageError(f"A sample cannot have {min(self.lengths)} tokens.")
        object.__setattr__(self, "speeds", checked_speeds(self.speeds, self.ranks))
        object.__setattr__(self, "hosts", tuple(self.hosts) or (0,) * self.ranks)
        if len(self.hosts) != self.ranks:
            raise UsageError(f"hosts={list(self.hosts)}: give one for each of the {self.ranks} ranks.")

    @cached_property
    def costs(self) -> tuple[float, ...]:
        return tuple(self.cost(length) for length in self.lengths)

    @cached_property
    def packed_costs(self) -> tuple[float, ...]:
        """`costs`, with each sample also paying the overhead of as much of a microbatch as it fills."""
        full = self.packed_to
        per_token = self.cost.overhead / full
        return tuple(
            cost + per_token * min(n, full) for cost, n in zip(self.costs, self.lengths, strict=True)
        )

    @property
    def packed_to(self) -> int:
        """The most tokens for a microbatch of several samples."""
        return min(self.packing_tokens or self.microbatch_tokens, self.microbatch_tokens)

    def tokens_of(self, microbatch: Iterable[int]) -> int:
        return sum(self.lengths[sample] for sample in microbatch)

    def cost_of(self, microbatch: Sequence[int]) -> float:
        """The time that a rank of speed 1 takes for `microbatch`."""
        return self.cost.overhead + sum(self.costs[sample] for sample in microbatch) if microbatch else 0.0

    @cached_property
    def part_overhead(self) -> float:
        """The fixed cost of each part of a split sample."""
        return self.cost.overhead + self.cost(self.cost.split_price.part_tokens)

    @cached_property
    def least_part(self) -> float:
        """What a part's computation and exchange cost at least."""
        return self.cost.split_price.least_part_tokens * self.cost(1)

    def exchange_among(self, ranks: Iterable[int]) -> float:
        """What the exchange adds to a sample that `ranks` share, as a share of its computation."""
        price, hosts = self.cost.split_price, {self.hosts[rank] for rank in ranks}
        return price.exchange if len(hosts) == 1 else price.exchange_across_hosts

    def costs_of_parts(self, split: Split) -> list[float]:
        """The computation in each part. Attention is causal, so a span costs what it adds to its prefix."""
        return [sum(self.cost(stop) - self.cost(start) for start, stop in part) for part in split.spans]

    def time_of(self, split: Split, speeds: Sequence[float] | None = None) -> float:
        """How long `split` holds all its ranks: they meet at every layer, so the slowest sets the pace."""
        speeds, factor = speeds or self.speeds, 1 + self.exchange_among(split.ranks)
        parts = zip(split.ranks, self.costs_of_parts(split), strict=True)
        times = ((max(factor * cost, self.least_part) + self.part_overhead) / speeds[r] for r, cost in parts)
        return max(times)

    def ends_of(self, splits: Iterable[Split], speeds: Sequence[float] | None = None) -> list[float]:
        """When each of `splits` ends, if it starts as soon as the last of its ranks is free."""
        free, ends = [0.0] * self.ranks, []
        for split in splits:
            ends.append(max(free[rank] for rank in split.ranks) + self.time_of(split, speeds))
            for rank in split.ranks:
                free[rank] = ends[-1]
        return ends


def checked_speeds(speeds: Sequence[float] | None, ranks: int) -> tuple[float, ...]:
    """One positive speed for each rank: `speeds`, or all equal if there are none."""
    if not speeds:
        return (1.0,) * ranks
    if len(speeds) != ranks or not all(0 < speed < math.inf for speed in speeds):
        raise UsageError(f"speeds={list(speeds)}: give one positive number for each of the {ranks} ranks.")
    return tuple(map(float, speeds))


@dataclass(frozen=True)
class Plan:
    """What each rank runs: first its parts of `splits`, each a microbatch of its own, then `ranks[r]`."""

    ranks: tuple[tuple[Microbatch, ...], ...]
    """Each rank's microbatches of whole samples, in running order. Only these can be stolen."""
    splits: tuple[Split, ...] = ()
    """All ranks follow this one order, so the first unfinished split can always run: none can deadlock."""

    @classmethod
    def of(cls, ranks: Iterable[Iterable[Iterable[int]]], splits: Iterable[Split] = ()) -> "Plan":
        """The plan in which rank r runs its parts of `splits`, then the microbatches `ranks[r]`."""
        return cls(tuple(tuple(tuple(microbatch) for microbatch in rank) for rank in ranks), tuple(splits))

    def padded(self) -> "Plan":
        """The same plan with empty microbatches added, so that every rank has as many as collectives need."""
        count = max(map(len, self.ranks))
        ranks = tuple(rank + ((),) * (count - len(rank)) for rank in self.ranks)
        return dataclasses.replace(self, ranks=ranks)


class Policy(ABC):
    """Decides which rank runs which samples, in which microbatches."""

    splits: ClassVar[bool] = False
    """Whether its plans may split samples, and so place those above `microbatch_tokens`."""

    @abstractmethod
    def plan(self, workload: Workload) -> Plan:
        """Every rank calls this by itself, so the result must depend on `workload` alone."""


POLICIES: Registry[Policy] = Registry("balancing policy", Policy)


def make_plan(policy: Policy, workload: Workload) -> Plan:
    """The policy's plan, checked, so that a faulty policy gives an error and never a wrong gradient."""
    _check_lengths(workload, policy.splits and workload.splittable)
    plan = policy.plan(workload)
    if fault := plan_fault(plan, workload, policy):
        raise UsageError(f"The balancing policy {type(policy).__name__} made a bad plan: {fault}.")
    return plan


def _check_lengths(workload: Workload, splitting: bool) -> None:
    longest, cap = max(workload.lengths, default=0), workload.microbatch_tokens
    ranks = workload.ranks if splitting else 1
    if longest > longest_sample(ranks, cap):
        room = f"a microbatch holds {cap}"
        if ranks > 1:
            room += f", so {ranks} ranks together hold {longest_sample(ranks, cap)}"
        raise UsageError(
            f"Sample {workload.lengths.index(longest)} of the step has {longest} tokens, but {room}. "
            f"Raise microbatch_tokens to {-(-longest // ranks)} or shorten the sample."
        )


def plan_fault(plan: Plan, workload: Workload, policy: Policy) -> str | None:
    """The first thing that is wrong with the plan that `policy` made, if anything is."""
    if not isinstance(plan, Plan):
        return f"it returned a {type(plan).__name__}, where Plan.of(...) would make a Plan"
    if len(plan.ranks) != workload.ranks:
        return f"it has {len(plan.ranks)} ranks, not {workload.ranks}"
    samples = range(len(workload.lengths))
    placed = Counter(sample for rank in plan.ranks for microbatch in rank for sample in microbatch)
    placed.update(split.sample for split in plan.splits)
    for sample in placed:
        if not isinstance(sample, int) or sample not in samples:
            return f"{sample!r} is not the int index of one of the step's {len(samples)} samples"
    for sample in samples:
        if placed[sample] != 1:
            return f"sample {sample} appears {placed[sample]} times, not once"
    for rank, microbatches in enumerate(plan.ranks):
        for number, microbatch in enumerate(microbatches):
            if (tokens := workload.tokens_of(microbatch)) > workload.microbatch_tokens:
                return (
                    f"microbatch {number} of rank {rank} has {tokens} tokens, "
                    f"over the cap of {workload.microbatch_tokens}"
                )
    for split in plan.splits:
        if not policy.splits:
            return f"it splits sample {split.sample}, but its class does not set `splits = True`"
        if fault := _split_fault(split, workload):
            return f"the split of sample {split.sample} {fault}"
    return None


def _split_fault(split: Split, workload: Workload) -> str | None:
    if not workload.splittable:
        return "is not allowed, since the workload is not splittable"
    known = all(isinstance(rank, int) and 0 <= rank < workload.ranks for rank in split.ranks)
    if not known or not 2 <= len(set(split.ranks)) == len(split.ranks):
        return f"has ranks {split.ranks}, not two or more distinct ints below {workload.ranks}"
    if len(split.spans) != len(split.ranks):
        return f"has {len(split.spans)} lists of spans for {len(split.ranks)} ranks"
    for rank, part, tokens in zip(split.ranks, split.spans, split.tokens, strict=True):
        sound = all(isinstance(start, int) and isinstance(stop, int) and start < stop for start, stop in part)
        if not part or not sound or list(part) != sorted(part):
            return f"gives rank {rank} {part}, not ascending, non-empty spans of ints"
        if tokens > workload.microbatch_tokens:
            return f"gives rank {rank} {tokens} tokens, over the cap of {workload.microbatch_tokens}"
    starts, stops = zip(*sorted(itertools.chain(*split.spans)), strict=True)
    if (*starts, workload.lengths[split.sample]) != (0, *stops):
        return f"has spans {split.spans}, which do not tile its {workload.lengths[split.sample]} tokens"
    return None
