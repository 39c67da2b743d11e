import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from odc.errors import OdcError, UsageError
from odc.launch.world import World
from tools.bench import training
from tools.bench.cases import Case, Settings, Shape, Variant
from tools.bench.machine import Machine, Mode, start_ranks
from tools.bench_training import SIZES, check_gradients

TINY = ["--scale", "0.002", "--layers", "2", "--width", "16", "--head-size", "8", "--mlp-width", "16"]
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="pins two ranks to cores")


@two_cores
@pytest.mark.slow
def test_the_command_measures_every_kind_of_case(tmp_path):
    (tmp_path / "trace.txt").write_text("3000\n90000\n20000\n9000\n30000\n")
    cases = [f"{tmp_path}/trace.txt:3", "equal:2x1", "longalign-like:4x1:slow"]
    command = [sys.executable, "-m", "tools.bench_training", "--mode", "cpu", "--ranks", "2", *TINY]
    command += ["--steps", "2", "--repeats", "2", *(f"--case={case}" for case in cases)]
    command += ["--output", tmp_path / "out.json", "--pictures", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "cpu: 2 ranks" in done.stdout

    record = json.loads((tmp_path / "out.json").read_text())
    trace, equal, slow = record["cases"]
    assert trace["model_crossover"] == trace["variants"][0]["prices"]["crossover"]
    assert trace["token_cap"] == round(65_536 * 0.002)
    assert [each["link"].split()[0] for each in trace["variants"]] == ["collectives", "collectives", "shm"]
    assert [each["predicted_speedup"] for each in equal["variants"]] == pytest.approx([1, 1, 1])
    assert len(slow["speeds"]) == 2
    for case in record["cases"]:
        assert (tmp_path / f"{case['name']}.png").exists()
        for variant in case["variants"]:
            ran = [[sum(span[4] for span in step) for step in r["timelines"]] for r in variant["repeats"]]
            assert ran == [[sum(step) for step in case["steps"]]] * 2


def run_the_variants_of_slices(folder):
    case = Case.parse("longalign-like:3", Mode.slices, ["lb-mini"], steps=1, max_length=65_536)
    settings = Settings((case,), 2, Shape(2, 16, 8, 16), 0.002, "daemon", folder / "profile.txt", "sft", 2)
    return list(training.run(World.form("cpu", 60), settings, folder)), settings.draw(case)


def test_the_lockstep_baseline_gives_odcs_gradient(ranks, tmp_path):
    ([measured], [step]), _ = ranks(2).run(run_the_variants_of_slices, tmp_path)
    [spans] = measured["variants"][1]["repeats"][0]["timelines"]
    assert sum(span[4] for span in spans) == sum(step)  # And not a step that was to warm up.
    assert measured["variants"][1]["gradient_difference"] < 1e-5
    assert "lockstep lb-micro, by self_cpu_time_total" in (tmp_path / "profile.txt").read_text()


@pytest.mark.parametrize("mode", Mode)
def test_default_shapes_have_the_papers_crossover(mode):
    scale, *sizes = SIZES[mode]
    assert Shape.with_crossover(42_000 * scale, *sizes).crossover == pytest.approx(42_000 * scale, rel=0.02)


@pytest.mark.parametrize("difference", [1e-3, float("nan")])
def test_gradients_that_differ_fail_the_run(difference):
    variant = {"name": "ODC", "gradient_difference": difference}
    with pytest.raises(OdcError, match="gradient of ODC differs"):
        check_gradients([{"name": "equal-4", "dtype": "float32", "variants": [variant]}])


def test_a_case_without_a_count_is_refused():
    with pytest.raises(UsageError, match="LENGTHS:SAMPLES"):
        Case.parse("equal", Mode.cpu, ["lb-mini"], steps=1, max_length=100)


def test_a_policy_takes_prices():
    assert Variant.parse("lb-split:exchange=0.1:part_tokens=7").prices == (
        ("exchange", 0.1),
        ("part_tokens", 7),
    )
    for text, fault in [("lb-split:exchange", "NAME"), ("lb-split:exchang=1", "exchange"), ("lb", "unknown")]:
        with pytest.raises(UsageError, match=fault):
            Variant.parse(text)


def test_the_mps_daemon_is_quit_when_a_run_fails(tmp_path, monkeypatch):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\necho "${{1:-$(cat)}} $CUDA_MPS_PIPE_DIRECTORY" >> {tmp_path}/calls\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", "false")
    machine = Machine(Mode.slices, ranks=2, cores=(0,), sm_percent=7, timeout_s=60)
    with pytest.raises(OdcError, match="A rank failed"), start_ranks(machine, "unused", None) as results:
        next(results)
    start, stop = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert (start[0], stop[0], start[1]) == ("-d", "quit", stop[1])


def test_a_lowered_power_limit_is_named(tmp_path, monkeypatch, capsys):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\nprintf '0, 700.00, 700.00\\n1, 200.00, 700.00\\n2, [N/A], [N/A]\\n'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    Machine.choose(Mode.gpus, 3, None, 100, 60)
    assert capsys.readouterr().err == "Warning: GPU 1 is limited to 200.00 W of its usual 700.00.\n"
