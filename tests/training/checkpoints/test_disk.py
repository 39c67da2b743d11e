"""A run that could not save at the end fails at the start, and a log never ends a run."""

import contextlib
import errno
import functools
import io
import json
import resource
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from odc.training import Config, train
from odc.training.checkpoints import saver
from odc.training.records import recorder
from tests.training.checkpoints.helpers import changed, finish, names_in, run, weights
from tests.training.reference import read_metrics


@pytest.fixture
def disk(tmp_path):
    """A function that gives the file system of `tmp_path/disk` a size."""
    folder, command = tmp_path / "disk", functools.partial(subprocess.run, capture_output=True, timeout=60)
    folder.mkdir()
    if command(["mount", "-t", "tmpfs", "tmpfs", folder]).returncode:
        pytest.skip("needs the right to mount a tmpfs")

    def resize(size):
        command(["mount", "-o", f"remount,size={size}", folder], check=True)
        return folder

    yield resize
    command(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(("size", "checkpoint"), [("64k", {}), ("600k", {"every": 2})])
def test_a_disk_that_is_too_small_is_refused_before_the_first_step(ranks, values, disk, size, checkpoint):
    values = changed(values, output=disk(size) / "out") | {"checkpoint": checkpoint}
    for said in ranks(2).run(run, values):
        assert said.startswith("UsageError")
        assert "for final/" in said
    disk("9m")
    finish(ranks(2), values)


def run_with_a_size_limit(values):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    try:
        return run(values)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_so_is_a_limit_that_free_space_does_not_show(ranks, values):
    said = ranks(1).run(run_with_a_size_limit, values | {"checkpoint": {}})[0]
    assert said.startswith("UsageError")
    assert "File too large" in said


def fill_after_step_2(folder, trainer, step):
    if step == 2 and dist.get_rank() == 0:
        with contextlib.suppress(OSError):
            (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).total))


def test_a_disk_that_fills_loses_logs_but_not_the_model(ranks, values, disk):
    folder = disk("2m")
    values = changed(values, output=folder / "out", train={"steps": 20}) | {"checkpoint": {}}
    said = finish(ranks(2), values, after_step=functools.partial(fill_after_step_2, folder))
    assert said.count("metrics.jsonl is no longer written") == 1
    assert weights(folder / "out/final")
    assert 0 < len(read_metrics(folder / "out")) < 20
    assert json.loads((folder / "out/trace.json").read_text())


def test_a_checkpoint_that_finds_the_disk_full_leaves_the_last_one_whole(ranks, values, disk):
    folder = disk("3m")
    values = changed(values, output=folder / "out", checkpoint={"background": False})
    said = ranks(2).run(run, values, after_step=functools.partial(fill_after_step_2, folder))[0]
    assert "No space left on device" in said.splitlines()[-1]
    assert names_in(folder / "out") == ["step-000001"]
    (folder / "filler").unlink()
    assert "after step 1" in finish(ranks(2), values)


def run_with_little_to_spare(values):
    small = functools.partial(recorder.Recorder, spare_bytes=20_000)
    with mock.patch("odc.training.run.Recorder", lambda *arguments: small(*arguments[:-1])):
        return run(values)


def test_logs_leave_the_room_that_saving_needs_and_the_metrics_stop_last(ranks, tmp_path, values):
    values = changed(values, train={"steps": 16}) | {"checkpoint": {}}
    said = ranks(2).run(run_with_little_to_spare, values)[0]
    assert "trace.json is no longer written: the disk space that is left is needed for saving" in said
    assert len(read_metrics(tmp_path / "out")) == 16


def run_with_failing_saves(values):
    with mock.patch.object(saver, "write_tensors", side_effect=OSError(errno.EIO, "Input/output error")):
        return run(values)


def test_a_last_checkpoint_that_fails_does_not_cost_the_model(ranks, tmp_path, values):
    for said in ranks(2).run(run_with_failing_saves, changed(values, checkpoint={"every": 0})):
        assert "Cannot write the checkpoint" in said.splitlines()[-1]
    assert weights(tmp_path / "out/final")


class KeepsAnObject(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["thing"] = object()


def test_state_that_cannot_be_saved_is_refused_after_the_first_step(ranks, tmp_path, values):
    values = changed(values, checkpoint={"every": 0}, optim={"type": f"{__name__}.KeepsAnObject"})
    assert "A checkpoint cannot hold" in ranks(2).run(run, values)[0]
    assert len(read_metrics(tmp_path / "out")) == 1


def train_with_a_full_stream(values):
    with io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True) as full:  # noqa: SIM117
        with contextlib.redirect_stdout(full):
            return train(Config.from_dict(values))


def test_standard_output_that_cannot_be_written_ends_nothing(ranks, values):
    (folder,) = ranks(1).run(train_with_a_full_stream, changed(values, train={"steps": 1}))
    assert weights(folder / "final")
