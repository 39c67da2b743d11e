"""The real command, under each launcher."""

import ctypes
import os
import runpy
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from odc.comm.cuda import QUEUES_VARIABLE, queues_for
from odc.launch import rendezvous
from odc.launch.launchers import find_launcher
from odc.launch.options import count_gpus, default_ranks
from odc.launch.rendezvous import first_host
from tests.training.reference import (
    assert_same_update,
    make_rows,
    read_metrics,
    reference_run,
    save_model,
    write_rows,
)

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
TRAIN = [sys.executable, "-m", "odc", "train"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
DEADLINE_S = 240
PHASES = [
    "Importing libraries",
    "Meeting the other ranks",
    "Reading and tokenizing data.path",
    "Loading the weights",
    "Running step 1",
]


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S, **options)


@pytest.fixture
def job(tmp_path):
    """The settings of a small run, and a check of its result."""
    folder, rows = save_model(tmp_path / "model"), make_rows([70, 9, (30, 4), 12, 5, 21])
    settings = [f"model.path={folder}", f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    settings += [
        "data.shuffle=false",
        "train.global_batch_size=3",
        "train.clip_norm=null",
        "train.device=cpu",
    ]
    settings += ["optim.type=sgd", "optim.lr=1", "optim.schedule=constant", f"output={tmp_path / 'out'}"]

    def check(result):
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("2 on cpu") == 1
        said = result.stderr.splitlines()
        assert [line for line in said if line in PHASES] == PHASES
        model, _ = reference_run(folder, [rows[:3], rows[3:]], lambda m: torch.optim.SGD(m.parameters(), 1))
        assert_same_update(folder, tmp_path / "out/final", model)

    return settings, check


@pytest.mark.slow
def test_under_torchrun_with_a_plugin(job):
    settings, check = job
    plugin = [f"plugins=[{ROOT / 'examples/plugin_policy.py'}]", "balance.type=least-loaded"]
    check(run([*TORCHRUN, *TRAIN[1:], *settings, *plugin]))


@pytest.mark.skipif(not (BIN / "mpirun").exists(), reason="needs the mpich wheel")
def test_under_mpirun(job):
    settings, check = job
    check(run([BIN / "mpirun", "-n", "2", *TRAIN, *settings]))


@pytest.mark.slow
def test_with_the_environment_of_srun(job):
    settings, check = job
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    slurm = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(port)}
    with subprocess.Popen([*TRAIN, *settings], env=slurm | {"SLURM_PROCID": "1"}) as other:
        try:
            check(run([*TRAIN, *settings], env=slurm | {"SLURM_PROCID": "0"}))
            assert other.wait(DEADLINE_S) == 0
        finally:
            other.kill()


@pytest.mark.skipif(not (BIN / "mpirun").exists(), reason="needs the mpich wheel")
@pytest.mark.slow
def test_under_a_launcher_a_mistake_is_said_once():
    result = run([BIN / "mpirun", "-n", "2", *TRAIN, "train.step=3"])
    assert result.returncode != 0
    assert result.stderr.count("Unknown key train.step") == 1
    assert "Traceback" not in result.stderr


def test_local_ranks_say_a_mistake_in_the_data_once_and_leave_no_folder(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [*make_rows([5, 6]), {"input_ids": "five"}])
    settings = ["model.preset=tiny", f"data.path={rows}", "launch.max_restarts=1", "train.device=cpu"]
    result = run([*TRAIN, *settings, f"output={tmp_path / 'out'}"])
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("Starting the ranks\n")
    assert result.stderr.count("rows.jsonl, line 3") == result.stderr.count("Error") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("where", ["anywhere", pytest.param("on a GPU", marks=pytest.mark.gpu)])
def test_gpus_are_counted_as_pytorch_counts_them(where):
    assert count_gpus() == torch.cuda.device_count()


@pytest.mark.parametrize(
    ("device", "cuda", "status", "ranks"),
    [("auto", "13.0", 0, 5), ("cpu", "13.0", 0, 2), ("auto", None, 0, 2), ("auto", "13.0", 100, 2)],
)
def test_there_is_a_rank_for_each_gpu_that_pytorch_could_use(monkeypatch, device, cuda, status, ranks):
    """100 is CUDA_ERROR_NO_DEVICE."""
    driver = SimpleNamespace(
        cuInit=lambda flags: status, cuDeviceGetCount=lambda count: setattr(count._obj, "value", 5)
    )
    monkeypatch.setattr(runpy, "run_path", lambda path: {"cuda": cuda})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert default_ranks(device) == ranks


@pytest.mark.parametrize(
    ("launcher", "environment"),
    [
        ("torchrun", {"RANK": "3", "WORLD_SIZE": "16", "PMI_SIZE": "2"}),
        ("mpirun", {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "16"}),
        ("mpirun", {"PMI_RANK": "3", "PMI_SIZE": "16"}),
        ("srun", {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "16"}),
    ],
)
def test_cuda_s_queues_are_set_before_the_ranks_meet(monkeypatch, launcher, environment):
    def meet(rank, size):
        raise LookupError(rank, size, os.environ[QUEUES_VARIABLE])

    monkeypatch.setattr(os, "environ", dict(environment))
    for name in ("_meet_by_environment", "_meet_by_mpi", "_meet_by_slurm"):
        monkeypatch.setattr(rendezvous, name, meet)
    with pytest.raises(LookupError) as caught:
        rendezvous.join(launcher)
    assert caught.value.args == (3, 16, str(queues_for(16)))


@pytest.mark.parametrize(
    ("environment", "launcher"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # The script of a batch job.
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "2"}, "srun"),
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "8"}, "mpirun"),
        (dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "PMI_SIZE"], "2"), "torchrun"),
    ],
)
def test_the_innermost_launcher_counts(environment, launcher):
    assert find_launcher(environment) == launcher


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[03-05,09],big1", "gpu03"), ("r[1,2]n[07-09].ib", "r1n07.ib")]
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert first_host(nodes) == first


def test_the_demo_runs_from_a_wheel_and_its_model_generates(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "odc", source / "odc")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    built = run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source])
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        shipped = {name for name in wheel.namelist() if name.endswith(".py")}
    assert shipped == {str(file.relative_to(source)) for file in source.glob("odc/**/*.py")}

    work.mkdir()
    command = [*TRAIN, "train.steps=4", "train.device=cpu"]
    result = run(command, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert result.returncode == 0, result.stderr
    metrics = read_metrics(work / "runs/001")
    assert metrics[-1]["eval/loss"] < metrics[0]["train/loss"] - 0.3
    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "runs/001/final")
    model = transformers.AutoModelForCausalLM.from_pretrained(work / "runs/001/final")
    prompt = tokenizer("def add(a, b):\n", return_tensors="pt")
    tokens = model.generate(**prompt, min_new_tokens=5, max_new_tokens=5)[0]
    assert len(tokens) == prompt["input_ids"].shape[1] + 5
    assert tokenizer.decode(tokens, skip_special_tokens=True).startswith("def add(a, b):\n")


@pytest.mark.slow
def test_the_example_splits_a_stock_model_and_learns():
    result = run([*TORCHRUN, ROOT / "examples/split_transformers.py"])
    assert result.returncode == 0, result.stderr
    steps = [line.split() for line in result.stdout.splitlines() if line.startswith("step")]
    assert [words[5] for words in steps] == ["1"] * 10
    assert float(steps[-1][3]) < float(steps[0][3]) / 2


@pytest.mark.slow
def test_the_example_loop_learns():
    result = run([*TORCHRUN, ROOT / "examples/fsdp2_loop.py"])
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2
