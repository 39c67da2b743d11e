"""`train.fp8` in the whole trainer."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from odc import UsageError
from odc.models.fp8 import fp8_layers
from odc.training import Config
from odc.training.fp8 import _obstacle_on
from tests.training.reference import make_rows, read_metrics, write_rows
from tests.training.test_parity import run
from tests.training.test_trainer import trainer_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDER = {"overrides": {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 64}}


def values_of(tmp_path, rows=None, train=None, model=None, **sections):
    rows = rows or make_rows([90, 41, 7, 18])
    train = {"fp8": True, "steps": 1, "global_batch_size": 4, "device": "cpu", "kernels": "fused"} | (
        train or {}
    )
    return {
        "model": {"preset": "tiny"} | (model or {}),
        "data": {"path": write_rows(tmp_path / "rows.jsonl", rows), "shuffle": False},
        "train": train,
        "optim": {"type": "sgd", "lr": 0.5},
    } | sections


def last_step(values):
    """Its gradient, the same on every rank, and its metrics."""
    with trainer_for(Config.from_dict(values)) as trainer:
        *_, result = trainer.steps()
        assert not any(layer._by_rows or layer._by_columns for layer in fp8_layers(trainer.model))
        everyone = [None] * dist.get_world_size()
        trained = [each for each in trainer.model.parameters() if each.requires_grad]
        dist.all_gather_object(everyone, [each.grad.to_local().flatten().cpu() for each in trained])
        return torch.cat(
            [shard for shards in zip(*everyone, strict=True) for shard in shards]
        ), result.metrics


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("size", "sections"),
    [
        (3, {}),
        (4, {"sharding": {"type": "hybrid", "group_size": 2}}),
        (3, {"train": {"deterministic": True, "recompute": True}}),
        (3, {"model": {"lora": {"rank": 2, "merge": True}}}),
        (3, {"model": {"type": "transformers"}}),
    ],
    ids=["full", "hybrid", "deterministic", "lora", "transformers"],
)
def test_gathers_in_fp8_give_the_gradient_of_one_rank(ranks, tmp_path, size, sections):
    """Each sample is a microbatch of its own, so the same tokens share a scale."""
    train = {"microbatch_tokens": 30} | sections.get("train", {})
    values = values_of(tmp_path, make_rows([30, 29, 17, 18]), **sections | {"train": train})
    values["balance"] = {"type": "local-sort"}
    (expected, _), (actual, _) = (ranks(n).run(last_step, values)[0] for n in (1, size))
    assert distance(actual, expected) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_a_lone_rank_keeps_its_casts_for_one_step_only(ranks, tmp_path, device):
    train = {"steps": 3, "microbatch_tokens": 90, "dtype": "bf16", "device": device, "deterministic": True}
    values = values_of(tmp_path, train=train, balance={"type": "local-sort"})
    ((ours, _),) = ranks(1, device).run(last_step, values)
    ((stock, _),) = ranks(1, device).run(last_step, values | {"comm": {"transport": "collective"}})
    assert torch.equal(ours, stock)


def test_splitting_changes_the_gradient_far_less_than_fp8_does(ranks, tmp_path):
    values = values_of(tmp_path)
    ((whole, _),) = ranks(1).run(last_step, values)
    split, _ = ranks(3).run(last_step, values | {"balance": {"type": "split-all"}})[0]
    ((exact, _),) = ranks(1).run(last_step, values_of(tmp_path, train={"fp8": False}))
    assert distance(split, whole) < 0.1 * distance(whole, exact) < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "policy"),
    [
        ({"type": "transformers"}, "local-sort"),
        ({"lora": {"rank": 8, "merge": True}}, "local-sort"),
        ({}, "split-all"),
        ({"type": "transformers"}, "split-all"),
    ],
    ids=["transformers", "lora", "split", "transformers-split"],
)
def test_in_bf16_two_ranks_have_the_error_of_one(ranks, tmp_path, model, policy, device):
    """One product is off by 3.75%, and a gradient has passed through at most 16, which makes 15%.

    Half of that variance is the weights' rounding, which placement cannot change. Even if it drew the other
    half anew, two runs would be no further from each other than from bf16.
    """

    def gradient(size, fp8, **sections):
        train = {"dtype": "bf16", "device": device, "fp8": fp8}
        values = values_of(tmp_path, None, train, WIDER | model, **sections)
        return ranks(size, device).run(last_step, values)[0]

    (plain, _), (alone, _) = gradient(1, False), gradient(1, True)
    together, metrics = gradient(2, True, balance={"type": policy})
    assert (metrics["comm/key_bytes"] > 0) == (policy == "split-all")
    assert all(0.02 < distance(each, plain) < 0.15 for each in (alone, together))
    assert distance(together, alone) < distance(alone, plain)


def test_sharing_prefixes_keeps_the_loss_and_the_error(ranks, tmp_path):
    """A shared token's gradient is cast once it is summed, and so is rounded differently."""
    (prompt,) = make_rows([(60, 0)], seed=1)
    rows = [{key: prompt[key] + row[key] for key in row} for row in make_rows([9, 12, 7, 15])]
    (exact, _), (apart, alone), (shared, together) = (
        ranks(1).run(last_step, values_of(tmp_path, rows, {"fp8": fp8}, balance={"share_prefixes": shares}))[
            0
        ]
        for fp8, shares in ((False, False), (True, False), (True, True))
    )
    assert together["perf/shared"] > 0.5
    assert together["train/loss"] == pytest.approx(alone["train/loss"], rel=1e-5)
    assert distance(shared, exact) < 1.2 * distance(apart, exact)


