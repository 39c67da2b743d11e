import subprocess
import sys
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from odc.errors import UsageError
from odc.models import MODELS, PRESETS, ModelSource, pack
from tests.models.helpers import CONFIGS, CPU, materialize, samples_of

PARAMETERS = {
    "tiny": 26_784,
    "small": 1_574_016,
    "gpt2": 124_439_808,
    "smollm2-135m": 134_515_008,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-3b": 3_085_938_688,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "qwen2.5-32b": 32_763_876_352,
}


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.mark.parametrize("name", PRESETS)
def test_presets_have_the_published_sizes(name):
    parameters = list(ModelSource.from_preset(name).build(MODELS.create("gpt")).parameters())
    assert sum(parameter.numel() for parameter in parameters) == PARAMETERS[name]
    assert all(parameter.is_meta and parameter.dtype == torch.float32 for parameter in parameters)


@pytest.mark.parametrize(
    ("name", "tokens", "expected"),
    [("tiny", 100, 100), ("small", 9000, 9000), ("gpt2", 100, 50_257), ("gpt2", 60_000, 60_000)],
)
def test_the_vocabulary_fits_the_tokenizer(name, tokens, expected):
    assert ModelSource.from_preset(name, tokens).build().vocab_size == expected


@pytest.mark.parametrize("name", ["gpt2", "qwen2.5-0.5b"])
def test_overrides_change_one_model_and_not_the_preset(name):
    assert len(ModelSource.from_preset(name, num_hidden_layers=3).build().units()) == 3
    assert len(ModelSource.from_preset(name).build().units()) > 3


def test_mistyped_presets_and_keys_get_a_suggestion():
    with pytest.raises(UsageError, match=r"model\.preset.*Did you mean 'qwen2\.5-7b'"):
        ModelSource.from_preset("qwen2.5-7B")
    with pytest.raises(UsageError, match="Did you mean 'num_hidden_layers'"):
        ModelSource.from_preset("tiny", num_hiden_layers=1)


@pytest.mark.parametrize("name", CONFIGS)
def test_flops_equal_those_counted(name):
    model, length = materialize(ModelSource(CONFIGS[name], None)), 16
    math_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_attention, FlopCounterMode(display=False) as counter:
        model(pack(samples_of(length), CPU), logits=True).sum().backward()
    # The plain kernel also computes the masked half of the scores.
    expected = model.flops.per_token * length + 2 * model.flops.per_token_squared * length**2
    assert counter.get_total_flops() == expected


def test_building_a_preset_imports_nothing_heavy():
    code = (
        "import sys, odc.models; odc.models.ModelSource.from_preset('qwen2.5-0.5b').build().flops;"
        "print([*{'transformers', 'torch._dynamo', 'torch.distributed.tensor'} & sys.modules.keys()])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "[]"


def test_a_cached_hub_model_loads_offline(offline_cache):
    repository, commit = offline_cache / "models--someone--tiny", "a" * 40
    materialize(ModelSource.from_preset("tiny")).export(repository / "snapshots" / commit, torch.float32)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    source = ModelSource.from_path("someone/tiny")
    assert source.folder.samefile(repository / "snapshots" / commit)
    assert source.build().vocab_size == 256


def test_only_what_training_reads_is_downloaded(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    wanted = ["config.json", "model-00001-of-00002.safetensors", "tokenizer.model", "chat_template.jinja"]
    others = ["pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors"]
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path) as download:
        ModelSource.from_path("someone/tiny")
    patterns = download.call_args.kwargs["allow_patterns"]
    assert list(huggingface_hub.utils.filter_repo_objects(wanted + others, allow_patterns=patterns)) == wanted


def test_a_hub_model_s_code_is_exported_and_not_run(tmp_path, monkeypatch):
    def download(path, allow_patterns, tqdm_class):
        for name in huggingface_hub.utils.filter_repo_objects(["modeling.py"], allow_patterns=allow_patterns):
            (tmp_path / "in" / name).write_text("raise SystemExit")
        return tmp_path / "in"

    config = ModelSource.from_preset("tiny").config | {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
    materialize(ModelSource(config, None)).export(tmp_path / "in", torch.float32)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    materialize(ModelSource.from_path("someone/tiny")).export(tmp_path / "out", torch.float32)
    assert (tmp_path / "out/modeling.py").read_text() == "raise SystemExit"


@pytest.mark.parametrize(("quiet_s", "shown"), [(3600, False), (0, True)])
def test_only_a_download_that_lasts_shows_a_bar(tmp_path, capsys, monkeypatch, quiet_s, shown):
    def download(path, allow_patterns, tqdm_class):
        with tqdm_class(desc="Fetching 2 files", total=2) as bar:
            bar.update(2)
            bar.set_description("Download complete")
        return tmp_path

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr("odc.models.hub._QUIET_S", quiet_s)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    ModelSource.from_path("someone/tiny")
    assert bool(capsys.readouterr().err) == shown


@pytest.mark.parametrize("path", ["someone/absent", "./absent", "/absent/model", "a/b/c", "", __file__])
def test_a_mistyped_path_is_one_line_that_names_the_key(offline_cache, path):
    with pytest.raises(UsageError, match=r"^model\.path=[^\n]*$") as caught:
        ModelSource.from_path(path)
    assert repr(path) in str(caught.value)
