"""Cuts samples into parts that bring the ranks of a shared microbatch up to one level.

The samples are poured over the ranks one after another, and one that overflows a rank goes on in the next
(McNaughton's wrap-around rule). So a rank usually gets a part of one sample or of two.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from odc.balance.plan import Workload

Pieces = dict[int, dict[int, int]]
"""For each sample, how many of its tokens each rank holds. One that a single rank holds is whole."""

_PRECISION = 1.002  # The search ends when the level is known to within this factor.


def pour(samples: Sequence[int], filler: Mapping[int, Sequence[int]], workload: Workload) -> Pieces | None:
    """`samples` at the lowest level that takes them, or None if the token cap leaves them no room.

    `filler` has the ranks that may take part, each with the whole samples that it already holds.
    """
    basin, speeds = _Basin(samples, filler, workload), workload.speeds
    cost = sum(workload.costs[sample] for sample in samples)
    ample = cost * (1 + workload.cost.split_price.exchange_across_hosts) + workload.least_part
    ample += max(basin.loads.values(), default=0.0) + (len(samples) + 2) * workload.part_overhead
    low, high = cost / sum(speeds), 2 * ample / min(speeds)
    best = basin.fill(high)
    while best is not None and high > _PRECISION * low > 0:
        level = math.sqrt(low * high)
        if (pieces := basin.fill(level)) is None:
            low = level
        else:
            high, best = level, pieces
    return best


def filling_limit(workload: Workload) -> int:
    """How far whole samples may fill a shared microbatch. Up to its least cost, they are free."""
    return min(
        max(workload.packed_to, workload.cost.split_price.least_part_tokens), workload.microbatch_tokens
    )


class _Basin:
    def __init__(
        self, samples: Sequence[int], filler: Mapping[int, Sequence[int]], workload: Workload
    ) -> None:
        self._workload, self._samples = workload, sorted(samples, key=workload.costs.__getitem__)
        self._per_part = workload.part_overhead - workload.cost.overhead
        self.loads = {rank: sum(workload.costs[sample] for sample in each) for rank, each in filler.items()}
        self._tokens = {
            rank: filling_limit(workload) - workload.tokens_of(each) if each else workload.microbatch_tokens
            for rank, each in filler.items()
        }
        # The ranks with the most room come first, so that there are as few parts as can be.
        order = sorted(
            filler, key=lambda rank: (workload.hosts[rank], self.loads[rank], -workload.speeds[rank])
        )
        self._hosts = [list(ranks) for _, ranks in groupby(order, workload.hosts.__getitem__)]

    def fill(self, level: float) -> Pieces | None:
        """The pieces, if every rank can end the microbatch by the time `level`."""
        workload, per_part, price = self._workload, self._per_part, self._workload.cost.split_price
        costs, lengths, waiting = workload.costs, workload.lengths, list(self._samples)
        pieces: Pieces = {}
        sample, left, factor = 0, 0, 1.0
        for ranks in self._hosts:
            rooms = self._rooms(ranks, level)
            in_host = sum(rooms.values())
            for rank, room in rooms.items():
                tokens, in_host = self._tokens[rank], in_host - room
                # A part is not made if it would compute for less than its fixed price.
                while (left or waiting) and tokens > 0 and room >= per_part:
                    if not left:
                        # The costliest sample that stays within this host, or else the cheapest to cross.
                        most = (in_host + room) / (1 + price.exchange)
                        fitting = bisect.bisect_right(waiting, most, key=costs.__getitem__)
                        toll = (price.exchange_across_hosts - price.exchange) * costs[waiting[0]]
                        if not fitting and in_host + room < toll:
                            break
                        sample = waiting.pop(max(fitting - 1, 0))
                        left, pieces[sample] = lengths[sample], {}
                        factor = 1 + (price.exchange if fitting else price.exchange_across_hosts)
                    per_token = factor * costs[sample] / lengths[sample]
                    if not (size := min(left, tokens, int(room / per_token) if per_token else left)):
                        break
                    pieces[sample][rank] = size
                    left, tokens, room = left - size, tokens - size, room - size * per_token - per_part
        return None if left or waiting else pieces

    def _rooms(self, ranks: list[int], level: float) -> dict[int, float]:
        """The cost that each rank can still take on, once it has paid for the microbatch and for one part."""
        workload = self._workload
        capacities = ((rank, level * workload.speeds[rank] - workload.part_overhead) for rank in ranks)
        rooms = ((rank, each - self.loads[rank]) for rank, each in capacities if each >= workload.least_part)
        return {rank: room for rank, room in rooms if room >= self._per_part}
