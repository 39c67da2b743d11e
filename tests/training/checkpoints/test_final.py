"""A finished model is checked before it is trusted, and is never replaced by a worse one."""

import functools
import json
import math
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.training.checkpoints.helpers import assert_same_weights, changed, contents, finish, names_in, run


@pytest.fixture
def values(values):
    return changed(values, train={"steps": 2})


def test_a_finished_run_without_checkpoints_is_not_trained_again(ranks, tmp_path, values):
    finish(ranks(2), values | {"checkpoint": {}})
    before = contents(tmp_path / "out")
    for said in ranks(2).run(run, changed(values, train={"steps": 3})):
        assert said.startswith("UsageError")
        assert f"model.path={tmp_path / 'out/final'}" in said
    assert contents(tmp_path / "out") == before


def cut_short(final):
    os.truncate(final / "model.safetensors", 5000)


def zero_the_end(final):
    data = (final / "model.safetensors").read_bytes()
    (final / "model.safetensors").write_bytes(data[:-100] + bytes(100))


def lose_the_config(final):
    (final / "config.json").unlink()


def forget_checksums(output):
    """As release 0.1.0 wrote it."""
    record = json.loads((output / "run.json").read_text())
    del record["final"]["files"]
    (output / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("damage", "has_checksums"),
    [
        (cut_short, True),
        (zero_the_end, True),
        (lose_the_config, True),
        (cut_short, False),
        (lose_the_config, False),
    ],
)
def test_a_damaged_model_is_exported_again(ranks, tmp_path, values, damage, has_checksums):
    out = tmp_path / "out"
    finish(ranks(2), values)
    whole = contents(out / "final")
    if not has_checksums:
        forget_checksums(out)
    assert "has finished" in ranks(2).run(run, values)[0]
    damage(out / "final")
    assert "final/ is damaged" in finish(ranks(2), values)
    assert contents(out / "final") == whole
    assert (out / "final.kept-1").is_dir()
    assert "has finished" in ranks(2).run(run, values)[0]


def test_a_damaged_model_without_a_checkpoint_is_an_error(ranks, tmp_path, values):
    finish(ranks(2), values | {"checkpoint": {}})
    cut_short(tmp_path / "out/final")
    assert all("UsageError" in said and "has 5000 bytes" in said for said in ranks(2).run(run, values))


@pytest.mark.parametrize("record", ["\0\0\0", '{"final": {"step": 2}}', '{"final": 7}'])
def test_a_model_whose_record_is_lost_is_kept(ranks, tmp_path, values, record):
    out = tmp_path / "out"
    finish(ranks(2), values)
    shutil.copytree(out / "final", tmp_path / "longer")
    shutil.rmtree(out / "checkpoints/step-000002")
    (out / "run.json").write_text(record)
    finish(ranks(2), changed(values, train={"steps": 1}))
    assert_same_weights(out / "final.kept-1", tmp_path / "longer")


def test_a_model_that_a_crash_left_between_two_renames_returns(ranks, tmp_path, values):
    finish(ranks(2), values | {"checkpoint": {}})
    (tmp_path / "out/final").rename(tmp_path / "out/final.old")
    assert "has finished" in ranks(2).run(run, values)[0]
    assert (tmp_path / "out/final/model.safetensors").exists()


@torch.no_grad()
def spoil_step_3(value, trainer, step):
    if step == 3 and dist.get_rank() == 1:
        next(trainer.model.parameters()).to_local()[0, 0] = value


@pytest.mark.parametrize(("value", "dtype"), [(math.nan, "fp32"), (-math.inf, "fp32"), (3.4e38, "bf16")])
def test_non_finite_weights_replace_no_checkpoint_and_no_model(ranks, tmp_path, values, value, dtype):
    values = changed(values, checkpoint={"keep": 1}, train={"dtype": dtype})
    finish(ranks(2), values)
    before, spoil = contents(tmp_path / "out/final"), functools.partial(spoil_step_3, value)
    for said in ranks(2).run(run, changed(values, train={"steps": 3}), after_step=spoil):
        assert "OdcError: After step 3, the weights of" in said
    assert names_in(tmp_path / "out") == ["step-000002"]
    assert contents(tmp_path / "out/final") == before


def test_a_last_update_that_overflows_is_an_error(ranks, tmp_path, values):
    values = changed(values, train={"steps": 1}, optim={"lr": 1e38, "weight_decay": 1e38}) | {
        "checkpoint": {}
    }
    assert all("non-finite" in said.splitlines()[-1] for said in ranks(2).run(run, values))
    assert not list((tmp_path / "out").glob("final*"))


def overflow_from_now_on(trainer, step):
    trainer.model.register_forward_hook(lambda _, __, output: output * math.inf)


def test_an_extension_that_may_have_diverged_keeps_the_earlier_model(ranks, tmp_path, values):
    finish(ranks(2), values)
    shutil.copytree(tmp_path / "out/final", tmp_path / "earlier")
    said = finish(ranks(2), changed(values, train={"steps": 3}), after_step=overflow_from_now_on)
    assert "is kept as" in said
    assert_same_weights(tmp_path / "out/final.kept-1", tmp_path / "earlier")


def run_without_unpickling(values):
    with mock.patch.object(dist.distributed_c10d, "_unpickler", side_effect=AssertionError("unpickled")):
        with pytest.raises(AssertionError, match="unpickled"):
            dist.all_gather_object([None, None], 0)
        return run(values)


def test_saving_and_exporting_unpickle_no_message(ranks, values):
    assert "Saved" in ranks(2).run(run_without_unpickling, values)[0]
