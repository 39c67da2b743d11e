"""Runs with split samples equal transformers on whole ones, in one process."""

import dataclasses
import json
import random

import pytest
import torch
import torch.distributed as dist

from odc.balance import Plan, Policy
from odc.balance.plan import Split
from odc.comm.conformance.harness import dawdle
from odc.errors import OdcError
from odc.objectives.sft import Sft
from odc.training import Config
from odc.training.optim import local_gradients
from tests.models.helpers import SPLITTING, STOCK, save_reference
from tests.training.reference import make_rows, write_rows
from tests.training.test_parity import UNEVEN, check
from tests.training.test_trainer import refusal, trainer_for

SPLIT_ALL = {"type": "split-all"}


def split_parts(tmp_path):
    events = json.loads((tmp_path / "out/trace.json").read_text())
    return sum(event.get("cat") == "split" for event in events)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_awkward_lengths_and_parts_with_no_trained_token(ranks, tmp_path, model_folder, size):
    check(ranks(size), tmp_path, model_folder(), UNEVEN, 9, balance=SPLIT_ALL)
    assert split_parts(tmp_path) >= 4 * size


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_learned_and_rotary_positions_with_recomputation(ranks, tmp_path, model_folder, family):
    sections = {"balance": SPLIT_ALL, "train": {"recompute": True}, "comm": {"accumulate": "direct"}}
    check(ranks(3), tmp_path, model_folder(family), UNEVEN[:5], 5, lr=4.0, **sections)
    assert split_parts(tmp_path) > 0


@pytest.mark.parametrize(
    "sections", [{}, {"sharding": {"type": "hybrid", "group_size": 2}}, {"balance": {"steal": True}}], ids=str
)
def test_a_sample_of_four_times_the_cap_trains_on_four_ranks(ranks, tmp_path, model_folder, sections):
    sections = sections | {"train": {"microbatch_tokens": 30}}
    sections["balance"] = sections.get("balance", {}) | {"type": "lb-split"}
    check(ranks(4), tmp_path, model_folder(), [120, 7, 45, 30, 12, (61, 3)], 6, lr=2.0, **sections)
    assert split_parts(tmp_path) >= 4 + 3


@pytest.mark.parametrize(("size", "name"), [(5 - n % 4, name) for n, name in enumerate(SPLITTING)])
def test_transformers_own_code_splits(ranks, tmp_path, size, name):
    save_reference(tmp_path / "model", STOCK[name])
    folder = str(tmp_path / "model")
    sections = {
        "model": {"type": "transformers"},
        "train": {"microbatch_tokens": 40, "recompute": size % 2 == 0},
    }
    check(ranks(size), tmp_path, folder, [57, 9, (41, 5), 4], 4, lr=8.0, **sections)
    assert split_parts(tmp_path) >= 3


@pytest.mark.gpu
def test_on_a_gpu(ranks, tmp_path, model_folder):
    sections = {"balance": SPLIT_ALL, "train": {"recompute": True}}
    check(ranks(3, "cuda"), tmp_path, model_folder(), UNEVEN, 9, device="cuda", **sections)


@dataclasses.dataclass(frozen=True)
class Overlapping(Policy):
    """Rank 1 shares sample 0 with rank 0, then sample 1 with rank 2."""

    splits = True

    def plan(self, workload):
        first, second = workload.lengths[:2]
        splits = [
            Split(0, (0, 1), (((0, 3), (first - 40, first)), ((3, first - 40),))),
            Split(1, (2, 1), (((0, 1),), ((1, 50), (50, second)))),
        ]
        return Plan.of([[[2]], [], [[3]]], splits)


def gradients_with_delays(values, policy):
    config = Config.from_dict(values)
    with trainer_for(dataclasses.replace(config, policy=policy or config.policy)) as trainer:
        delays, device = random.Random(dist.get_rank()), next(trainer.model.parameters()).device

        def pause(*_):
            for _ in range(20):
                dawdle(delays, device)

        for unit in trainer.model.units():
            unit.register_forward_pre_hook(pause)
            unit.register_forward_hook(lambda _, __, output: output.register_hook(pause) and None)
        return [
            (
                result.metrics["train/loss"],
                torch.cat([g.flatten().cpu() for g in local_gradients(trainer.model)]),
            )
            for result in trainer.steps()
        ]


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", "fp32", 1e-5), pytest.param("cuda", "bf16", 1e-2, marks=pytest.mark.gpu)],
)
def test_a_rank_in_two_groups_with_random_delays(ranks, tmp_path, device, dtype, tolerance):
    values = {
        "model": {"preset": "tiny"},
        "data": {
            "path": write_rows(tmp_path / "rows.jsonl", make_rows([301, 177, 20, 33])),
            "shuffle": False,
        },
        "train": {"steps": 6, "global_batch_size": 4, "device": device, "dtype": dtype, "clip_norm": None},
        "optim": {"lr": 0},
        "balance": {"type": "lb-mini"},
    }
    whole, split = (ranks(3, device).run(gradients_with_delays, values, p) for p in (None, Overlapping()))
    for expected, got in zip(whole, split, strict=True):
        for (loss, gradient), (split_loss, split_gradient) in zip(expected, got, strict=True):
            assert split_loss == pytest.approx(loss, rel=tolerance)
            assert (split_gradient - gradient).norm() <= tolerance * gradient.norm()


def complaint_with_stale_data(values, stale):
    data = {"path": stale} if dist.get_rank() == 1 else values["data"]
    with pytest.raises(OdcError) as caught, trainer_for(Config.from_dict(values | {"data": data})) as trainer:
        next(trainer.steps())
    return str(caught.value)


def test_a_member_with_other_data_is_not_waited_for(ranks, tmp_path):
    values = {
        "model": {"preset": "tiny"},
        "data": {"path": write_rows(tmp_path / "rows.jsonl", make_rows([900, 5, 5]))},
        "train": {"device": "cpu"},
        "comm": {"patience_s": 60},
    }
    stale = write_rows(tmp_path / "stale.jsonl", make_rows([900] * 3))
    for complaint in ranks(3).run(complaint_with_stale_data, values, stale):
        assert "different samples" in complaint


def test_a_subclass_of_an_objective_is_split_only_if_it_says_so():
    class PerSampleMeans(Sft):
        pass

    class Logged(Sft):
        splits_samples = True

    assert [cls.splits_samples for cls in (Sft, PerSampleMeans, Logged)] == [True, False, True]
    assert [cls.weighs_tokens_equally for cls in (Sft, PerSampleMeans, Logged)] == [True, False, False]


def test_a_sample_that_all_ranks_cannot_hold_is_refused(ranks, tmp_path):
    values = {
        "model": {"preset": "tiny"},
        "data": {"path": write_rows(tmp_path / "rows.jsonl", make_rows([61]))},
        "train": {"microbatch_tokens": 30, "device": "cpu"},
        "balance": {"type": "lb-split"},
        "output": str(tmp_path / "out"),
    }
    assert "61 tokens, more than train.microbatch_tokens=30 on each of 2" in ranks(2).run(refusal, values)[0]
