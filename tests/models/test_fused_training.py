"""`train.kernels=fused` in the whole trainer."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from odc.balance import Workload
from odc.balance.cost import Flops
from odc.balance.zigzag import cut
from odc.models.recompute import Recompute
from odc.training import Config
from odc.training.inputs import load_inputs
from odc.training.optim import local_gradients
from tests.models.helpers import CPU, assert_near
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


def config_of(tmp_path, lengths, train=None, **sections):
    data = {"path": write_rows(tmp_path / "rows.jsonl", make_rows(lengths)), "max_length": max(lengths)}
    train = {"kernels": "fused", "steps": 1} | (train or {})
    return {"model": {"preset": "tiny"}, "data": data, "train": train} | sections


def gradients_within(values, budget):
    with trainer_for(Config.from_dict(values)) as trainer:
        levels = []
        if budget:
            trainer.model.fused = dataclasses.replace(trainer.settings.fused, activation_bytes=budget)
        for unit in trainer.model.units():
            unit.register_forward_pre_hook(lambda _, args: levels.append(args[3]))
        next(trainer.steps())
        dist.barrier()
        return torch.cat([each.flatten() for each in local_gradients(trainer.model)]), levels


def test_unequal_parts_of_a_sample_recompute_differently_and_agree(ranks, tmp_path):
    balance = {"type": "split-all", "speeds": [1, 3, 20]}
    values = config_of(tmp_path, [120], {"microbatch_tokens": 100, "device": "cpu"}, balance=balance)
    footprint = load_inputs(Config.from_dict(values)).model.footprint(CPU, torch.float32)
    parts = cut(0, range(3), Workload((120,), 3, 100, Flops(), (1, 3, 20))).spans
    keys = max(sum(stop for _, stop in part) for part in parts)
    budget = footprint.peak([Recompute.BLOCK, Recompute.MLP], 100, keys)  # The largest part has 100 tokens.
    fused = ranks(3).run(gradients_within, values, budget)
    values["train"]["kernels"] = "plain"
    for (actual, _), (expected, _) in zip(fused, ranks(3).run(gradients_within, values, None), strict=True):
        assert_near(actual, expected)
    assert fused[0][1] == [Recompute.BLOCK, Recompute.NOTHING]
    assert fused[2][1] == [Recompute.BLOCK, Recompute.MLP]
