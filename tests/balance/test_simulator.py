import statistics

import pytest

from odc.balance import DISTRIBUTIONS, Plan, Workload, predict
from odc.balance.cost import Flops, Tokens
from odc.balance.policies import LbMicro, LbMini, LocalSort
from odc.balance.simulate.compare import compare
from odc.errors import UsageError

PLAN = Plan.of([[[0], [1]], [[2], [3]], []])
LENGTHS = (4, 1, 2, 3)


def longalign(samples_per_rank, steps):
    draw = DISTRIBUTIONS["longalign-like"].sample
    return [
        Workload(tuple(draw(8 * samples_per_rank, seed)), 8, 65_536, Flops(42_000)) for seed in range(steps)
    ]


def test_collectives_wait_at_every_microbatch_and_odc_only_at_the_end():
    workload = Workload(LENGTHS, 3, 10, Tokens())
    collective, odc = (predict(PLAN, workload, collective=each) for each in (True, False))
    assert [span[:3] for span in collective.spans] == [(0, 0, 4), (1, 0, 2), (0, 4, 5), (1, 4, 7)]
    assert (collective.duration, collective.idle) == (7, pytest.approx(11 / 21))
    assert (odc.duration, odc.idle) == (5, pytest.approx(1 / 3))


def test_true_speeds_replace_those_that_the_planner_was_told():
    workload = Workload(LENGTHS, 3, 10, Tokens(), speeds=(0.5, 1, 1))
    assert predict(PLAN, workload, collective=False).busy == (10, 5, 0)
    assert predict(PLAN, workload, collective=False, true_speeds=(1, 0.25, 1)).busy == (5, 20, 0)


def test_each_microbatch_but_an_empty_one_pays_the_overhead():
    class WithOverhead(Tokens):
        overhead = 10

    assert predict(PLAN.padded(), Workload(LENGTHS, 3, 10, WithOverhead()), collective=False).busy == (
        25,
        25,
        0,
    )


def test_an_empty_step_takes_no_time():
    timeline = predict(Plan.of([[], []]), Workload((), 2, 10, Tokens()), collective=True)
    assert (timeline.duration, timeline.idle) == (0, 0)


def test_stealing_under_collectives_is_refused():
    with pytest.raises(UsageError, match="cannot steal work under collectives"):
        predict(PLAN, Workload(LENGTHS, 3, 10, Tokens(), stealing=True), collective=True)


# Wan et al., "Revisiting Parameter Server in LLM Post-Training": 1.5B model, LongAlign, 8 GPUs.
@pytest.mark.parametrize(
    ("samples_per_rank", "local_sort", "lb_micro", "lb_mini"),
    [(1, 0.67, 0.67, 0.67), (2, 0.61, 0.53, 0.49), (4, 0.52, 0.35, 0.15), (8, 0.43, 0.22, 0.00)],
)
def test_idle_shares_are_within_seven_points_of_the_papers(samples_per_rank, local_sort, lb_micro, lb_mini):
    policies = {"local-sort": LocalSort(), "lb-micro": LbMicro(), "lb-mini": LbMini()}
    comparison = compare(longalign(samples_per_rank, 300), policies)
    outcomes = {(each.policy, each.communication): each for each in comparison.outcomes}
    assert outcomes["local-sort", "collective"].idle == pytest.approx(local_sort, abs=0.07)
    assert outcomes["lb-micro", "collective"].idle == pytest.approx(lb_micro, abs=0.07)
    assert outcomes["lb-mini", "odc"].idle == pytest.approx(lb_mini, abs=0.07)
    assert 1 <= outcomes["lb-mini", "odc"].over_bound < 1.01


def test_weakening_a_policy_leaves_the_baseline_as_it_was():
    steps = longalign(4, 20)
    weak = compare(steps, {"lb-micro": LbMicro(partitioner="greedy", refine=False)})
    assert weak.outcomes[0].speedup < 0.95
    assert weak.bound_speedup == compare(steps, {"lb-micro": LbMicro()}).bound_speedup


@pytest.mark.parametrize(
    ("name", "mean"), [("longalign-like", 16_540), ("swe-smith-like", 34_724), ("aime-like", 9066)]
)
def test_synthetic_lengths_have_the_papers_means(name, mean):
    lengths = DISTRIBUTIONS[name].sample(20_000)
    assert statistics.fmean(lengths) == pytest.approx(mean, rel=0.02)
    assert max(lengths) <= DISTRIBUTIONS[name].longest
