"""`train.kernels=fused` in the whole trainer."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from odc.errors import UsageError
from odc.models import ModelSource, Segments, pack
from odc.models.fused import cudnn
from odc.models.fused.attention import FusedKernel
from odc.models.fused.memory import Fused, Recompute
from odc.training import Config
from odc.training.inputs import load_inputs
from odc.training.optim import local_gradients
from odc.training.parallel import Fit
from odc.training.warmup import load_kernels
from tests.models.helpers import CPU, assert_near, samples_of
from tests.training.reference import make_rows, save_model, write_rows
from tests.training.test_parity import UNEVEN, check
from tests.training.test_trainer import trainer_for


@pytest.mark.parametrize(
    ("device", "balance"),
    [
        ("cpu", "split-all"),
        pytest.param("cuda", "lb-mini", marks=pytest.mark.gpu),
        pytest.param("cuda", "split-all", marks=pytest.mark.gpu),
    ],
)
def test_a_run_equals_transformers(ranks, tmp_path, device, balance):
    folder, sections = save_model(tmp_path / "model", "qwen3"), {"balance": {"type": balance}}
    check(
        ranks(3, device),
        tmp_path,
        folder,
        UNEVEN[7:13],
        3,
        device=device,
        train={"kernels": "fused"},
        **sections,
    )


@pytest.mark.gpu
def test_kernels_load_before_the_first_step():
    model = ModelSource.from_preset("tiny", hidden_size=256).build()
    arch, device = model.arch, torch.device("cuda", torch.cuda.current_device())
    load_kernels(model, Fit(torch.bfloat16, 5000, False, Fused(equal_weights=True)), 9000)
    planned = cudnn._plan.cache_info().misses
    whole = [[128], [4096], [5000], [200, 3], [500] * 10, [130] + [70] * 63]
    for queries, keys in [*zip(whole, whole, strict=True), ([200], [201]), ([200], [9000]), ([4500], [9000])]:
        query, key = (
            torch.ones(sum(n), heads, arch.head_size, device=device).bfloat16().requires_grad_()
            for n, heads in ((queries, arch.heads), (keys, arch.key_heads))
        )
        segments = Segments.of(queries, device), Segments.of(keys, device)
        FusedKernel(0, arch.attention_scales[0])(query, key, key, *segments).sum().backward()
    assert cudnn._plan.cache_info().misses == planned


def config_of(tmp_path, lengths, train=None, **sections):
    data = {"path": write_rows(tmp_path / "rows.jsonl", make_rows(lengths)), "max_length": max(lengths)}
    train = {"kernels": "fused", "steps": 1} | (train or {})
    return {"model": {"preset": "tiny"}, "data": data, "train": train} | sections


def gradients_within(values, budget):
    with trainer_for(Config.from_dict(values)) as trainer:
        levels = []
        if budget:
            trainer.model.fuse(dataclasses.replace(trainer.fit.fused, activation_bytes=budget))
        for unit in trainer.model.units():
            unit.register_forward_pre_hook(lambda _, args: levels.append(args[3]))
        next(trainer.steps())
        dist.barrier()
        return torch.cat([each.flatten() for each in local_gradients(trainer.model)]), levels


def test_unequal_parts_of_a_sample_recompute_differently_and_agree(ranks, tmp_path):
    balance = {"type": "split-all", "speeds": [1, 3, 20]}
    values = config_of(tmp_path, [120], {"microbatch_tokens": 100, "device": "cpu"}, balance=balance)
    footprint = load_inputs(Config.from_dict(values)).model.footprint(CPU, torch.float32)
    budget = footprint.peak([Recompute.BLOCK, Recompute.MLP], 100, 240)  # The largest part has 100 tokens.
    fused = ranks(3).run(gradients_within, values, budget)
    values["train"]["kernels"] = "plain"
    for (actual, _), (expected, _) in zip(fused, ranks(3).run(gradients_within, values, None), strict=True):
        assert_near(actual, expected)
    assert fused[0][1] == [Recompute.BLOCK, Recompute.NOTHING]
    assert fused[2][1] == [Recompute.BLOCK, Recompute.MLP]


def fit_of(values, device="cpu", memory_bytes=85e9):
    config = Config.from_dict(values)
    world = SimpleNamespace(
        device=torch.device(device),
        group=SimpleNamespace(size=1),
        memory_bytes=memory_bytes,
        ranks_per_host=1,
    )
    inputs = load_inputs(config)
    return Fit.of(config, inputs, world), inputs.model


def test_one_80_gb_card_never_repeats_attention_up_to_64k_tokens(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    values = config_of(tmp_path, [9], model={"preset": "qwen2.5-1.5b"})
    fit, model = fit_of(values, "cuda")
    assert fit.microbatch_tokens == fit.packing_tokens == 16_384
    assert 8192 < fit_of(values, "cuda", 60e9)[0].microbatch_tokens < 16_384
    footprint = model.footprint(torch.device("cuda"), fit.dtype)
    most = [max(footprint.plan(pack(samples_of(n), CPU), fit.fused)) for n in (16_384, 65_536)]
    assert most == [Recompute.NOTHING, Recompute.MLP]


def test_short_samples_are_not_packed_up_to_the_longest(tmp_path):
    fit, _ = fit_of(config_of(tmp_path, [9, 1500]))
    assert (fit.microbatch_tokens, fit.packing_tokens) == (1500, 1024)
    assert fit_of(config_of(tmp_path, [9, 1500], {"microbatch_tokens": 2000}))[0].packing_tokens is None


@pytest.mark.parametrize(
    ("device", "family", "is_fused"),
    [("cuda", "gpt", True), ("cuda", "transformers", False), ("cpu", "gpt", False)],
)
def test_the_default_is_fused_where_that_gains(monkeypatch, tmp_path, device, family, is_fused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    values = config_of(tmp_path, [9], model={"preset": "tiny", "type": family})
    del values["train"]["kernels"]
    assert (fit_of(values, device)[0].fused is not None) == is_fused


def test_the_config_decides_the_options(tmp_path):
    assert fit_of(config_of(tmp_path, [9], {"kernels": "plain"}))[0].fused is None
    for recompute in (True, False):
        fit, _ = fit_of(config_of(tmp_path, [9], {"recompute": recompute}))
        assert (fit.recompute, fit.fused.activation_bytes, fit.fused.equal_weights) == (
            recompute,
            math.inf,
            True,
        )
    rows = [{"input_ids": [1, 2, 3], "group": 0, "reward": reward} for reward in (0, 1)]
    values = config_of(tmp_path, [9], objective="grpo") | {
        "data": {"path": write_rows(tmp_path / "rl.jsonl", rows)}
    }
    assert not fit_of(values)[0].fused.equal_weights
    with pytest.raises(UsageError, match=r"train\.kernels=plain"):
        fit_of(config_of(tmp_path, [9], model={"preset": "tiny", "type": "transformers"}))


@pytest.mark.parametrize("recompute", [False, True])
def test_running_out_of_memory_names_the_settings(recompute):
    fit = Fit(torch.bfloat16, 4096, recompute)
    with (
        pytest.raises(UsageError, match=r"train\.microbatch_tokens \(now 4096\)") as caught,
        fit.naming_what_to_change(),
    ):
        raise torch.OutOfMemoryError
    assert ("train.recompute" in str(caught.value)) != recompute
