import pytest

from odc.balance.cost import Flops
from odc.models import ModelSource
from odc.schedule.planner import priced


def prices_on(flops_per_s, preset="qwen2.5-1.5b"):
    model = ModelSource.from_preset(preset).build()
    return priced(Flops(), model.flops, len(model.units()), flops_per_s)


def test_a_cpu_counts_only_flops():
    cost = prices_on(0)
    assert (cost.overhead, cost.split_price.least_part_tokens) == (0, 0)
    assert cost.crossover == pytest.approx(35_900, rel=0.01)


def test_parts_must_be_larger_the_sooner_a_gpu_is_through_a_layer():
    fast, slow = prices_on(600e12), prices_on(300e12)
    assert fast.least_part_tokens == pytest.approx(2 * slow.least_part_tokens, abs=1)
    assert prices_on(600e12, "qwen2.5-7b").least_part_tokens < fast.least_part_tokens / 4
    assert fast.crossover < prices_on(0).crossover
    assert fast.overhead > 0
