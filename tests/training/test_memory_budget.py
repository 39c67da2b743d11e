"""What `auto` comes to, on imagined devices."""

import math
from types import SimpleNamespace

import pytest
import torch

from odc import UsageError
from odc.kernels.fused import ops
from odc.models import pack
from odc.models.recompute import Recompute
from odc.training import Config
from odc.training.inputs import load_inputs
from odc.training.memory_budget import DeviceSettings
from tests.models.helpers import CPU, samples_of
from tests.models.test_fused_training import config_of
from tests.training.reference import write_rows


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(ops.mlp, "gate", lambda _: None)
    monkeypatch.setattr(ops, "obstacle_on", lambda _, real=ops.obstacle_on: real(CPU))


def fit_of(values, device="cpu", memory_bytes=85e9, ranks=1, hosts=1):
    config = Config.from_dict(values)
    world = SimpleNamespace(
        device=torch.device(device),
        group=SimpleNamespace(size=ranks, rank=0, exchange=lambda value: [None] * (ranks - 1) + [value]),
        memory_bytes=memory_bytes,
        ranks_per_host=ranks // hosts,
    )
    inputs = load_inputs(config)
    return DeviceSettings.of(config, inputs, world), inputs.model


def test_one_80_gb_card_never_repeats_attention_up_to_64k_tokens(tmp_path):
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
    assert fit_of(config_of(tmp_path, [9, 1500]), ranks=4, hosts=2)[0].packing_tokens is None
    assert fit_of(config_of(tmp_path, [9, 1500], {"microbatch_tokens": 2000}))[0].packing_tokens is None


@pytest.mark.parametrize(
    ("device", "family", "is_fused"),
    [("cuda", "gpt", True), ("cuda", "transformers", True), ("cpu", "gpt", False)],
)
def test_the_default_is_fused_where_that_gains(tmp_path, device, family, is_fused):
    values = config_of(tmp_path, [9], model={"preset": "tiny", "type": family})
    del values["train"]["kernels"]
    assert (fit_of(values, device)[0].fused is not None) == is_fused


def test_without_a_compiler_the_default_is_plain_and_fused_is_refused(monkeypatch, tmp_path, caplog):
    def fail(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(ops.mlp, "gate", fail)
    assert fit_of(config_of(tmp_path, [9], {"kernels": "auto"}), "cuda", ranks=2)[0].fused is None
    assert "Failed to find C compiler. This run takes the slower" in caplog.text
    with pytest.raises(UsageError, match=r"C compiler.*train\.kernels=plain"):
        fit_of(config_of(tmp_path, [9]), "cuda")


@pytest.mark.parametrize("kernels", ["fused", "plain"])
def test_one_rank_keeps_its_cast_weights_only_if_there_is_room(tmp_path, kernels):
    def casts_once(preset):
        model = {"preset": preset, "lora": {"rank": 8, "merge": True}}
        return fit_of(config_of(tmp_path, [9], {"kernels": kernels}, model=model), "cuda")[0].casts_once

    assert casts_once("qwen2.5-1.5b")
    assert not casts_once("qwen2.5-14b")


def test_a_sample_that_no_gpu_holds_is_split_into_parts_that_fit(tmp_path):
    values = config_of(tmp_path, [131_072], model={"preset": "qwen2.5-14b"}, balance="lb-split")
    fit, model = fit_of(values, "cuda", ranks=16)
    assert 131_072 / 16 < fit.microbatch_tokens < 131_072 / 2
    footprint = model.footprint(torch.device("cuda"), fit.dtype)
    peak = footprint.peak([Recompute.BLOCK] * model.arch.layers, fit.microbatch_tokens, 2 * 131_072)
    assert 0.99 * fit.fused.activation_bytes < peak <= fit.fused.activation_bytes
    assert fit_of(values, "cuda", 1e12, ranks=16)[0].microbatch_tokens == 131_072
    assert fit_of(values | {"balance": "lb-mini"}, "cuda", ranks=16)[0].microbatch_tokens == 131_072


@pytest.mark.parametrize(
    ("hosts", "sections", "max_split_ranks"),
    [
        (1, {}, 4),
        (2, {}, 1),
        (2, {"sharding": "hybrid"}, 4),
        (2, {"sharding": {"type": "hybrid", "group_size": 4}}, 1),
        (2, {"balance": "lb-split"}, 4),
        (2, {"train": {"microbatch_tokens": 30}}, 4),
        (1, {"model": {"preset": "tiny", "type": "transformers"}, "train": {"kernels": "plain"}}, 4),
    ],
    ids=str,
)
def test_auto_splits_unless_each_part_would_cross_the_network_needlessly(
    tmp_path, hosts, sections, max_split_ranks
):
    assert (
        fit_of(config_of(tmp_path, [90], **sections), ranks=4, hosts=hosts)[0].max_split_ranks
        == max_split_ranks
    )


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


@pytest.mark.parametrize("recompute", [False, True])
def test_running_out_of_memory_names_the_settings(recompute):
    fit = DeviceSettings(torch.bfloat16, 4096, recompute)
    with (
        pytest.raises(UsageError, match=r"train\.microbatch_tokens \(now 4096\)") as caught,
        fit.explain_out_of_memory(),
    ):
        raise torch.OutOfMemoryError
    assert ("train.recompute" in str(caught.value)) != recompute
