"""The format, and `odc export`.

format-1/ was written by two ranks after step 2 of `FIXTURE_VALUES`. Every release must open it, so it is
never written again: a new format gets a new folder.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from typer.testing import CliRunner

from odc import UsageError
from odc.cli import app
from odc.models.weights.shards import Shard
from odc.training.checkpoints import open_newest
from odc.training.checkpoints.identity import fingerprint
from tests.data.helpers import byte_level, tokenizer_of
from tests.training.checkpoints.helpers import (
    assert_same_weights,
    changed,
    crashed_copy,
    finish,
    forge,
    weights,
)
from tests.training.reference import load_model, mean_loss, read_metrics, write_rows

FIXTURE = Path(__file__).with_name("format-1")
ROWS = [
    {"input_ids": ids, "labels": ids} for ids in ([3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8], [1, 6, 1, 8])
]
SHAPE = {"vocab_size": 11, "hidden_size": 4, "intermediate_size": 3, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}
FIXTURE_VALUES = {
    "model": {"preset": "tiny", "overrides": SHAPE},
    "data": {"path": "rows.jsonl"},
    "train": {"steps": 4, "global_batch_size": 3, "device": "cpu"},
    "optim": {"lr": 0.05},
    "checkpoint": {"every": 2, "resume": True},
    "output": "out",
}
LOSSES = {3: 2.277391, 4: 2.221461}
"""Of the unbroken run that wrote the fixture."""


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


def test_the_fixture_resumes(ranks, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "out/checkpoints/step-000002")
    data = {"path": write_rows(tmp_path / "rows.jsonl", ROWS)}
    finish(ranks(3), changed(FIXTURE_VALUES, data=data, output=tmp_path / "out"))
    losses = {line["step"]: line["train/loss"] for line in read_metrics(tmp_path / "out")}
    assert losses == pytest.approx(LOSSES, rel=1e-5)


def test_the_fixture_exports(tmp_path):
    assert "Saved step 2" in export(FIXTURE, tmp_path / "model").stdout
    assert mean_loss(load_model(tmp_path / "model"), ROWS)[0].item() == pytest.approx(LOSSES[3], rel=1e-5)
    with pytest.raises(UsageError, match="not an empty folder"):
        export(FIXTURE, tmp_path / "model")
    with pytest.raises(UsageError, match="holds no whole checkpoint"):
        export(tmp_path / "model", tmp_path / "other")


def test_export_runs_no_code_that_a_checkpoint_names(tmp_path):
    checkpoint = shutil.copytree(FIXTURE, tmp_path / "copy")
    (tmp_path / "plugin.py").write_text("raise SystemExit('ran')")
    state = json.loads((checkpoint / "state.json").read_text())
    state["config"]["plugins"] = [str(tmp_path / "plugin.py")]
    forge(checkpoint, "state.json", json.dumps(state).encode())
    assert export(checkpoint, tmp_path / "model").exit_code == 0
    state["model"]["type"] = {"type": "transformers", "trust_remote_code": True}
    forge(checkpoint, "state.json", json.dumps(state).encode())
    with pytest.raises(UsageError, match="--trust-remote-code"):
        export(checkpoint, tmp_path / "other")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_export_gives_what_final_holds_and_pytorch_reads_the_same(ranks, tmp_path, values):
    tokenizer_of(byte_level()).save(tmp_path / "words")
    model = {"preset": "tiny", "tokenizer": str(tmp_path / "words")}
    finish(ranks(3), changed(values, train={"steps": 1}) | {"model": model})
    shutil.rmtree(tmp_path / "words")
    export(tmp_path / "out", tmp_path / "model")
    assert_same_weights(tmp_path / "model", tmp_path / "out/final")
    ours, final = (transformers.AutoTokenizer.from_pretrained(tmp_path / f) for f in ("model", "out/final"))
    chat = [{"role": "user", "content": "Two and two?"}]
    assert ours.apply_chat_template(chat) == final.apply_chat_template(chat)
    export(tmp_path / "out/checkpoints", tmp_path / "half", "--dtype=bf16")
    assert {weight.dtype for weight in weights(tmp_path / "half").values()} == {torch.bfloat16}

    checkpoint = open_newest(tmp_path / "out", print)
    tensors = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in checkpoint.tensors.items()}
    dcp.load(tensors, checkpoint_id=checkpoint.folder, no_dist=True)
    assert all(torch.equal(tensor, checkpoint.read(name)) for name, tensor in tensors.items())


def test_fingerprints_never_change_and_ignore_sharding():
    values = torch.randn(5, 3)
    expected = 0
    for place, bits in enumerate(values.view(torch.int32).flatten().tolist(), 1):
        mixed = (place * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63
        expected += ((mixed ^ (mixed >> 32)) | 1) * bits
    parts = [Shard(values[a:b], range(a, b), (5, 3)) for a, b in [(0, 2), (2, 5), (5, 5)]]
    assert sum(map(fingerprint, parts)) % 2**64 == expected % 2**64


def change_a_frozen_weight(trainer, step):
    if step == 5:  # The last: the trainer publishes frozen weights only once.
        trainer.model.norm.weight.to_local().add_(1)


def test_frozen_weights_are_saved_only_if_they_have_changed(ranks, tmp_path, values, model_folder):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    values["model"] = {"path": str(base), "lora": {"rank": 1, "merge": True}}  # Only rank 0 has a row of A.
    finish(ranks(2), values, after_step=change_a_frozen_weight)
    for step, expected in [(4, []), (5, ["model/norm.weight"])]:
        names = open_newest(tmp_path / f"out/checkpoints/step-{step:06}", print).tensors
        assert [name for name in names if "model/" in name and ".lora." not in name] == expected
    output = crashed_copy(tmp_path / "out", tmp_path / "again", 2)
    finish(ranks(3), changed(values, output=output), after_step=change_a_frozen_weight)
    assert_same_weights(output / "final", tmp_path / "out/final", atol=2e-6)

    moved = base.rename(tmp_path / "moved")
    export(output / "checkpoints/step-000003", tmp_path / "adapter", "--adapter")
    assert all(".lora_" in name for name in weights(tmp_path / "adapter"))
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 1
    with pytest.raises(UsageError, match="is gone"):
        export(output, tmp_path / "merged")
    with pytest.raises(UsageError, match="not the model that was trained on"):
        export(output, tmp_path / "merged", "--base", output / "final")
    export(output, tmp_path / "merged", "--base", moved)
    assert_same_weights(tmp_path / "merged", output / "final")


@pytest.mark.parametrize("lora", [None, {"rank": 2, "merge": True}])
def test_a_transformers_model_with_tied_weights_resumes_and_exports(ranks, tmp_path, values, lora):
    values = changed(values, model={"type": "transformers", "lora": lora}, train={"steps": 2})
    finish(ranks(2), values)
    output = crashed_copy(tmp_path / "out", tmp_path / "again", 1)
    finish(ranks(1), changed(values, output=output))
    export(output, tmp_path / "model")
    assert_same_weights(tmp_path / "model", tmp_path / "out/final", atol=2e-6)
