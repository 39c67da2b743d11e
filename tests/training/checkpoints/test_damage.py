"""Damaged, forged and unfinished checkpoints, and disks that fill."""

import io
import json
import os
import pickle
import resource
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from odc import UsageError
from odc.training.checkpoints import Saver, open_newest, saver
from odc.training.checkpoints.folder import Damaged
from odc.training.records import files
from tests.training.checkpoints.helpers import (
    assert_same_weights,
    changed,
    crashed_copy,
    finish,
    forge,
    names_in,
    run,
)
from tests.training.checkpoints.test_format import FIXTURE


def test_damaged_ones_are_named_and_passed_over(ranks, tmp_path, values):
    finish(ranks(2), values)
    output = crashed_copy(tmp_path / "out", tmp_path / "damaged", 5)
    root = output / "checkpoints"
    data = bytearray((root / "step-000005/__1_0.distcp").read_bytes())
    data[len(data) // 2] ^= 1
    (root / "step-000005/__1_0.distcp").write_bytes(data)
    os.truncate(root / "step-000004/__0_0.distcp", 100)
    (root / "step-000003/state.json").unlink()
    (root / "step-000002/manifest.json").write_text('{"format": 1, "fi')

    said = finish(ranks(3), changed(values, output=output, checkpoint={"keep": 1}))
    for step, problem in [
        (5, "__1_0.distcp does not match its checksum"),
        (4, "__0_0.distcp has 100 bytes"),
        (3, "state.json cannot be read"),
        (2, "manifest.json is not a manifest"),
    ]:
        assert said.count(f"step-{step:06} is damaged: {problem}") == 1
    assert "after step 1" in said
    assert_same_weights(output / "final", tmp_path / "out/final", atol=2e-6)
    assert set(names_in(output)) == {"step-000005", *(f"step-{step:06}.damaged" for step in range(2, 6))}


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_forged_index_runs_nothing(checkpoint, tmp_path):
    forge(checkpoint, ".metadata", pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(Damaged, match=r"posix\.mkdir"):
        open_newest(checkpoint, print)
    # PyTorch's own functions pass the unpickler, as records that do nothing.
    forge(checkpoint, ".metadata", f"ctorch.serialization\nsave\n(I1\nV{tmp_path / 'ran'}\ntR.".encode())
    with pytest.raises(Damaged):
        open_newest(checkpoint, print)
    assert not (tmp_path / "ran").exists()


def test_a_forged_tensor_runs_nothing(checkpoint, tmp_path):
    name, stored = next(iter(open_newest(checkpoint, print).tensors.items()))
    chunk, payload = stored.chunks[0], io.BytesIO()
    torch.save(Touches(tmp_path / "ran"), payload, _use_new_zipfile_serialization=False)
    data = bytearray((checkpoint / chunk.file).read_bytes())
    assert payload.tell() <= chunk.length
    data[chunk.offset : chunk.offset + payload.tell()] = payload.getvalue()
    forge(checkpoint, chunk.file, data)
    with pytest.raises(Damaged, match="UnpicklingError"):
        open_newest(checkpoint, print).read(name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../outside", "/outside"])
def test_a_manifest_cannot_point_outside(checkpoint, name):
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][name] = manifest["files"]["state.json"]
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(Damaged, match="does not list"):
        open_newest(checkpoint, print)


def test_a_newer_format_is_refused_rather_than_passed_over(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "step-000001")
    (checkpoint.rename(tmp_path / "step-000002") / "manifest.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="Upgrade"):
        open_newest(tmp_path, print)


def killed_while_saving_step_3(values):
    write = saver.write_tensors

    def write_and_die(folder, *arguments):
        written = write(folder, *arguments)
        if "000003" in folder.name:
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    with mock.patch.object(saver, "write_tensors", write_and_die):
        run(values)


def test_a_save_cut_halfway_loses_nothing_else(ranks, tmp_path, values):
    values["checkpoint"]["keep"] = 1
    ranks(1).run_to_the_end(killed_while_saving_step_3, values)
    assert names_in(tmp_path / "out") == ["step-000002", "step-000003.partial"]
    assert "after step 2" in finish(ranks(2), values)
    assert names_in(tmp_path / "out") == ["step-000005"]


def with_a_slow_disk(values):
    """Step 1's save may write only once step 2 has changed the weights."""
    write, moved_on = saver.write_tensors, threading.Event()

    def wait_and_write(*arguments):
        assert moved_on.wait(60)
        return write(*arguments)

    with mock.patch.object(saver, "write_tensors", wait_and_write):
        run(values, after_step=lambda trainer, step: step == 2 and moved_on.set())


def tensors_copied(values):
    """For each save, whether it wrote from copies, and whether it held more than this rank's rows."""
    write, save, live, seen = saver.write_tensors, Saver.save, {}, []

    def note(self, snapshot):
        live.update(snapshot.shards)
        save(self, snapshot)

    def look_and_write(folder, shards, *arguments):
        weights = [shard for name, shard in shards.items() if name.startswith(("model/", "optimizer/"))]
        copied = any(shard.local is not live[name].local for name, shard in shards.items())
        seen.append((copied, any(len(shard.local) > (shard.shape[0] + 1) // 2 for shard in weights)))
        return write(folder, shards, *arguments)

    with (
        mock.patch.object(saver, "write_tensors", look_and_write),
        mock.patch.object(saver, "_available_bytes", return_value=1000),
        mock.patch.object(Saver, "save", note),
    ):
        run(values)
    return seen


def test_saving_overlaps_training_or_where_memory_is_short_copies_nothing(ranks, tmp_path, values):
    values["train"]["steps"] = 2
    ranks(2).run(with_a_slow_disk, values)
    assert (
        ranks(2).run(tensors_copied, changed(values, output=tmp_path / "tight")) == [[(False, False)] * 2] * 2
    )
    slow, tight = (open_newest(tmp_path / out / "checkpoints/step-000001", print) for out in ("out", "tight"))
    for name in slow.tensors:
        assert torch.equal(slow.read(name), tight.read(name)), name


def limit_rank_1(trainer, step):
    if step == 3 and dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))


def with_a_file_size_limit(values):
    try:
        return run(values, after_step=limit_rank_1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_a_write_that_fails_on_one_rank_stops_all(ranks, tmp_path, values):
    finish(ranks(2), changed(values, train={"steps": 2}))
    for said in ranks(2).run(with_a_file_size_limit, changed(values, checkpoint={"keep": 1})):
        assert "step-000003 (rank 1: [Errno 27] File too large)" in said
        assert "step-000002 is whole" in said
    assert names_in(tmp_path / "out") == ["step-000001", "step-000002"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_replacing_a_folder(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    for name in ("new", "final"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"from-{name}").touch()
    files.replace_folder(tmp_path / "new", tmp_path / "final")
    assert [path.relative_to(tmp_path) for path in tmp_path.glob("*/*")] == [Path("final/from-new")]