@pytest.mark.parametrize("device", DEVICES)
def test_the_blocks_gathers_move_about_half_the_bytes(ranks, tmp_path, device):
    train = {"dtype": "bf16", "device": device}
    (gradient, bf16), (rounded, fp8) = (
        ranks(2, device).run(last_step, values_of(tmp_path, None, train | {"fp8": each}, WIDER))[0]
        for each in (False, True)
    )
    assert 0.5 < fp8["comm/weight_bytes"] / bf16["comm/weight_bytes"] < 0.52
    assert fp8["comm/gradient_bytes"] == bf16["comm/gradient_bytes"]
    assert 0.01 < distance(rounded, gradient) < 0.15


def losses(values):
    with trainer_for(Config.from_dict(values)) as trainer:
        return [result.metrics["train/loss"] for result in trainer.steps()]


def test_stale_steps_on_two_ranks_are_those_on_one(ranks, tmp_path):
    train = {"steps": 4, "staleness": 1, "microbatch_tokens": 30}
    values = values_of(tmp_path, make_rows([30, 29, 17, 18]), train, balance={"type": "local-sort"})
    expected, actual = (ranks(size).run(losses, values)[0] for size in (1, 2))
    assert actual == pytest.approx(expected, rel=1e-5)
    assert expected[0] == expected[1] > expected[2]


def test_a_run_switches_it_on_and_off_as_it_resumes(ranks, tmp_path):
    output, sections = tmp_path / "out", {"checkpoint": {"every": 1, "resume": True}}
    for steps, fp8 in enumerate((False, True, False), 1):
        ranks(2).run(
            run, values_of(tmp_path, None, {"steps": steps, "fp8": fp8}, output=str(output), **sections)
        )
        weights = [each for file in output.glob("final/*.safetensors") for each in load_file(file).values()]
        assert {each.dtype for each in weights} == {torch.float32}
    assert [line["step"] for line in read_metrics(output)] == [1, 2, 3]


def refusal(values):
    with pytest.raises(UsageError) as caught:
        trainer_for(Config.from_dict(values))
    return str(caught.value)


def test_a_model_with_no_layer_for_it_is_refused(ranks, tmp_path):
    (message,) = ranks(1).run(refusal, values_of(tmp_path, model={"overrides": {"hidden_size": 24}}))
    assert "no layer can take it" in message
    assert "model.layers.*.mlp.down_proj (a side is not a multiple of 16)" in message


def test_an_older_card_and_fp32_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert "A100 has no FP8" in _obstacle_on(torch.device("cuda"), torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert "train.dtype=bf16" in _obstacle_on(torch.device("cuda"), torch.float32)
