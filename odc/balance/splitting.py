"""Policies that let several ranks share a sample."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

from odc.balance.partition import costliest_first
from odc.balance.plan import POLICIES, Plan, Policy, Split, Workload, longest_sample
from odc.balance.policies import LbMicro, LbMini
from odc.balance.pouring import Pieces, filling_limit, pour
from odc.balance.refine import refine
from odc.balance.zigzag import cut, zigzag
from odc.errors import UsageError

# Parts tie ranks together and cannot be stolen. So beyond paying its price, a plan must be shorter by this
# share for each part that the average rank runs.
GAIN_PER_PART = 0.01
# Filler cannot be stolen either. Under stealing, a plan in which all work is filler must gain this share.
GAIN_FOR_FILLER = 0.1
# The search is bounded by a count, never by the clock, since every rank must reach the same plan.
SEARCH_SAMPLES, FEWEST_SETS = 256, 2
_NEAR_ENOUGH = 0.005  # It also ends within this share of the best that is possible.
# A rank fetches nearly all keys of a sample that it has a part of. This many microbatches' worth of them
# is what `lb-split` comes to, and `split-all` keeps within it too.
CONTEXT_MICROBATCHES = 2
_SPARE = 0.05  # The room that the ranks of a split get beyond its computation, for the exchange.

_Shares = list[list[int]]


@POLICIES.register("split-all")
@dataclass(frozen=True)
class SplitAll(LbMini):
    """Every sample split over all ranks, 8 at a time: plain context parallelism, for comparison."""

    splits: ClassVar[bool] = True
    group_size: int = 8
    """More ranks than this form equal groups of neighbours, between which samples are balanced."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size < 2:
            raise UsageError(f"group_size={self.group_size}: it must be at least 2.")

    def plan(self, workload: Workload) -> Plan:
        if not workload.splittable:
            return super().plan(workload)
        everyone, count = range(workload.ranks), -(-workload.ranks // self.group_size)
        groups = [
            everyone[n * len(everyone) // count : (n + 1) * len(everyone) // count] for n in range(count)
        ]
        speeds = [sum(workload.speeds[rank] for rank in group) for group in groups]
        shares: list[list[int]] = [[] for _ in everyone]
        splits = []
        for group, samples in zip(groups, self._divide(workload.costs, speeds, False), strict=True):
            for sample in samples:
                length = workload.lengths[sample]
                fits = length <= longest_sample(len(group), workload.microbatch_tokens)
                if len(ranks := (group if fits else everyone)[:length]) > 1:
                    splits.append(cut(sample, ranks, workload))
                else:
                    shares[group[0]].append(sample)
        splits.sort(key=lambda split: (-len(split.ranks), -workload.costs[split.sample]))
        return Plan.of(self._packed(shares, workload).ranks, splits, _packed_by_ranks(splits, workload))


def _packed_by_ranks(splits: Sequence[Split], workload: Workload) -> _Shares:
    """Groups of splits over the same ranks, each filled in order as far as the limits on tokens allow."""
    groups: dict[tuple[int, ...], list[list[Split]]] = {}
    for split in splits:
        packed = groups.setdefault(split.ranks, [[]])
        tokens = sum(max(each.tokens) for each in (*packed[-1], split))
        context = workload.tokens_of(each.sample for each in (*packed[-1], split))
        if tokens > filling_limit(workload) or context > CONTEXT_MICROBATCHES * workload.microbatch_tokens:
            packed.append([])
        packed[-1].append(split)
    return [[split.sample for split in group] for packed in groups.values() for group in packed if group]


@POLICIES.register("lb-split")
@dataclass(frozen=True)
class LbSplit(LbMini):
    """lb-mini, with a sample split over a few ranks where that shortens the step or it exceeds the cap."""

    splits: ClassVar[bool] = True

    def plan(self, workload: Workload) -> Plan:
        if not workload.splittable or workload.ranks == 1:
            return super().plan(workload)
        best, score = None, float("inf")
        if max(workload.lengths, default=0) <= workload.microbatch_tokens:
            score = _score(best := super().plan(workload), workload)
        even = sum(workload.packed_costs) / sum(workload.speeds)
        for chosen in _sets_to_split(workload, even):
            if score <= (enough := _least_score(chosen, workload, even) * (1 + _NEAR_ENOUGH)):
                continue
            for plan in self._drafts(chosen, workload, even):
                if (drafted := _score(plan, workload)) < score and (plan.splits or best is None):
                    best, score = plan, drafted
                if score <= enough:
                    break
        assert best is not None, "without filler, every rank can take a full microbatch"
        return best

    def _shares_around(self, chosen: list[int], workload: Workload, even: float) -> Iterator[_Shares]:
        """The other samples, shared out whole to leave room on all ranks, and then on as few as can be."""
        rest = sorted(set(range(len(workload.lengths))).difference(chosen))
        costs, ranks = [workload.packed_costs[sample] for sample in rest], _in_turn(chosen, workload)

        def divided(speeds: list[float]) -> _Shares:
            parts = dict(zip(ranks, self._divide(costs, speeds, False), strict=True))
            return [[rest[index] for index in parts[rank]] for rank in range(workload.ranks)]

        yield divided(speeds := [workload.speeds[rank] for rank in ranks])
        needed, totals = (
            sum(workload.packed_costs[sample] for sample in chosen) / even,
            list(accumulate(speeds)),
        )
        if (few := 1 + bisect_right(totals, needed * (1 + _SPARE))) < workload.ranks:
            yield divided([speed * (1 - needed / totals[few - 1]) for speed in speeds[:few]] + speeds[few:])

    def _drafts(self, chosen: list[int], workload: Workload, even: float) -> Iterator[Plan]:
        """Plans that share the other samples out whole, and pour `chosen` into the gaps that are left."""
        ranks, (*earlier, last) = _in_turn(chosen, workload), _rounds(chosen, workload)
        rounds = [pour(each, dict.fromkeys(ranks, ()), workload) or {} for each in earlier]
        for shares in self._shares_around(chosen, workload, even):
            tried = None
            for level in _solo_levels(shares, last, workload):
                filler = {r: _beyond(shares[r], level * workload.speeds[r], workload) for r in ranks}
                if filler != tried and (pieces := pour(last, filler, workload)):
                    yield self._assemble([*rounds, pieces], filler, shares, workload)
                tried = filler

    def _assemble(
        self, rounds: list[Pieces], filler: dict[int, list[int]], shares: _Shares, workload: Workload
    ) -> Plan:
        """The plan that runs each round's pieces in shared microbatches, the last round's with `filler`."""
        splits: list[Split] = []
        together: _Shares = []
        ranks: list[_Shares] = [[] for _ in shares]
        solo = [list(share) for share in shares]
        for pieces in rounds:
            whole = {rank: list(samples) for rank, samples in filler.items() if pieces is rounds[-1]}
            groups: dict[int, list[int]] = {}  # Each rank's entry in `together`.
            for sample, sizes in pieces.items():
                first = next(iter(sizes))
                if len(sizes) == 1:
                    whole.setdefault(first, []).append(sample)
                    solo[first].append(sample)
                    continue
                if first not in groups:
                    together.append([])
                together[-1].append(sample)
                groups |= dict.fromkeys(sizes, together[-1])
                members = tuple(sorted(sizes))
                splits.append(Split(sample, members, zigzag([sizes[rank] for rank in members])))
            for rank, group in groups.items():
                if samples := whole.get(rank):
                    group += samples
                    ranks[rank].append(sorted(samples))
                    solo[rank] = [sample for sample in solo[rank] if sample not in samples]
        if self.refine:
            solo = _refined(solo, workload.free_after(Plan.of(ranks, splits, together).shared), workload)
        packed = self._packed(solo, workload).ranks
        return Plan.of(([*first, *then] for first, then in zip(ranks, packed, strict=True)), splits, together)


@POLICIES.register("auto")
@dataclass(frozen=True)
class AutoPolicy(LbSplit):
    """lb-split, or lb-micro where ranks run in lockstep."""

    def resolved(self, lockstep: bool) -> Policy:
        return (LbMicro if lockstep else LbSplit)(self.partitioner, self.refine)


def _sets_to_split(workload: Workload, even: float) -> Iterator[list[int]]:
    """The samples that no rank can run whole in an even step, with more and more of the next costliest."""
    order = [sample for sample in costliest_first(workload.costs) if workload.lengths[sample] > 1]
    most = even * (1 + workload.cost.split_price.exchange) * max(workload.speeds)
    cap = workload.microbatch_tokens
    overlong = [sample for sample in order if workload.lengths[sample] > cap]
    others = [sample for sample in order if workload.lengths[sample] <= cap]
    needed = sum(workload.costs[sample] > most for sample in others)
    counts = [needed + more for more in (0, 1, -1, 2, 3, workload.ranks // 2, workload.ranks)] + [0]
    counts = [min(count, len(others)) for count in counts if count >= 0 and (count or overlong) and order]
    for count in list(dict.fromkeys(counts))[: max(FEWEST_SETS, SEARCH_SAMPLES // max(len(order), 1))]:
        yield overlong + others[:count]


def _in_turn(chosen: list[int], workload: Workload) -> list[int]:
    """The ranks. Nobody can help a slow one with a part, so under stealing they take turns to lead."""
    turn = chosen[0] % workload.ranks if workload.stealing else 0
    return [*range(turn, workload.ranks), *range(turn)]


def _rounds(samples: list[int], workload: Workload) -> _Shares:
    """`samples` in as many groups as it takes for each to fit one microbatch on every rank."""
    rounds: _Shares = []
    room = 0
    for sample in samples:
        if workload.lengths[sample] > room:
            rounds.append([])
            room = longest_sample(workload.ranks, workload.microbatch_tokens)
        rounds[-1].append(sample)
        room -= workload.lengths[sample]
    return rounds


def _solo_levels(shares: _Shares, poured: list[int], workload: Workload) -> list[float]:
    """Times that a split's ranks might spend by themselves after it. The rest of their work is filler."""
    times = sorted(
        sum(workload.costs[sample] for sample in share) / speed
        for share, speed in zip(shares, workload.speeds, strict=True)
    )
    median, tokens = times[len(times) // 2], sum(map(workload.tokens_of, shares)) or 1
    spare = filling_limit(workload) * workload.ranks - workload.tokens_of(poured)
    filled = [median * max(0.0, 1 - share * spare / tokens) for share in (0.8, 0.5) if spare > 0]
    # The margin covers the rounding of a time that is turned back into a cost.
    return sorted({0.0, *filled, *(times[n * (len(times) - 1) // 3] * (1 + 1e-9) for n in range(4))})


def _beyond(share: list[int], cost: float, workload: Workload) -> list[int]:
    """What is left of `share` once its samples, costliest first, have filled up `cost`."""
    left = []
    for sample in sorted(share, key=workload.costs.__getitem__, reverse=True):
        if workload.costs[sample] <= cost:
            cost -= workload.costs[sample]
        else:
            left.append(sample)
    return left


def _refined(shares: _Shares, starts: list[float], workload: Workload) -> _Shares:
    """Swap and move whole samples, to even out the ends of ranks that can begin at `starts`."""
    samples = [sample for share in shares for sample in share]
    indices = iter(range(len(samples)))
    parts = [[next(indices) for _ in share] for share in shares]
    parts = refine(
        parts, [workload.packed_costs[sample] for sample in samples], workload.speeds, starts=starts
    )
    return [[samples[index] for index in part] for part in parts]


def _least_score(chosen: list[int], workload: Workload, even: float) -> float:
    """About the best that splitting `chosen` can come to: an even step, with two parts for each of them."""
    price, costs = workload.cost.split_price, workload.costs
    more = sum(price.exchange * costs[sample] + 2 * workload.cost(price.part_tokens) for sample in chosen)
    work = sum(costs) + more + workload.cost.overhead * min(len(costs), workload.ranks)
    floor = (workload.least_part + workload.part_overhead) / max(workload.speeds)
    return max(even, work / sum(workload.speeds), floor) * (
        1 + GAIN_PER_PART * 2 * len(chosen) / workload.ranks
    )


def _score(plan: Plan, workload: Workload) -> float:
    """How long the step takes, with penalties for the work that ties ranks together."""
    ends = zip(workload.free_after(plan.shared), plan.solo, workload.speeds, strict=True)
    duration = max(free + sum(map(workload.cost_of, solo)) / speed for free, solo, speed in ends)
    penalty = GAIN_PER_PART * sum(len(split.ranks) for split in plan.splits) / workload.ranks
    if workload.stealing and plan.splits:
        filler = sum(workload.cost_of(each) for shared in plan.shared for each in shared.filler.values())
        penalty += GAIN_FOR_FILLER * filler / sum(workload.costs)
    return duration * (1 + penalty)
