"""Absurd configs and flags are refused, with the limit that they pass."""

import json

import pytest

from odc.cli import app
from odc.data import load_tokenizer
from odc.errors import UsageError
from odc.models import PRESETS, ModelSource
from odc.training.config.text import read_arguments
from odc.training.config.tree import Config


def laughs(first, repeat):
    levels = [f"k{n}: &a{n} " + repeat.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "{" + ", ".join([f"k0: &a0 {first}", *levels]) + "}"


YAML = {
    "aliases": (laughs("[x]", "[{}]"), "limit of 20,000 keys and values"),
    "merges": (laughs("{x: 1}", "{{<<: [{}]}}"), "limit of 20,000 keys and values"),
    "long alias": (laughs("x" * 10_000, "[{}]"), "limit of 1,048,576 characters"),
    "lists": ("[" * 1000 + "]" * 1000, "limit of 32 levels"),
    "blocks": ("- " * 1000, "limit of 32 levels"),
    "deep aliases": (
        "[&a0 x" + "".join(f", &a{n + 1} [*a{n}]" for n in range(40)) + "]",
        "limit of 32 levels",
    ),
    "circle": ("&a [*a]", "part of what it stands for"),
    "long": ("#" * (2**20 + 1), "limit of 1,048,576 characters"),
    "base 60": ("1" + ":1" * 1000, "limit of 100 digits"),
    "large": (str(2**64), "limit of 18,446,744,073,709,551,615"),
    "tag": ("!!bool maybe", "not a valid bool"),
    "date": ("2020-13-45", "not a valid timestamp"),
}


@pytest.mark.parametrize("name", YAML)
def test_yaml_is_limited_in_files_settings_and_flags(tmp_path, name):
    text, message = YAML[name]
    (tmp_path / "a.yaml").write_text(text)
    for argument in (str(tmp_path / "a.yaml"), f"model.overrides={text}"):
        with pytest.raises(UsageError, match=message):
            read_arguments([argument])
    with pytest.raises(UsageError, match=message):
        app(["plan", "aime-like", "--cost", text])


def test_a_key_is_limited_in_depth():
    with pytest.raises(UsageError, match="limit of 32 levels"):
        read_arguments(["a." * 1000 + "a=1"])


def test_aliases_work_and_a_setting_changes_only_the_key_that_it_names(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &x {k: 1}\nb: *x\nc: {<<: *x, k: 3}\n")
    assert read_arguments([str(tmp_path / "a.yaml"), "a.k=2"]) == {
        "a": {"k": 2},
        "b": {"k": 1},
        "c": {"k": 3},
    }


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("launch.ranks", 1024),
        ("comm.accumulate.slot_bytes", 2**33),
        ("model.lora.rank", 2**14),
        ("train.steps", 2**40),
        ("train.global_batch_size", 2**22),
        ("train.microbatch_tokens", 2**40),
        ("train.seed", 2**64 - 1),
        ("balance.cost.overhead_tokens", 10**9),
        ("objective.group_size", 2**22),
        ("objective.max_new_tokens", 2**24),
    ],
)
def test_a_config_key_goes_up_to_its_limit(key, limit):
    Config.from_dict(read_arguments(["objective.type=grpo", f"{key}={limit}"]))
    with pytest.raises(UsageError, match=f"{key.rpartition('.')[2]}=.*over the limit of {limit:,}"):
        Config.from_dict(read_arguments(["objective.type=grpo", f"{key}={limit + 1}"]))


@pytest.mark.parametrize(
    "flags",
    [
        "plan --ranks 1000000000",
        "plan --global-batch-size 1000000000",
        "plan --steps 1000000000",
        f"plan --microbatch-tokens {10**400}",
        f"plan --max-length {10**400}",
        "plan --speeds 1e-320",
        "simulate --samples-per-rank 1000000000",
        "simulate --steps 1000000000",
        "simulate --steps 1000000 --ranks 1000 --global-batch-size 1",
        "simulate --true-speeds 1e308",
        "simulate --model tiny --tflops 1e308",
        "simulate --model tiny --memory-gib 1e308",
        "simulate --model tiny --between 1e-320",
        "doctor --megabytes 1000000",
    ],
    ids=lambda flags: flags[:40],
)
def test_an_absurd_flag_is_refused(flags):
    with pytest.raises(UsageError, match="limit"):
        app([*flags.split(), "aime-like"])


@pytest.mark.parametrize(
    "key",
    [
        "num_hidden_layers",
        "n_layer",
        "depth",
        "num_experts",
        "hidden_size",
        "head_dim",
        "vocab_size",
        "n_positions",
    ],
)
def test_a_models_sizes_are_limited_before_anything_is_built(tmp_path, key):
    (tmp_path / "tokenizer.json").write_text("{}")
    for config in ({key: 10**9}, {"text_config": {key: 10**9}}):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", **config}))
        for load in (ModelSource.from_path, load_tokenizer):
            with pytest.raises(UsageError, match=f"{key}=1000000000 is over the limit"):
                load(str(tmp_path))


def test_presets_are_within_the_limits_and_their_overrides_are_checked():
    assert all(ModelSource.from_preset(name).config for name in PRESETS)
    with pytest.raises(UsageError, match="num_hidden_layers=1025 is over the limit of 1,024"):
        ModelSource.from_preset("tiny", num_hidden_layers=1025)
    with pytest.raises(UsageError, match=r"parameters=\d+ is over the limit"):
        ModelSource.from_preset("tiny", vocab_size=2**27, hidden_size=2**20).build()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 100 + "]" * 100, "limit of 32 levels"),
        ("[" * 10**5, "Cannot read"),
        ("[" + "0," * 2**21 + "0]", "limit of 2,097,152 values"),
    ],
    ids=["deep", "deeper", "long"],
)
def test_a_models_json_files_are_limited(tmp_path, value, message):
    (tmp_path / "config.json").write_text(f'{{"a": {value}}}')
    with pytest.raises(UsageError, match=message):
        ModelSource.from_path(str(tmp_path))
