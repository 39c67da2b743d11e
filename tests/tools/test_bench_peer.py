import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from odc.errors import UsageError
from odc.launch.world import World
from tests.training.reference import make_rows, write_rows
from tools.bench import peer_sides
from tools.bench.peer_cases import Settings
from tools.bench.peer_transformers import Peer
from tools.bench_peer import summary, with_rates


def settings_for(*cases, side="peer", attentions=("sdpa", "varlen"), profile=None):
    return Settings(cases, "tiny", 256, 48, 100, 1, None, attentions, profile, side)


@pytest.mark.slow
def test_the_command_says_what_a_cpu_leaves_out(tmp_path):
    command = [sys.executable, "-m", "tools.bench_peer", "--cpu", "--side", "fused", "--case", "24"]
    command += ["--step-tokens", "48", "--repeats", "1", "--output", tmp_path / "out.json"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "without Liger" in done.stdout
    (record,) = json.loads((tmp_path / "out.json").read_text())["records"]
    assert (record["lengths"], record["share_of_peak"]) == ([24, 24], None)
    assert record["tokens_per_s"] == 48 / record["seconds"][0]


def both_sides(folder, cases):
    world = World.form("cpu", 60)
    jobs = [settings_for(*cases, side="fused", profile=folder / "profile.txt"), settings_for(*cases)]
    return [record for job in jobs for record in peer_sides.run(world, job, folder)]


@pytest.mark.slow
def test_both_sides_do_the_same_work(ranks, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows([(50, 3), 9, (21, 2), (20, 4)]))
    (records,) = ranks(1).run(both_sides, tmp_path, ["accuracy", rows])
    distances = [each["distance"] for each in records if "distance" in each]
    assert len(distances) == 5
    assert all(1e-4 < each < 2e-2 for each in distances)
    timed = [each for each in records if "seconds" in each]
    assert [each["name"].split(",")[0] for each in timed[:3]] == ["fused", "sdpa", "varlen"]
    assert [each["side"] for each in timed[3:]] == ["tuned peer"]
    # tiny's blocks multiply by 18,432 weights and have 2 layers of 32 queries. Its head has 8,192.
    flops = 6 * (18_432 * 100 + 8192 * 17 + 64 * (50**2 + 9**2 + 21**2 + 20**2))
    for each in timed:
        assert each["loss"] == pytest.approx(timed[0]["loss"], rel=1e-3)
        assert (each["targets"], each["flops"]) == (17, flops)
    assert "aten::mm" in (tmp_path / "profile.txt").read_text()


def short_of_memory(folder):
    step = Peer.step

    def step_if_checkpointed(peer, *args):
        if not peer._model.model.layers[0].gradient_checkpointing:
            raise torch.OutOfMemoryError
        return step(peer, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Peer, "step", step_if_checkpointed)
        return list(peer_sides.run(World.form("cpu", 60), settings_for("24", attentions=("varlen",)), folder))


@pytest.mark.slow
def test_the_peer_checkpoints_only_as_much_as_it_must(ranks, tmp_path):
    (records,) = ranks(1).run(short_of_memory, tmp_path)
    assert [(each["side"], each["name"], each.get("failure")) for each in records] == [
        ("peer", "varlen, checkpointing off", "out of memory"),
        ("peer", "varlen, checkpointing 1 layer in 1", None),
        ("tuned peer", "varlen, checkpointing off", "out of memory"),
        ("tuned peer", "varlen, checkpointing 1 layer in 4", None),
    ]


def test_the_summary_compares_with_the_peers_best():
    def timed(side, name, seconds):
        facts = {"lengths": [100], "flops": 1e12, "loss": 1, "start_up_s": 1, "peak_memory_gib": 1}
        return with_rates({"case": "100", "side": side, "name": name, "seconds": [seconds], **facts}, 2)

    failed = {"case": "100", "side": "peer", "name": "c", "failure": "out of memory"}
    table = summary([timed("fused", "fused", 1), timed("peer", "a", 3), timed("peer", "b", 2), failed])
    columns = {column.header: list(column.cells) for column in table.columns}
    assert columns["Side"] == ["ODC fused", "peer b"]
    assert (columns["Of peak"], columns["To the peer"]) == (["50.0%", "25.0%"], ["2.00", "1.00"])


def test_torchao_has_a_column_of_its_own():
    facts = {"case": "9", "lengths": [9], "flops": 1, "loss": 1, "start_up_s": 1, "peak_memory_gib": 1}
    times = [("fp8", 2), ("fused", 4), ("tuned peer", 5), ("torchao", 3), ("torchao", 6)]
    table = summary([with_rates(facts | {"side": s, "name": s, "seconds": [t]}, None) for s, t in times])
    columns = {column.header: list(column.cells) for column in table.columns}
    assert columns["To torchao"] == ["1.50", "0.75", "0.60", "1.00"]
    assert (columns["To bf16"][0], columns["To the tuned peer"][1]) == ("2.00", "1.25")


def test_a_files_step_keeps_its_long_tail(tmp_path):
    np.savetxt(path := tmp_path / "lengths.txt", [2] * 95 + [900] * 5, "%d")
    settings = Settings((), "tiny", 162, 48, 200, 1, None, (), None)
    assert settings.lengths(str(path)) == [2] * 19 + [162]
    for case in ("163", "longalign-like", str(tmp_path / "missing.txt")):
        with pytest.raises(UsageError, match=Path(case).name):
            settings.lengths(case)
