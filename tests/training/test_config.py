from types import SimpleNamespace

import pytest
import torch
import yaml

from odc import UsageError
from odc.balance import POLICIES
from odc.launch.attempts import Job
from odc.training import Config
from odc.training.config.text import read_arguments
from odc.training.inputs import load_inputs
from odc.training.memory_budget import DeviceSettings
from odc.training.optim import OptimOptions
from odc.training.records.output import check_output
from odc.yaml_text import to_yaml
from tests.training.reference import make_rows, write_rows

NAMED = ["model.preset=tiny", "data.path=rows.jsonl"]
EVERY_SECTION = """
model:      {path: some/model}
data:       {path: a.jsonl, eval_path: b.jsonl, max_length: 8192, overlong: truncate, shuffle: true}
objective:  {type: sft}
train:      {steps: 100, global_batch_size: 32, microbatch_tokens: auto, dtype: bf16, clip_norm: 1.0, seed: 0}
optim:      {type: adamw, lr: 1e-5, weight_decay: 0.0, schedule: cosine, warmup_steps: 0}
balance:    {type: auto, cost: flops}
sharding:   {type: full}
comm:       {transport: auto, accumulate: daemon, timeout_s: 600}
checkpoint: {every: 0, keep: 2, resume: false}
launch:     {ranks: 2}
plugins:    []
output:     runs/first
"""


def config(*arguments):
    return Config.from_dict(read_arguments(arguments))


def test_settings_go_on_top_of_the_file_and_the_result_reads_back(tmp_path):
    (path := tmp_path / "config.yaml").write_text(EVERY_SECTION)
    settings = ["optim.lr=3e-4", "optim.betas=[0.8, 0.9]", "balance.cost.crossover=100", "output=007"]
    settings += ["model.lora.targets=[q_proj]", "objective.type=grpo", "objective.reward.type=math"]
    loaded = config(str(path), *settings)
    assert (loaded.schedule.lr, loaded.optimizer.betas, loaded.cost.crossover) == (3e-4, (0.8, 0.9), 100)
    assert (loaded.output, loaded.train.steps) == ("007", 100)
    path.write_text(to_yaml(loaded.to_dict()))
    assert config(str(path)) == loaded
    assert yaml.safe_load(path.read_text())["optim"]["lr"] == 3e-4


def test_a_folder_named_after_a_learning_rate_reads_back_as_text(tmp_path):
    (path := tmp_path / "config.yaml").write_text(to_yaml(config("output=3e-4").to_dict()))
    assert config(str(path)).output == "3e-4"


def test_a_home_folder_without_its_slash_is_named():
    with pytest.raises(UsageError, match="output=~runs/first: there is no such user"):
        check_output("~runs/first", False, Job())


def test_auto_takes_equal_microbatch_counts_only_for_collectives():
    assert POLICIES.describe(config("comm.transport=collective").policy)["type"] == "lb-micro"
    assert POLICIES.describe(config().policy)["type"] == "lb-split"


def test_a_saved_config_runs_as_the_collective_baseline(tmp_path):
    (path := tmp_path / "config.yaml").write_text(to_yaml(config().to_dict()))
    assert config(str(path), "comm.transport=collective") == config("comm.transport=collective")


def test_options_without_a_type_are_the_default_entrys():
    assert config("balance.cost.crossover=100").cost(100) == 200


