"""Work stealing: whose microbatch a rank should claim next.

Each rank has one counter, zero at the start of a step. Owner and thieves alike claim by fetch-and-add:
whoever draws n runs microbatch n of that rank, if it has so many. The counters alone make each microbatch run
exactly once. The choice made here only decides how soon the step ends, so it may rest on stale counts.
"""

import numpy as np
from numpy.typing import ArrayLike

from odc.balance.plan import Plan, Workload


class ClaimGuide:
    """Built once a step. It holds no state: its answers depend on their arguments alone.

    Each rank runs its parts of split samples, which are never stolen, and then:

        while (owner := guide.next_owner(rank, read_counters())) is not None:
            number = fetch_and_add(owner)
            if number < len(plan.ranks[owner]):
                run(plan.ranks[owner][number])
    """

    def __init__(self, plan: Plan, workload: Workload, *, solo: bool = False) -> None:
        """With `solo`, claims are of `plan.solo`, for a caller that fills its shared microbatches up."""
        claimed = plan.solo if solo else plan.ranks
        self._counts = np.array([len(rank) for rank in claimed])
        self._speeds = np.array(workload.speeds)
        # A column of zeros follows the longest row, so that "next" and "previous" always exist.
        self._times = np.zeros((workload.ranks, self._counts.max() + 1))
        for rank, microbatches in enumerate(claimed):
            self._times[rank, : len(microbatches)] = [workload.cost_of(each) for each in microbatches]
        self._times /= self._speeds[:, None]
        self._left = self._times[:, ::-1].cumsum(axis=1)[:, ::-1]
        self._splits_end = np.array(workload.free_after(plan.shared))

    def next_owner(self, rank: int, claimed: ArrayLike) -> int | None:
        """The rank whose counter `rank` should add to, given all counters, or None if `rank` is done.

        Never None while `rank` has unclaimed microbatches of its own.

        Ask before every microbatch, not only once idle. Plans run costliest first, so a rank that helps as
        soon as another falls behind takes its large microbatches, and leaves the small ones to end the step.
        """
        ranks = np.arange(len(self._counts))
        position = np.minimum(claimed, self._counts)
        has_own = position[rank] < self._counts[rank]
        if has_own and position[rank] == 0:
            return rank

        left, upcoming = self._left[ranks, position], self._times[ranks, position]
        # A rank that has claimed nothing is still held by its splits. The asker's progress tells how long.
        now = self._splits_end[rank] + self._left[rank, 0] - left[rank]
        held = np.where(position == 0, np.maximum(self._splits_end - now, 0.0), 0.0)
        # A slow thief leaves a microbatch that it would still be running when its owner had finished all.
        running = np.where(position == 0, self._splits_end, self._times[ranks, position - 1])
        in_time = upcoming * (self._speeds / self._speeds[rank]) <= left + np.maximum(running / 2, held)
        backlog = np.where(in_time & (left > 0), left + held, 0.0)
        owner = int(backlog.argmax())
        if has_own:
            # The margin keeps ranks that run as planned from trading work.
            return owner if backlog[owner] - held[owner] > left[rank] + upcoming[rank] / 2 else rank
        return owner if backlog[owner] > 0 else None
