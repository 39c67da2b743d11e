"""A draft of a plan with splits, built greedily: which ranks share which samples, and who runs the rest."""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from odc.balance.plan import Workload
from odc.balance.refine import refine
from odc.balance.zigzag import part_sizes

POOLS_TRIED = 4  # Of each kind, for each split.
FLOORS_TRIED = 2  # Speeds below which ranks are left out of a pool, at the widest gaps between speeds.


class _Option(NamedTuple):
    """One way to split a sample."""

    finish: float
    """When the last of its ranks would end all the work that it has so far."""
    waste: float
    """The work lost to the exchange, to the extra microbatches and to waiting."""
    end: float
    """When the split itself would end."""
    ranks: Sequence[int]


class Placement:
    """Its times are estimates: they ignore the rounding of parts to tokens and of shares to microbatches."""

    def __init__(self, workload: Workload) -> None:
        self.groups: dict[int, Sequence[int]] = {}
        """The ranks of each split sample, in running order."""
        self.shares: list[list[int]] = [[] for _ in range(workload.ranks)]
        """Each rank's whole samples."""
        self._workload = workload
        self._part_cost, self._fastest = workload.part_overhead, max(workload.speeds)
        self._overhead = workload.cost.overhead
        gaps = ((faster / slower, faster) for slower, faster in pairwise(sorted(set(workload.speeds))))
        self._floors = [faster for _, faster in heapq.nlargest(FLOORS_TRIED, gaps)]
        self._free = [0.0] * workload.ranks  # When each rank's last split ends.
        self._whole = [0.0] * workload.ranks  # How long its whole samples take after that.
        self._queue = [(0.0, rank) for rank in range(workload.ranks)]  # By their sum, least loaded first.

    @property
    def duration(self) -> float:
        return self._queue[-1][0]

    def fill(self, samples: Iterable[int], target: float, *, sparing: bool = False) -> None:
        """Place each sample whole if the step can then end by `target`, and else split it if that helps.

        If `sparing`, only samples that would miss the target even on an empty rank are split.
        """
        costs = self._workload.packed_costs
        for sample in samples:
            target = max(target, self.duration)
            finish, rank = self._whole_option(sample)
            alone = costs[sample] / self._fastest if sparing and finish < math.inf else finish
            option = self._best_option(sample, target) if alone > target else None
            if option and option.finish < finish:
                self._split(sample, option)
            else:
                self._move(rank, self._free[rank], self._added_time(sample, rank))
                self.shares[rank].append(sample)

    def spread(self, sample: int) -> None:
        """Split `sample` over the whole of the least loaded host, which leaves its ranks level."""
        if option := self._option(sample, self._emptiest_host(), target=0.0):
            self._split(sample, option)
        else:
            self.fill([sample], self.duration)

    def without_split(self, sample: int) -> "Placement":
        """A copy in which `sample`, which must fit a microbatch, is whole."""
        other = Placement(self._workload)
        for each, ranks in self.groups.items():
            if each != sample:
                end = max(other._free[rank] for rank in ranks) + self._time(each, ranks)
                other._split(each, _Option(end, 0.0, end, ranks))
        other._assign([list(share) for share in self.shares])
        other.fill([sample], math.inf)
        return other

    def refine(self) -> None:
        """Swap and move whole samples, to even out the ranks' ends."""
        samples = [sample for share in self.shares for sample in share]
        indices = iter(range(len(samples)))
        parts = [[next(indices) for _ in share] for share in self.shares]
        costs = [self._workload.packed_costs[sample] for sample in samples]
        parts = refine(parts, costs, self._workload.speeds, starts=self._free)
        self._assign([[samples[index] for index in part] for part in parts])

    def _assign(self, shares: list[list[int]]) -> None:
        workload, self.shares = self._workload, shares
        self._whole = [
            max(sum(workload.packed_costs[each] for each in share), workload.cost_of(share)) / speed
            for share, speed in zip(shares, workload.speeds, strict=True)
        ]
        self._queue = sorted((self._free[rank] + whole, rank) for rank, whole in enumerate(self._whole))

    def _split(self, sample: int, option: _Option) -> None:
        self.groups[sample] = option.ranks
        for rank in option.ranks:
            self._move(rank, option.end, 0.0)

    def _move(self, rank: int, free: float, more_whole: float) -> None:
        del self._queue[bisect.bisect_left(self._queue, (self._free[rank] + self._whole[rank], rank))]
        self._free[rank] = free
        self._whole[rank] += more_whole
        bisect.insort(self._queue, (free + self._whole[rank], rank))

    def _whole_option(self, sample: int) -> tuple[float, int]:
        """The earliest that a rank could finish with `sample` added whole, and that rank."""
        workload, best = self._workload, (math.inf, 0)
        if workload.lengths[sample] <= workload.microbatch_tokens:
            cost = workload.packed_costs[sample]
            for load, rank in self._queue:
                if load + cost / self._fastest >= best[0]:
                    break
                best = min(best, (load + self._added_time(sample, rank), rank))
        return best

    def _added_time(self, sample: int, rank: int) -> float:
        """A rank's first whole sample pays for a microbatch in full, however short it is."""
        workload = self._workload
        cost = workload.packed_costs[sample] if self.shares[rank] else workload.costs[sample] + self._overhead
        return cost / workload.speeds[rank]

    def _best_option(self, sample: int, target: float) -> _Option | None:
        pools = (each for pool in self._pools(target) for each in (pool, *self._without_slow_ranks(pool)))
        options = (option for pool in pools if (option := self._option(sample, pool, target)))
        return min(options, key=lambda option: (max(option.finish, target), option.waste), default=None)

    def _pools(self, target: float) -> Iterator[list[int]]:
        """Sets of ranks from which to draw a group, each with its least loaded rank first.

        Ranks whose splits end together can begin another without waiting, so they make the best pools.
        """
        everyone, hosts = [rank for _, rank in self._queue], self._workload.hosts
        kinds: list[Sequence[object]] = [self._free]
        if min(hosts) != max(hosts):
            kinds.insert(0, list(zip(self._free, hosts, strict=True)))
            yield self._emptiest_host()
        for keys in kinds:
            pools, room = defaultdict(list), defaultdict[object, float](float)
            for load, rank in self._queue:
                pools[keys[rank]].append(rank)
                room[keys[rank]] += target - load
            shared = [key for key, pool in pools.items() if 1 < len(pool) < len(everyone)]
            yield from (pools[key] for key in heapq.nlargest(POOLS_TRIED, shared, key=room.__getitem__))
        yield everyone

    def _without_slow_ranks(self, pool: list[int]) -> Iterator[list[int]]:
        """A part's fixed price takes longest on the slowest rank, and that sets the pace of the split."""
        for floor in self._floors:
            if 1 < len(fast := [rank for rank in pool if self._workload.speeds[rank] >= floor]) < len(pool):
                yield fast

    def _emptiest_host(self) -> list[int]:
        hosts = self._workload.hosts
        host = hosts[self._queue[0][1]]
        return [rank for _, rank in self._queue if hosts[rank] == host]

    def _option(self, sample: int, pool: list[int], target: float) -> _Option | None:
        """The fewest ranks from the front of `pool` that finish by `target`, or else that finish first."""
        workload, best = self._workload, None
        length, cost, speeds = workload.lengths[sample], workload.costs[sample], workload.speeds
        fewest = max(2, -(-length // workload.microbatch_tokens))
        start = whole = speed = done = 0.0
        for size, rank in enumerate(pool[:length], start=1):
            start, whole = max(start, self._free[rank]), max(whole, self._whole[rank])
            speed += speeds[rank]
            done += self._free[rank] * speeds[rank]
            if size < fewest:
                continue
            # A part that computes for less than its fixed price is made only if the cap demands it.
            too_fine = cost < size * self._part_cost and (best or length <= workload.microbatch_tokens)
            if too_fine or (best and start + whole >= best.finish):
                break
            end = start + self._time(sample, pool[:size])
            if best is None or end + whole < best.finish:
                best = _Option(end + whole, end * speed - done - cost, end, pool[:size])
                if best.finish <= target:
                    break
        return best

    def _time(self, sample: int, ranks: Sequence[int]) -> float:
        """`Workload.time_of` for this split, without the work of cutting it."""
        workload = self._workload
        length, cap = workload.lengths[sample], workload.microbatch_tokens
        speeds = [workload.speeds[rank] for rank in ranks]
        pace = 1 / sum(speeds)
        if length * max(speeds) * pace > cap:  # The faster ranks cannot hold their due.
            sizes = part_sizes(length, speeds, cap)
            pace = max(size / speed for size, speed in zip(sizes, speeds, strict=True)) / length
        cost = workload.costs[sample] * (1 + workload.exchange_among(ranks))
        return max(cost * pace, workload.least_part / min(speeds)) + self._part_cost / min(speeds)
