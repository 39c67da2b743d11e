"""Stock transformers models in a plain loop equal one process that takes one sample at a time."""

import logging
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import odc
from odc import UsageError
from odc.balance import Plan, Policy, Split
from odc.models.transformers.layers import plain_forwards
from odc.models.transformers.stock import StockCaller
from tests.models.helpers import SPLITTING
from tests.schedule.helpers import (
    assert_same_gradients,
    check_step,
    log_probs_alone,
    samples_of,
    scheduled,
    train_step,
    twins,
)
from tests.sharding.test_gradients import DEVICES


def is_mixed(plan):
    return any(filler for shared in plan.shared for filler in shared.filler.values())


def splitting(name, device="cpu", recompute=False, attach=None, **options):
    model, reference = twins(name, device)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    with scheduled(model, attach=attach, **options) as scheduler:
        first = check_step(model, reference, scheduler, samples_of(57, 9, 4))
        second = check_step(model, reference, scheduler, samples_of(41, 1, 38, 2, 25, 11, 30, 7, seed=1))
    assert model.config._attn_implementation == reference.config._attn_implementation
    return first.plan, second.plan


@pytest.mark.parametrize(
    ("size", "name"), [(2 + n % 4, name) for n, name in enumerate([*SPLITTING, "gemma2"])]
)
def test_each_model_splits_in_mixed_microbatches(ranks, size, name):
    plans = ranks(size).run(splitting, name)[0]
    assert all(plan.splits for plan in plans)
    assert any(map(is_mixed, plans))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_on_a_gpu(ranks, name):
    assert ranks(3, "cuda").run(splitting, name, "cuda", recompute=True)[0][0].splits


@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True},
        {"recompute": "reentrant"},
        {"steal": True, "speeds": [1, 3, 1, 0.5]},
        {"policy": "split-all"},
        {"cost": {"type": "fitted", "warmup_steps": 0, "window_steps": 1}},
        {"attach": {"sharding": {"type": "hybrid", "group_size": 2}, "deterministic": True}},
    ],
    ids=str,
)
def test_settings_leave_the_result_alone(ranks, options):
    assert ranks(4).run(splitting, "gemma3_text", **options)[0][0].splits


@dataclass(frozen=True)
class Haphazard(Policy):
    """Cuts samples at random into spans on any ranks, and groups them with whole ones at random."""

    splits = True

    def plan(self, workload):
        rng, splits = random.Random(sum(workload.lengths)), []
        ranks, together = [[] for _ in range(workload.ranks)], [[], []]
        for sample, length in enumerate(workload.lengths):
            edges = sorted({0, length, *(rng.randrange(length) for _ in range(rng.randint(0, 6)))})
            parts = {}
            for span in zip(edges, edges[1:], strict=False):  # noqa: RUF007
                parts.setdefault(rng.randrange(workload.ranks), []).append(span)
            if len(parts) > 1:
                splits.append(Split(sample, tuple(parts), tuple(map(tuple, parts.values()))))
            else:
                ranks[next(iter(parts))].append([sample])
            rng.choice([*together, []]).append(sample)
        return Plan.of(ranks, splits, together)


def on_random_layouts():
    model, reference = twins("gemma3_text")
    with scheduled(model, 1000, policy=Haphazard()) as scheduler:
        lengths = (
            [random.Random(f"{seed} {n}").randint(1, 30) for n in range(seed + 2)] for seed in range(6)
        )
        return [check_step(model, reference, scheduler, samples_of(*each)).plan for each in lengths]


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_random_layouts(ranks, size):
    plans = ranks(size).run(on_random_layouts)[0]
    assert any(len(shared.splits) > 1 for plan in plans for shared in plan.shared)
    assert any(map(is_mixed, plans))


def mix_tokens(model):
    """Each token also takes from the one before it, which the config does not show."""
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1))
    )
    return model


def own_attention(model):
    def sharper(*arguments, scaling, **options):
        return sdpa_attention_forward(*arguments, scaling=3 * scaling, **options)

    AttentionInterface.register("sharper", sharper)
    model.config._attn_implementation = "sharper"
    return model


def with_dropout_for_later(model):
    model.config.attention_dropout = 0.1
    return model.eval()


def with_forward_replaced(model):
    """As a library of kernels would do. ODC then cannot reach the layer's recurrence."""
    layer = model.model.layers[0].linear_attn
    layer.forward = plain_forwards(model).get(layer, layer.forward)
    return model


def unable_to_split(name, change):
    model, reference = twins(name, change=change)
    with mock.patch.object(logging.getLogger("odc"), "warning") as warning, scheduled(model) as scheduler:
        plans = [
            check_step(model, reference, scheduler, samples_of(39, 9, 4, 5, seed=n)).plan for n in range(2)
        ]
        with pytest.raises(UsageError, match=r"41 tokens.*It cannot be split: .*ForCausalLM"):
            train_step(model, scheduler, samples_of(41))
    assert not any(
        plan.splits or any(len(each) > 1 for rank in plan.ranks for each in rank) for plan in plans
    )
    return [call.args[0] for call in warning.call_args_list]


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("lfm2", torch.nn.Module.train, "conv layers"),
        ("qwen3_5_text", with_forward_replaced, "relates tokens"),
        ("phimoe", torch.nn.Module.eval, "relates tokens"),
        ("llama", mix_tokens, "this LlamaForCausalLM relates tokens"),
        ("llama", own_attention, "an attention of its own"),
        ("llama", with_dropout_for_later, "attention_dropout=0.1"),
    ],
)
def test_a_model_that_fails_the_trial_trains_whole_samples_and_says_why_once(ranks, name, change, reason):
    (said,), silence = ranks(2).run(unable_to_split, name, change)
    assert reason in said
    assert not silence


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config)


