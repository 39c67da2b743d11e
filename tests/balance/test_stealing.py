import dataclasses
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from odc.balance import ClaimGuide, Plan, Workload, make_plan, predict
from odc.balance.conformance import workloads
from odc.balance.cost import Tokens
from odc.balance.policies import LbMicro, LbMini
from odc.balance.simulate.compare import compare
from tests.balance.test_simulator import longalign


def guide(ranks, speeds=()):
    """For ranks whose microbatches have the given costs."""
    lengths = [cost for rank in ranks for cost in rank]
    samples = iter(range(len(lengths)))
    plan = Plan.of([[next(samples)] for _ in rank] for rank in ranks)
    return ClaimGuide(plan, Workload(tuple(lengths), len(ranks), 100, Tokens(), speeds, stealing=True))


def test_an_idle_rank_steals_from_the_one_with_most_time_left():
    three = guide([[5], [9, 2, 2], [9, 6]])
    assert three.next_owner(0, [1, 1, 1]) == 2
    assert three.next_owner(0, [1, 1, 2]) == 1
    assert three.next_owner(0, [2, 7, 2]) is None
    assert guide([[5], [9, 2, 2], [9, 6]], speeds=(1, 0.5, 1)).next_owner(0, [1, 1, 1]) == 1


def test_a_rank_helps_before_it_is_idle_once_another_falls_behind():
    two = guide([[4, 3, 2, 1], [4, 3, 2, 1]])
    assert two.next_owner(0, [1, 1]) == 0
    assert two.next_owner(0, [2, 1]) == 1


def test_a_slow_thief_leaves_a_large_last_microbatch():
    assert guide([[1], [8, 8]], speeds=(0.5, 1)).next_owner(0, [1, 1]) is None
    assert guide([[1], [8, 8]], speeds=(1, 1)).next_owner(0, [1, 1]) == 1


@settings(deadline=None)
@given(workloads(most_samples=20), st.sampled_from([LbMini(), LbMicro()]), st.randoms(use_true_random=True))
def test_each_microbatch_runs_once_in_any_order_of_reads_and_claims(workload, policy, generator):
    workload = dataclasses.replace(workload, stealing=True)
    plan = make_plan(policy, workload)
    counters, ran = [0] * workload.ranks, []

    def worker(rank):
        mine = ClaimGuide(plan, workload)
        while (owner := mine.next_owner(rank, list(counters))) is not None:
            yield  # Others may claim between the read and the add.
            number, counters[owner] = counters[owner], counters[owner] + 1
            if number < len(plan.ranks[owner]):
                ran.append((owner, number))
            yield

    workers = [worker(rank) for rank in range(workload.ranks)]
    while workers:
        if next(chosen := generator.choice(workers), "done"):
            workers.remove(chosen)
    assert sorted(ran) == [(owner, n) for owner, rank in enumerate(plan.ranks) for n in range(len(rank))]
    assert sum(span.tokens for span in predict(plan, workload, collective=False).spans) == sum(
        workload.lengths
    )


@pytest.mark.parametrize("slow", [0, 7])
def test_an_unannounced_rank_at_half_speed_ends_within_15_percent_of_the_bound(slow):
    speeds = [0.5 if rank == slow else 1.0 for rank in range(8)]
    _, without, stealing = compare(longalign(8, 60), {"": LbMini()}, steal=True, true_speeds=speeds).outcomes
    assert without.over_bound > 1.8
    assert 1 <= stealing.over_bound < 1.15


def test_ranks_that_run_as_planned_lose_nothing_and_hardly_steal():
    stolen = Counter()
    for workload in longalign(8, 30):
        stealing = dataclasses.replace(workload, stealing=True)
        plain, fine = (
            predict(make_plan(LbMini(), each), each, collective=False) for each in (workload, stealing)
        )
        assert fine.duration == pytest.approx(plain.duration, rel=0.005)
        stolen.update(span.stolen for span in fine.spans)
    assert stolen[True] < 0.01 * stolen[False]


def test_the_costliest_sample_does_not_always_go_to_the_same_rank():
    for position in range(4):
        lengths = tuple(50 if sample == position else 5 for sample in range(8))
        plan = make_plan(LbMini(), Workload(lengths, 4, 50, Tokens(), stealing=True))
        assert plan.ranks[position] == ((position,),)
