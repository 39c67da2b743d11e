"""The prices that plans go by: guessed for a card, and then measured."""

import random
from types import SimpleNamespace

import pytest
import torch

from odc.balance import Measurement, Plan, Split, Workload
from odc.balance.cost import Flops
from odc.balance.fitted import Fitted, Row
from odc.balance.prices import GpuPrices, PriceMeter, Timing
from odc.models import ModelSource
from odc.schedule import stopwatch
from odc.schedule.pricing import Pricing, flops_per_sm
from odc.schedule.timing import Ran, timings_of

TOKEN_S, CROSSOVER, OVERHEAD, HOST_S = 2e-5, 12_000, 500, 0.08


def pricing_on(flops_per_s, preset="qwen2.5-1.5b", cost=None, measures=True):
    model = ModelSource.from_preset(preset).build()
    return Pricing(cost or Flops(), model.flops, len(model.units()), flops_per_s, measures=measures)


def after_steps(pricing, steps=8, lengths=range(500, 30_000)):
    """On a machine with the prices above, noise and stalls. A host that is ahead waits for its GPU."""
    rng = random.Random(0)
    for step in range(steps):
        timings = []
        for rank in range(8):
            n = rng.choice(lengths)
            seconds = max(TOKEN_S * (OVERHEAD + n + n * n / CROSSOVER), HOST_S) * rng.gauss(1, 0.005)
            seconds += (step < 2) * 3 + (rng.random() < 0.05)
            host_seconds = HOST_S if step == 1 else max(HOST_S, 0.9 * seconds)
            timings.append(Timing(Row(rank, n, n * n, seconds), host_seconds, is_shared=True))
        measurements = [
            Measurement(t.on_device.rank, (t.on_device.tokens,), t.on_device.seconds) for t in timings
        ]
        pricing.learn(measurements, timings.copy)
    return pricing.cost


def test_a_cpu_counts_only_flops():
    cost = after_steps(pricing_on(0))
    assert (cost.overhead, cost.split_price.least_part_tokens) == (0, 0)
    assert cost.crossover == pytest.approx(35_900, rel=0.01)


def test_parts_must_be_larger_the_sooner_a_gpu_is_through_a_layer():
    fast, slow = pricing_on(600e12).cost, pricing_on(300e12).cost
    assert fast.least_part_tokens == pytest.approx(2 * slow.least_part_tokens, abs=1)
    assert pricing_on(600e12, "qwen2.5-7b").cost.least_part_tokens < fast.least_part_tokens / 4
    assert fast.crossover < pricing_on(0).cost.crossover
    assert fast.overhead > 0


def test_a_recurrence_raises_both_the_share_and_the_fixed_price_of_a_part():
    plain, hybrid = (
        GpuPrices.guessed(40_000, 8, TOKEN_S, repeated_share=share).applied_to(Flops()).split_price
        for share in (0, 0.2)
    )
    assert hybrid.exchange == pytest.approx(plain.exchange + 0.2)
    assert hybrid.part_tokens > 2 * plain.part_tokens == 2 * Flops().part_tokens


@pytest.mark.parametrize(
    ("name", "capability", "sms", "peak_tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 312),
        ("NVIDIA L40S", (8, 9), 142, 362),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 165),
        ("NVIDIA H20", (9, 0), 78, 148),
        ("NVIDIA H200", (9, 0), 132, 989),
        ("NVIDIA B200", (10, 0), 148, 2250),
        ("NVIDIA GeForce RTX 5090", (12, 0), 170, 210),
    ],
)
def test_a_card_is_guessed_to_sustain_most_of_its_peak(name, capability, sms, peak_tflops):
    assert 0.5 < sms * flops_per_sm(name, *capability) / 1e12 / peak_tflops < 0.8


def test_measurements_replace_the_guesses():
    cost = after_steps(pricing_on(600e12), steps=64)
    assert cost.crossover == pytest.approx(CROSSOVER, rel=0.1)
    assert cost.overhead_tokens == pytest.approx(OVERHEAD, abs=200)
    assert cost.least_part_tokens + cost.overhead_tokens == pytest.approx(1.2 * HOST_S / TOKEN_S, rel=0.1)