def test_the_demo_has_its_own_defaults():
    assert config().is_demo
    assert config().schedule.lr > config(*NAMED).schedule.lr
    assert config("optim.lr=0.5").schedule.lr == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian.steps=3"], "Unknown key trian. Did you mean 'train'?"),
        (["train.step=3"], "Unknown key train.step. Did you mean 'steps'?"),
        (["optim.warmup_step=3"], "Did you mean 'warmup_steps'?"),
        (["balance.stael=true"], "Did you mean 'steal'?"),
        (["train.steps=0"], "train.steps=0: input should be greater than 0"),
        (["train.steps=2.5"], "train.steps=2.5"),
        (["train.steps=true"], "train.steps=true"),
        (["train.dtype=fp8"], "train.dtype='fp8': input should be 'auto', 'bf16' or 'fp32'"),
        (["train.microbatch_tokens=lots"], "train.microbatch_tokens='lots'"),
        (["train.steps=2", "train.epochs=1"], "both set"),
        (["optim.lr=.nan"], "optim.lr=nan"),
        (["optim.lr=-1"], "optim.lr=-1"),
        (["optim.momentum=0.9"], "Unknown key optim.momentum"),
        (["optim.type=no.such.Optimizer"], "optim.type='no.such.Optimizer' cannot be imported"),
        (["optim.type=os.getcwd"], "not a subclass"),
        (["optim.type=torch.optim.SGD", "optim.betas=1"], "refuses its options"),
        (["optim={type: torch.optim.AdamW, fused: true, foreach: true}"], "refuses its options"),
        (["optim.eps=0"], "optim.eps=0"),
        (["optim.betas=[0.9]"], "optim.betas=[0.9]: it has too few items"),
        (["train.epochs=1e308"], "train.epochs="),
        (["balance.type=lb-mni"], "unknown balancing policy 'lb-mni'. Did you mean 'lb-mini'?"),
        (["comm.transport=collective", "balance.steal=true"], "balance.steal"),
        (["model.preset=tiny"], "Set data.path"),
        (["data.path=x"], "Set model.path"),
        ([*NAMED, "model.path=x"], "Keep one"),
        (["model.lora.rnak=4"], "Unknown key model.lora.rnak. Did you mean 'rank'?"),
        (["model.lora.rank=0"], "model.lora.rank=0"),
        (["model.lora.targets=q_proj"], "model.lora.targets='q_proj'"),
        (["model.lora=true"], "model.lora is a section"),
        (["objective.type=dpo", "objective.beta=0"], "objective.beta=0"),
        (["train=3"], "train is a section"),
        (["train.steps=3", "train.steps.more=1"], "has no keys"),
        (["train.steps=3", "oops"], "Cannot read 'oops'"),
        (["train.steps=[1"], "train.steps=[1"),
        (["missing.yaml"], "Cannot read the config file missing.yaml"),
        (["plugins=[no_such_plugin]"], "no_such_plugin"),
        (["output="], "output=''"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UsageError) as caught:
        config(*arguments)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"train:\n  steps: 1\n  steps: 2\n", "line 3: 'steps' is set twice"),
        (b"train:\n\tsteps: 1\n", "line 2"),
        (b"- a\n- b\n", "is not a config"),
        (b"a: \x80\x81", "is not YAML"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_bytes(text)
    with pytest.raises(UsageError, match=message):
        config(str(path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.microbatch_tokens=10", "balance.type=lb-mini"], "11 tokens, more than .*tokens=10"),
        (["data.max_length=10", "data.overlong=error"], "line 30"),
        (["model.preset=gpt2", "model.overrides.n_positions=10"], "data.max_length=10"),
        (["model.overrides.vocab_size=5"], "line 1"),
        (["data.eval_path=nowhere.jsonl"], "data.eval_path"),
    ],
)
def test_data_that_cannot_be_trained_is_found_first(tmp_path, settings, message):
    path = write_rows(tmp_path / "rows.jsonl", make_rows([9] * 29 + [11]))
    with pytest.raises(UsageError, match=message):
        load_inputs(config("model.preset=tiny", f"data.path={path}", *settings))


def test_a_cap_need_only_hold_what_is_left_after_cutting(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", make_rows([9] * 29 + [11]))
    settings = ["data.max_length=10", "train.microbatch_tokens=10", "train.global_batch_size=8"]
    inputs = load_inputs(config("model.preset=tiny", f"data.path={path}", *settings))
    assert (inputs.longest, inputs.train.report.truncated, inputs.steps) == (10, 1, 4)


def test_any_share_of_an_epoch_takes_a_step(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", make_rows([9]))
    assert load_inputs(config("model.preset=tiny", f"data.path={path}", "train.epochs=1e-9")).steps == 1


def test_frozen_weights_leave_the_optimizers_memory_to_activations(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", make_rows([9]))
    settings = ["model.preset=small", f"data.path={path}", "train.microbatch_tokens=10"]
    # 1.6M parameters: 28 MB if all train, 9 MB if none does.
    world = SimpleNamespace(
        device=torch.device("cpu"), group=SimpleNamespace(size=1), memory_bytes=20e6, ranks_per_host=1
    )
    full, lora = config(*settings), config(*settings, "model.lora={rank: 2, merge: true}")
    assert [DeviceSettings.of(each, load_inputs(each), world).recompute for each in (full, lora)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [2, 4, 4, 4, 4, 4]),
        ("linear", [2, 4, 4, 3, 2, 1]),
        ("cosine", [2, 4, 4, 2 + 2**0.5, 2, 2 - 2**0.5]),
    ],
)
def test_schedules(name, rates):
    schedule = OptimOptions(None, lr=4, schedule=name, warmup_steps=2)
    assert [schedule.lr_at(step, 6) for step in range(1, 7)] == pytest.approx(rates)
