import math
import random

import pytest

from odc.balance import COST_MODELS, DISTRIBUTIONS, Measurement, Workload, lower_bound, make_plan, predict
from odc.balance.cost import Flops
from odc.balance.fitted import Fitted
from odc.balance.policies import LbMini
from odc.errors import UsageError


def test_flops_takes_the_models_crossover_unless_the_user_gave_one():
    assert COST_MODELS.create("flops").for_model(100)(200) == 600
    assert COST_MODELS.create({"type": "flops", "crossover": 200}).for_model(100)(200) == 400
    assert COST_MODELS.create("fitted").for_model(100)(200) == 600
    assert COST_MODELS.create("tokens").for_model(100)(200) == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "flops", "crossover": 0}, "crossover=0"),
        ({"type": "fitted", "crossover": math.nan}, "crossover=nan"),
        ({"type": "fitted", "window_steps": 0}, "window_steps=0"),
        ({"type": "fitted", "state": 1}, "Unknown key"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        COST_MODELS.create(options)


def seconds(lengths, terms=(0.05, 2e-5, 2e-9)):
    return terms[0] + sum(terms[1] * n + terms[2] * n * n for n in lengths)


def workload_of(step, cost):
    return Workload(tuple(DISTRIBUTIONS["longalign-like"].sample(32, step)), 4, 65_536, cost, cost.speeds(4))


def trained(time, steps=14, cost=None):
    """The model after planning, and being told `time(step, rank, lengths)`, as in training."""
    cost = cost or Fitted()
    for step in range(steps):
        workload = workload_of(step, cost)
        plan = make_plan(LbMini(), workload)
        ran = [(r, tuple(workload.lengths[s] for s in each)) for r in range(4) for each in plan.ranks[r]]
        cost = cost.updated([Measurement(rank, lengths, time(step, rank, lengths)) for rank, lengths in ran])
    return cost


def test_the_fit_finds_all_three_terms():
    cost = trained(lambda step, rank, lengths: seconds(lengths, (0.5, 2e-5, 2e-9)))
    assert cost.overhead == pytest.approx(0.5, rel=0.03)
    for length in (8000, 60_000):
        assert cost(length) == pytest.approx(seconds([length], (0, 2e-5, 2e-9)), rel=0.03)
    assert cost.speeds(4) is None


def test_the_fit_survives_slow_first_steps_noise_and_stalls():
    generator = random.Random(0)

    def time(step, rank, lengths):
        stall = 20 if step < 4 or generator.random() < 0.1 else 1
        return seconds(lengths) * generator.gauss(1, 0.03) * stall

    cost = trained(time, steps=18)
    for lengths in ([60_000], [30_000] * 2, [8000] * 7):
        assert cost.overhead + sum(map(cost, lengths)) == pytest.approx(seconds(lengths), rel=0.05)
    assert cost.speeds(4) is None


def test_a_slow_rank_is_found_given_less_and_forgiven_once_it_recovers():
    cost = trained(lambda step, rank, lengths: seconds(lengths) * (2 if rank == 2 else 1))
    assert cost.speeds(4) == pytest.approx((1, 1, 0.5, 1), rel=0.02)
    workload = workload_of(99, cost)
    truth = Workload(workload.lengths, 4, 65_536, Flops(crossover=10_000), (1, 1, 0.5, 1))
    duration = predict(make_plan(LbMini(), workload), truth, collective=False).duration
    assert duration < 1.03 * lower_bound(truth.costs, truth.speeds)
    assert trained(lambda step, rank, lengths: seconds(lengths), cost=cost).speeds(4) is None


@pytest.mark.parametrize(
    "time",
    [lambda lengths: 1.0, lambda lengths: 1e6 / sum(lengths), lambda lengths: sum(map(math.sqrt, lengths))],
)
def test_costs_stay_positive_and_rising_whatever_the_times(time):
    cost = trained(lambda step, rank, lengths: time(lengths), steps=6)
    assert cost.overhead >= 0
    assert 0 < cost(1) < cost(1000) < cost(10**6) < math.inf


def test_the_prior_settles_what_identical_microbatches_leave_open():
    cost = Fitted(crossover=1000, warmup_steps=0).updated([Measurement(0, (1000,), 2.0)] * 8)
    assert (cost.overhead, cost(1000), cost(2000)) == pytest.approx((0, 2, 6), abs=1e-6)


def test_it_is_flops_until_it_has_usable_measurements():
    useless = [Measurement(0, (), 1.0), Measurement(0, (5,), 0.0), Measurement(1, (5,), math.nan)] * 8
    assert Fitted(warmup_steps=0).updated(useless).updated([])(5000) == Flops()(5000)
    assert trained(lambda step, rank, lengths: seconds(lengths), steps=2)(5000) == Flops()(5000)


def test_updating_is_pure_and_ignores_the_order_of_measurements():
    generator = random.Random(1)
    measurements = [Measurement(n % 3, (100 * n,), n * generator.uniform(1, 1.2)) for n in range(1, 30)]
    start = Fitted(warmup_steps=0)
    assert start.updated(measurements) == start.updated(reversed(measurements)) != start
    assert start == Fitted(warmup_steps=0)
    assert COST_MODELS.create(COST_MODELS.describe(start.updated(measurements))) == start


@pytest.mark.parametrize("name", ["tokens", "flops", "fitted"])
def test_a_device_fills_in_only_the_prices_that_were_left_open(name):
    prices = {"overhead_tokens": 100, "least_part_tokens": 500}
    assert COST_MODELS.create(name).overhead == 0
    open_, given = (COST_MODELS.create({"type": name, **each}) for each in ({}, dict.fromkeys(prices, 0)))
    assert open_.for_device(**prices).overhead == open_(100)
    assert open_.for_device(**prices).split_price.least_part_tokens == 500
    assert given.for_device(**prices) == given
    for key in prices:
        with pytest.raises(UsageError, match=key):
            COST_MODELS.create({"type": name, key: -1})
