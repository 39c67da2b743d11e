"""Ranks that were given different runs are refused at the start. Paths alone may differ."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from tests.training.checkpoints.helpers import assert_same_weights, changed, finish, run
from tests.training.reference import make_rows, write_rows


def run_with_an_odd_rank(values, odd):
    return run(changed(values, **odd) if dist.get_rank() == 1 else values)


def assert_refused(outputs, values, *words):
    for said in outputs:
        assert said.startswith("UsageError: The ranks were not given the same run"), said
        assert all(word in said for word in words), said
    assert not Path(values["output"]).exists()


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"optim": {"lr": 0.5}}, "optim.lr is 0.5 on rank 1 but 0.3 on rank 0"),
        ({"train": {"seed": 7}}, "train.seed is 7 on rank 1"),
        ({"checkpoint": {"every": 2}}, "checkpoint.every is 2 on rank 1"),
        ({"comm": {"transport": "collective"}}, "comm.transport is collective on rank 1"),
        ({"model": {"lora": {"rank": 2}}}, "model.lora"),
    ],
)
def test_another_setting(ranks, values, odd, words):
    assert_refused(ranks(3).run(run_with_an_odd_rank, values, odd), values, words)


@pytest.mark.parametrize("key", ["path", "eval_path"])
def test_other_data(ranks, tmp_path, values, key):
    odd = {"data": {key: write_rows(tmp_path / "stale.jsonl", make_rows([9] * 8))}}
    assert_refused(ranks(3).run(run_with_an_odd_rank, values, odd), values, f"data.{key}", "on rank 1")


def test_one_other_weight(ranks, tmp_path, values):
    stale = Path(shutil.copytree(values["model"]["path"], tmp_path / "stale"))
    weights = {name: each.clone() for name, each in load_file(stale / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][0, 3] += 1  # In rows that rank 1 does not load.
    save_file(weights, stale / "model.safetensors")
    outputs = ranks(3).run(run_with_an_odd_rank, values, {"model": {"path": str(stale)}})
    assert_refused(outputs, values, "model.layers.1.mlp.up_proj.weight", "on rank 1")


def test_another_model_config(ranks, tmp_path, values):
    stale = Path(shutil.copytree(values["model"]["path"], tmp_path / "stale"))
    config = json.loads((stale / "config.json").read_text())
    (stale / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    outputs = ranks(3).run(run_with_an_odd_rank, values, {"model": {"path": str(stale)}})
    assert_refused(outputs, values, "rms_norm_eps", "0.1 on rank 1")


def run_with_own_plugin(values, folder):
    return run(values | {"plugins": [str(folder / f"{dist.get_rank()}.py")]})


def test_another_plugin(ranks, tmp_path, values):
    for rank, scale in enumerate([1, 1, 2]):
        (tmp_path / f"{rank}.py").write_text(f"SCALE = {scale}\n")
    assert_refused(ranks(3).run(run_with_own_plugin, values, tmp_path), values, "plugin 1", "on rank 2")


def run_with_another_version(values):
    with mock.patch("tokenizers.__version__", f"0.{dist.get_rank()}"):
        return run(values)


def test_another_version(ranks, values):
    assert_refused(ranks(2).run(run_with_another_version, values), values, "tokenizers is 0.1 on rank 1")


def test_copies_under_other_paths_are_the_same_run(ranks, tmp_path, values):
    values["train"]["steps"] = 1
    finish(ranks(3), changed(values, output=tmp_path / "plain"))
    odd = {
        "model": {"path": str(shutil.copytree(values["model"]["path"], tmp_path / "copy"))},
        "data": {
            "path": shutil.copy(values["data"]["path"], f"{tmp_path}/b.jsonl"),
            "cache_dir": str(tmp_path),
        },
    }
    assert "Saved" in ranks(3).run(run_with_an_odd_rank, values, odd)[0]
    assert_same_weights(tmp_path / "out/final", tmp_path / "plain/final", atol=2e-6)


def run_in_own_folder(values, folder):
    with contextlib.chdir(folder / str(dist.get_rank())):
        return run(values)


def test_an_output_that_is_not_shared_is_refused_if_checkpoints_are_due(ranks, tmp_path, values):
    for rank in "01":
        (tmp_path / rank).mkdir()
    values = changed(values, output="out", train={"steps": 1})
    for said in ranks(2).run(run_in_own_folder, values, tmp_path):
        assert said.startswith("UsageError: Rank 1 cannot write to rank 0's output")
    assert "Saved" in ranks(2).run(run_in_own_folder, values | {"checkpoint": {}}, tmp_path)[0]
