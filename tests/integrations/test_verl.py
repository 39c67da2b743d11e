"""ODC's verl engines against verl's own. verl needs an older transformers, so it has its own environment."""

import configparser
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pandas
import pytest
import torch
import transformers
import yaml

from odc.training.checkpoints.identity import flatten
from tests.integrations.helpers import OFFLINE, save_model, texts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
# verl fails if this TRL can be imported, and it must find the entry point of this checkout alone.
HIDDEN = ("trl", "odc", "__editable__", "transformers", "tokenizers", "bitsandbytes", "torchao")
ISOLATED = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
TEMPLATE = (
    "{% for m in messages %}{{ ' w0 ' if m.role == 'user' else ' w1 ' }}{{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %} w1 {% endif %}"
)


def make_environment(folder):
    """It borrows the installed packages, torch among them, and puts verl's before them."""
    venv.create(folder, symlinks=True)
    own, borrowed = next(folder.glob("lib/*/site-packages")), folder / "borrowed"
    requirements = Path(__file__).with_name("verl_requirements.txt")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", own]
    subprocess.run([*pip, "--requirement", requirements], check=True, timeout=600)
    borrowed.mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(HIDDEN):
            (borrowed / package.name).symlink_to(package)
    (own / "borrowed.pth").write_text(f"{borrowed}\n")
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    (metadata := own / "odc_train-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: odc-train\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[verl.plugins]" + setup["options.entry_points"]["verl.plugins"]
    )


def write_inputs(folder):
    Path(save_model(folder / "model"), "chat_template.jinja").write_text(TEMPLATE)
    shutil.copytree(folder / "model", folder / "critic")
    critic = transformers.AutoModelForTokenClassification.from_pretrained(folder / "model", num_labels=1)
    critic.save_pretrained(folder / "critic")
    rows = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in texts("sft", 18)
    ]
    pandas.DataFrame({"messages": rows}).to_parquet(folder / "sft.parquet")
    prompts = [
        {"prompt": row[:1], "data_source": "toy", "reward_model": {"ground_truth": ""}} for row in rows
    ]
    pandas.DataFrame(prompts[:6]).to_parquet(folder / "prompts.parquet")