def under_peft():
    model, reference = twins(change=with_lora)
    with scheduled(model) as scheduler:
        return check_step(model, reference, scheduler, samples_of(57, 9, 4)).plan


def test_a_model_that_peft_wraps_splits(ranks):
    assert ranks(2).run(under_peft)[0].splits


def in_bf16(device):
    model, reference = twins("qwen3", device, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with scheduled(model, 200) as scheduler:
        return check_step(model, reference, scheduler, samples_of(250, 9, 4), tolerance=0.1).plan


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision(ranks, device):
    assert ranks(2, device).run(in_bf16, device)[0].splits


def without_peers(transport):
    model, reference = twins()
    with scheduled(model, attach={"transport": transport}) as scheduler:
        for lengths in ((40, 9, 4, 30, 12), (5,)):
            assert not check_step(model, reference, scheduler, samples_of(*lengths)).plan.splits


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (3, "collective")])
def test_one_rank_and_collectives_run_whole_samples(ranks, size, transport):
    ranks(size).run(without_peers, transport)


def around_a_step():
    model, reference = twins()
    ids = torch.arange(12)[None]

    def hooks():
        return [(len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]

    with torch.no_grad():
        model(ids)  # transformers adds hooks of its own on first use.
    before = hooks()
    with scheduled(model, steal=True) as scheduler:
        train_step(model, scheduler, samples_of(57, 9))
        assert (hooks(), model.training) == (before, True)
        with torch.no_grad():
            torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    with pytest.raises(UsageError, match="closed"), scheduler.step([]):
        dist.barrier()


def test_outside_a_step_the_model_is_as_it_was_and_closing_the_engine_closes_the_scheduler(ranks):
    ranks(2).run(around_a_step)


def compiled():
    model, reference = twins("mistral")
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    with scheduled(model) as scheduler:
        return check_step(model, reference, scheduler, samples_of(57, 9, 4)).plan


def test_compiled_blocks_split(ranks):
    assert ranks(2).run(compiled)[0].splits


def scale_logits(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / 4)
    return model


def with_changed_head():
    model, reference = twins(change=scale_logits)
    samples = samples_of(57, 9)
    with scheduled(model) as scheduler, torch.no_grad():
        with scheduler.step(samples) as step:
            results = [microbatch.log_probs(0.5) for microbatch in step]
        torch.testing.assert_close(step.in_order(results), log_probs_alone(reference, samples, 0.5))


def test_log_probs_follow_a_head_that_was_changed(ranks):
    ranks(2).run(with_changed_head)


def from_lengths():
    model, reference = twins()
    samples = samples_of(57, 9, 4)
    with scheduled(model) as scheduler:
        with scheduler.step_of_lengths([57, 9, 4]) as step:
            for microbatch in step:
                microbatch.pack(
                    [(np.array(samples[n]["input_ids"]), samples[n]["labels"]) for n in microbatch.items]
                )
                microbatch.log_probs().sum().backward()
        torch.cat(log_probs_alone(reference, samples)).sum().backward()
        assert_same_gradients(model, reference)
        with pytest.raises(UsageError, match="Count the trained tokens"):
            assert step.trained_tokens
        with pytest.raises(odc.OdcError, match="never run"), scheduler.step_of_lengths([5, 5]) as step:
            list(step)


def test_a_step_of_lengths_runs_what_the_loop_packs(ranks):
    ranks(2).run(from_lengths)


def with_averaging_engine():
    with mock.patch.object(logging.getLogger("odc"), "warning") as warning, odc.attach(twins()[0]) as engine:
        odc.Scheduler(engine, 40)
    return [call.args[0] for call in warning.call_args_list]


def test_an_engine_that_averages_is_pointed_out_once(ranks):
    (said,), silence = ranks(2).run(with_averaging_engine)
    assert "reduce='sum'" in said
    assert not silence


def test_a_config_whose_layers_differ_has_costs():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_text"))
    assert StockCaller(model, model).capabilities.flops.per_token_squared > 0


def under_autocast(cache_enabled):
    model, _ = twins("qwen3")
    with (
        scheduled(model, 48, policy="lb-mini") as scheduler,
        torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled),
    ):
        step, _ = train_step(model, scheduler, samples_of(40, 41, 42, 43))
    assert all(len(microbatches) == 2 for microbatches in step.plan.ranks)
    return torch.cat([each.grad.to_local().flatten() for each in model.parameters()])


def test_one_autocast_may_enclose_all_microbatches(ranks):
    cached, uncached = (ranks(2).run(under_autocast, each) for each in (True, False))
    torch.testing.assert_close(cached, uncached)