def test_the_price_of_attention_moves_only_where_attention_stands_out_from_the_noise():
    def measured(crossover, lengths, seed):
        meter, rng = PriceMeter(GpuPrices(crossover, TOKEN_S, OVERHEAD, 0.01)), random.Random(seed)
        for _ in range(8):
            drawn = rng.choices(lengths, k=8)
            seconds = [TOKEN_S * (OVERHEAD + n + n * n / CROSSOVER) * rng.gauss(1, 0.04) for n in drawn]
            rows = [Row(rank, n, n * n, seconds[rank]) for rank, n in enumerate(drawn)]
            prices = meter.updated([Timing(row, 0.01, is_shared=True) for row in rows])
        return prices.crossover

    for seed in range(10):
        assert 1 / 1.5 < measured(CROSSOVER, range(500, 2000), seed) / CROSSOVER < 1.5
        for guess in (CROSSOVER / 4, CROSSOVER * 4):
            assert 1 / 1.5 < measured(guess, range(500, 30_000), seed) / CROSSOVER < 1.5


def test_steps_at_the_hosts_pace_say_nothing_of_the_gpus():
    guess = pricing_on(600e12).cost
    cost = after_steps(pricing_on(600e12), lengths=range(10, 100))
    assert (cost.crossover, cost.overhead_tokens) == (guess.crossover, guess.overhead_tokens)
    assert cost.least_part_tokens < guess.least_part_tokens / 4


def test_equal_lengths_keep_the_guessed_shape():
    guess, cost = pricing_on(600e12).cost, after_steps(pricing_on(600e12), lengths=[9000])
    assert cost.crossover == pytest.approx(guess.crossover, rel=0.1)
    assert cost.overhead_tokens == pytest.approx(guess.overhead_tokens, rel=0.1)


def test_deterministic_runs_and_the_users_own_prices_stay_fixed():
    assert after_steps(pricing_on(600e12, measures=False)) == pricing_on(600e12).cost
    own = Flops(crossover=7, overhead_tokens=8, least_part_tokens=9)
    assert after_steps(pricing_on(600e12, cost=own)) == own


def test_a_cost_model_that_learns_keeps_what_it_has_learnt():
    cost = after_steps(pricing_on(600e12, cost=Fitted()))
    assert cost(CROSSOVER) == pytest.approx(2 * CROSSOVER * TOKEN_S, rel=0.05)
    assert cost.least_part_tokens < 2 * HOST_S / TOKEN_S


def test_a_part_counts_what_it_adds_to_its_context():
    split = Split(0, (0, 1), (((0, 2), (8, 10)), ((2, 8),)))
    plan = Plan.of([[[1]], [[2]]], [split], together=[[0, 1]])
    workload = Workload((10, 3, 5), 2, 10, Flops(exchange=0.1))
    shared = Ran(True, 0, 0, True, 0.5, 1.0, 3.0)
    by_rank = [[shared], [shared._replace(had_backward=False), Ran(False, 1, 0, True, 0.25, 3.0, 4.0)]]
    assert timings_of(plan, workload, by_rank) == [
        (pytest.approx((0, 3 + 1.1 * 4, 9 + 1.1 * (4 + 36), 2.0)), 0.5, True),
        ((1, 5, 25, 1.0), 0.25, False),
    ]


def test_a_few_balanced_steps_just_above_the_hosts_pace_do_not_pass_for_overhead():
    pricing, rng = pricing_on(600e12), random.Random(0)
    guess = pricing.cost
    for n, stall in [
        (500, 0),
        (500, 0),
        (4200, 0.02),
        (4500, 0.015),
        (500, 0),
        (5200, 0),
        (4300, 0.02),
        (500, 0),
    ]:
        seconds = max(TOKEN_S * (guess.overhead_tokens + guess(n)), HOST_S) + stall
        rows = [Row(rank, n, n * n, seconds * rng.gauss(1, 0.005)) for rank in range(8)]
        pricing.learn([], [Timing(row, HOST_S, is_shared=True) for row in rows].copy)
    assert pricing.cost.overhead_tokens < 2 * guess.overhead_tokens


@pytest.mark.parametrize(("waiting", "expected"), [(0, 6 * 3), (4, 7 * 3), (6, 7 * 4)])
def test_a_hosts_time_leaves_out_its_waits_for_the_gpu(monkeypatch, waiting, expected):
    """A block takes 1 forward and 2 backward, and the backward of the first `waiting` blocks waits too."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Block(torch.nn.Identity):
        def forward(self, hidden):
            clock.now += 1
            hidden, seconds = hidden * 1, 2 + 100 * (self in blocks[:waiting])
            hidden.register_hook(lambda _: setattr(clock, "now", clock.now + seconds))
            return hidden * 1

    blocks = [Block() for _ in range(6)]
    timer = stopwatch.QueueingTimer(blocks)
    timer.hooks()
    torch.nn.Sequential(*blocks)(torch.ones((), requires_grad=True)).backward()
    assert timer.read() == expected