def run_isolated(environment, folder, arguments, vendor="odc", modules=("verl_cpu",)):
    """Ray gets no network. Without that file in its home, it would still ask for cloud metadata."""
    write_inputs(folder)
    (folder / "ray_bootstrap_config.yaml").touch()
    variables = {
        "HOME": str(folder),
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on the loopback address.
        "VERL_ENGINE_VENDOR": vendor,
        "VERL_USE_EXTERNAL_MODULES": ",".join(
            f"tests.integrations.{each}" for each in ("verl_sdpa", *modules)
        ),
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
    }
    if "verl_cpu" in modules:
        variables["CUDA_VISIBLE_DEVICES"] = "none-0,none-1"  # Ray hands these out, and CUDA knows neither.
    log = folder / "stderr.txt"
    with tempfile.TemporaryDirectory() as sockets, log.open("w") as stderr:  # Sockets need short paths.
        result = subprocess.run(
            [*ISOLATED, environment / "bin/python", "-m", *arguments],
            env=os.environ | OFFLINE | variables | {"RAY_TMPDIR": sockets},
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            timeout=600,
        )
    assert result.returncode == 0, log.read_text()[-6000:]
    return log.read_text()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call(["unshare", "-n", "true"]):
        pytest.skip("needs `ip`, and `unshare -n`")
    make_environment(folder := tmp_path_factory.mktemp("verl-environment"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def findings(environment, tmp_path_factory):
    """`findings(case, rank)` gives the stock results, ODC's, and facts about ODC's run."""
    folder = tmp_path_factory.mktemp("verl")
    run_isolated(environment, folder, ["tests.integrations.verl_ranks", folder])
    return lambda case, rank=0: torch.load(folder / f"{case}-{rank}.pt")


@pytest.mark.parametrize(("case", "rank"), [("full", 0), ("full", 1), ("lora", 0), ("lora", 2)])
def test_every_pass_gives_the_stock_result_in_verls_order(findings, case, rank):
    assert_same_passes(*findings(case, rank)[:2])


def assert_same_passes(stock, ours, tolerance=1e-5):
    assert stock.keys() == ours.keys() >= {"sft", "actor", "reference", "vanilla"}
    for name, expected in stock.items():
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(ours[name], expected.float(), rtol=tolerance, atol=tolerance, msg=name)
            continue
        update = (expected["end"] - stock["critic" if name == "critic" else "sft"]["start"]).norm()
        assert (expected["end"] - expected["start"]).norm() > 1e-2 * update > 0, name
        assert (ours[name]["end"] - expected["end"]).norm() <= tolerance * update, name
        for key, values in expected["metrics"].items():
            # In bf16, rounding decides whether a token near the bound counts as clipped.
            if not (key.startswith(("perf/", "mfu")) or ("clipfrac" in key and tolerance > 1e-5)):
                close = pytest.approx(values, rel=min(10 * tolerance, 0.1), abs=tolerance)
                assert ours[name]["metrics"][key] == close, (name, key)


def test_the_engine_says_that_it_is_on_and_splits_and_shares(findings):
    _, ours, facts = findings("full")
    assert facts["engine"] == "odc.integrations.verl"
    assert sum("is on" in each for each in facts["warnings"]) == 3
    assert facts["splits"]["actor"]
    assert facts["splits"]["critic"]
    for name in ours.keys() - {"sft", "actor", "reference", "values", "kl_cov"}:
        assert min(ours[name]["metrics"]["perf/shared"]) > 0
    (warning,) = (each for each in facts["warnings"] if "is on" not in each)
    assert "loss_mode=kl_cov" in warning


def test_windows_are_released_whenever_verl_offloads(findings):
    assert findings("full")[2]["attached"] == ["actor", "critic"]
    assert findings("lora")[2]["attached"] == []


def test_what_cannot_work_is_refused_by_name(findings):
    fsdp1, ulysses = findings("full")[2]["refusals"]
    assert "Set strategy=fsdp2" in fsdp1
    assert "ulysses_sequence_parallel_size=2" in ulysses


def run_on_gpu(environment, folder, *cases):
    run_isolated(environment, folder, ["tests.integrations.verl_gpu", *cases], modules=())
    return lambda case, rank=0: torch.load(folder / f"{case}-{rank}.pt")


def assert_same_after_offloads(stock, ours, facts, tolerance):
    """Each pass has had new windows. The stock reference has streamed its shards under CPUOffloadPolicy."""
    assert_same_passes(stock, ours, tolerance)
    assert facts["engine"] == "odc.integrations.verl"
    assert facts["attached"] == []
    assert all(facts["splits"].values())
    assert min(ours["vanilla"]["metrics"]["perf/shared"]) > 0


@pytest.mark.gpu
def test_on_a_gpu_every_pass_gives_the_stock_result_between_offloads(environment, tmp_path):
    findings = run_on_gpu(environment, tmp_path, "fp32", "lora")
    for case, rank in itertools.product(("fp32", "lora"), (0, 1)):
        assert_same_after_offloads(*findings(case, rank), tolerance=1e-5)


@pytest.mark.gpu
def test_the_windows_leave_the_gpu_and_training_in_bf16_goes_on(environment, tmp_path):
    wide = save_model(tmp_path / "wide", hidden_size=1024, intermediate_size=4096, initializer_range=0.02)
    Path(wide, "chat_template.jinja").write_text(TEMPLATE)
    findings = run_on_gpu(environment, tmp_path, "offloads", "bf16")
    rounds = findings("offloads")
    assert all(each["transport"] == "cuda-ipc" and each["windows"] > 2**26 for each in rounds)
    # Free memory is that of the whole GPU, on which another process may allocate at any time.
    assert statistics.median(each["freed"] / each["windows"] for each in rounds) > 0.95, rounds
    assert_same_after_offloads(*findings("bf16"), tolerance=0.1)


def run_ppo(environment, folder, vendor):
    """Three steps of PPO, with a critic and a reference. Returns the log, the metrics and the weights."""
    settings = flatten(yaml.safe_load(Path(__file__).with_name("verl_ppo.yaml").read_text()))
    arguments = ["verl.trainer.main_ppo", *(f"++{key}={value}" for key, value in settings.items())]
    folder.mkdir()
    log = run_isolated(environment, folder, arguments, vendor, ("verl_cpu", "verl_ppo"))
    metrics = [json.loads(line)["data"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return log, metrics, [torch.load(folder / f"weights-{step}.pt") for step in (0, 3)]


def test_main_ppo_under_ray_gives_the_stock_result(environment, tmp_path):
    assert_same_ppo(*(run_ppo(environment, tmp_path / vendor, vendor) for vendor in ("odc", "none")))


def assert_same_ppo(ours, stock):
    (log, metrics, (_, end)), (stock_log, expected, (start, stock_end)) = ours, stock
    assert (log.count("is on, for verl's"), stock_log.count("is on, for verl's")) == (3, 0)
    assert 0 < (end - stock_end).norm() <= 1e-5 * (stock_end - start).norm()
    for step, wanted in zip(metrics, expected, strict=True):
        assert min(step["actor/perf/shared"], step["critic/perf/shared"]) > 0
        names = [name for name in wanted if name.startswith(("actor/", "critic/")) and "perf/" not in name]
        assert {name: step[name] for name in names} == pytest.approx(
            {name: wanted[name] for name in names}, rel=1e-4, abs=1e-5
        )
