"""What the family `transformers` makes of each kind of layer: its abilities, prices, memory and routers."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import yaml
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from odc import UsageError
from odc.balance.cost import Flops
from odc.models import MODELS, ModelSource, Sampler, pack
from odc.models.abilities import describe
from odc.models.recompute import Fused, Recompute
from odc.schedule.pricing import Pricing
from odc.schedule.routes import TokenSpan, most_states
from tests.models.helpers import CPU, assert_near, materialize, run_reference, samples_of
from tests.schedule.test_architectures import make_reference
from tools import model_table, zoo


def source_of(name, **changes):
    return ModelSource(zoo.make_config(name, **changes).get_text_config().to_dict(), None)


def flops_of(name, **changes):
    return source_of(name, **changes).build(MODELS.create("transformers")).flops


@cache
def model_of(name):
    return materialize(source_of(name), family="transformers")


def test_the_manuals_table_is_what_the_trial_finds():
    manual = model_table.MANUAL.read_text()
    assert model_table.with_table(manual) == manual, "Run: python -m tools.model_table"


def test_a_dry_run_gives_reasons_as_comments():
    text = describe(model_of("qwen3_next"))
    assert "#   Splits: yes\n" in text
    assert "cache: no, Qwen3NextForCausalLM has linear_attention layers\n" in text
    assert yaml.safe_load(text) is None


def test_a_state_is_never_dropped_silently():
    model = model_of("qwen3_next")
    with pytest.raises(UsageError, match="recurrent layers"):
        model(pack(samples_of(9), CPU, spans=[range(4, 9)], attention=object()))


def test_the_sampler_sees_sinks(tmp_path):
    (reference := make_reference("gpt_oss")).save_pretrained(tmp_path)
    prompt = np.arange(3, 23)
    ((rollout,),) = Sampler(1, 4).sample(materialize(ModelSource.from_path(str(tmp_path))), [prompt], [[0]])
    ids = np.concatenate([prompt, rollout.tokens])
    assert_near(torch.tensor(rollout.log_probs), run_reference(reference, [(ids, ids)])[1][-4:])


def test_each_layer_is_priced_by_its_kind():
    per_pair = 12 * 4 * 16
    full, windowed = flops_of("gemma3_text", layer_types=["full_attention"] * 2), flops_of("gemma3_text")
    assert (full.per_token_squared, windowed.per_token_squared) == (per_pair, per_pair / 2)
    assert windowed.per_token - full.per_token == 16 * per_pair
    assert flops_of("gemma3_text", sliding_window=2**15) == full
    assert flops_of("qwen3_5").per_token_squared == per_pair / 2
    assert flops_of("gemma4_text", global_head_dim=32).per_token_squared == per_pair
    assert flops_of("deepseek_v3").per_token_squared == per_pair, "keys have 8 + 8 numbers"


def test_on_a_gpu_all_experts_travel_and_parts_repeat_a_recurrence():
    def cost_of(name, **changes):
        return Pricing(Flops(), flops_of(name, **changes), 2, 1e14, measures=False).cost

    dense, few, many = cost_of("qwen3"), cost_of("qwen3_moe"), cost_of("qwen3_moe", num_experts=64)
    assert dense.overhead_tokens == 1280 < few.overhead_tokens < many.overhead_tokens
    assert Flops().exchange == dense.exchange == many.exchange < cost_of("qwen3_5").exchange


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5", "gemma3_text", "gpt_oss", "deepseek_v3"])
def test_the_estimate_is_near_what_forward_keeps(name):
    model = materialize(source_of(name, intermediate_size=256), family="transformers").bfloat16()
    weights, storages = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def save(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            storages[storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(save, lambda _: None):
        model.hidden_states(pack(samples_of(128), CPU))
    kept = sum(each.nbytes() for each in storages.values())
    assert 0.85 < 128 * 2 * model.activations_per_token / kept < 1.15


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_text"])
def test_a_budget_recomputes_as_few_blocks_as_it_must_and_changes_no_gradient(name):
    model, batch, calls = materialize(source_of(name)), pack(samples_of(40, 9), CPU), []
    for unit in model.units():
        unit.mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    footprint = model.footprint(CPU, torch.float32)
    none, one, _ = footprint.peaks(49, 49)
    assert footprint.tokens_within(none) == 49 < footprint.tokens_within(none, Recompute.BLOCK)
    gradients = []
    for model.fused, recomputed in ((None, 0), (Fused(none), 0), (Fused(one, True), 1), (Fused(0), 2)):
        calls.clear()
        model.zero_grad()
        model(batch).sum().backward()
        assert len(calls) == 2 + recomputed
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
        assert_near(gradients[-1], gradients[0])


def test_ranks_that_share_a_microbatch_recompute_the_same_blocks():
    footprint = model_of("qwen3_next").footprint(CPU, torch.float32)
    budget = footprint.peaks(100, 300)[1]
    for length in (3, 100):
        part = replace(pack(samples_of(length), CPU), attention=object(), largest_part=100, most_keys=300)
        assert (footprint.recomputed_blocks(part, budget), footprint.recomputed_blocks(part, math.inf)) == (
            1,
            0,
        )


def test_the_estimate_covers_what_a_recurrence_keeps_for_many_short_branches():
    tokens = 8 + 32 * 2
    spans = [TokenSpan(0, 8), TokenSpan(0, 2, 0), *[TokenSpan(0, 2, 1)] * 31]
    block = model_of("qwen3_5").footprint(CPU, torch.float32).blocks[0]
    config = source_of("qwen3_5").config
    state_bytes = (
        4 * config["linear_num_value_heads"] * config["linear_key_head_dim"] * config["linear_value_head_dim"]
    )
    assert most_states(spans) == len(spans) + 1
    assert block.at(tokens, tokens, most_states(spans)) - block.at(tokens, tokens) >= len(spans) * state_bytes


_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama4_text", {}), ("gemma4_text", _GEMMA_EXPERTS), ("glm_moe_dsa", {"first_k_dense_replace": 0})],
)
def test_routers_of_other_designs_give_their_logits(name, changes):
    """These return logits last, return probabilities, and run one sample at a time."""
    model, samples, logits = materialize(source_of(name, **changes)), samples_of(11, 5), []
    model.routings = []
    model(pack(samples, CPU))
    (routing,), model.routings = model.routings, None
    for router in (each for each in model.modules() if type(each).__name__.endswith("Router")):
        getattr(router, "proj", router).register_forward_pre_hook(
            lambda layer, args: logits.append(args[0].flatten(0, -2) @ layer.weight.T)
        )
    expected, chosen = 0, 1 if name == "llama4_text" else 2
    for sample in samples:
        logits.clear()
        model(pack([sample], CPU))
        expected += load_balancing_loss_func(tuple(logits), logits[0].shape[1], chosen)
    assert_near(routing.loss(), expected)
    assert routing.load().sum(1).tolist() == [16 * chosen] * 2
