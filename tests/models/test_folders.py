"""Folders as they are found, sound and damaged, and as they are written."""

import json
import math
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from odc.errors import OdcError, UsageError
from odc.models import ModelSource
from odc.models.weights import exporting
from tests.models.helpers import CONFIGS, materialize

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


def export(folder, name="llama"):
    model = materialize(ModelSource(CONFIGS[name] | {"tie_word_embeddings": True}, None))
    model.export(folder, torch.float32)
    return model


def rewrite(folder, change):
    file = folder / "model.safetensors"
    tensors = change(load_file(file))
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, file)


def assert_loads_as(folder, model):
    loaded = materialize(ModelSource.from_path(str(folder)))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", lambda old: {key.removeprefix("transformer."): value for key, value in old.items()}),
        ("gpt2", lambda old: old | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}),
        ("llama", lambda old: old | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}),
        ("llama", lambda old: old | {"lm_head.weight": old[EMBEDDING]}),
        ("llama", lambda old: old | {"lm_head.weight": old[EMBEDDING], EMBEDDING: None}),
    ],
    ids=["no prefix", "saved mask", "saved frequencies", "tied weight twice", "tied weight as the head"],
)
def test_other_ways_to_save_the_same_model(tmp_path, name, change):
    model = export(tmp_path, name)
    rewrite(tmp_path, change)
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks {NORM}"),
        ({NORM: torch.ones(31)}, rf"{NORM} has shape \(31,\), not \(32,\)"),
        ({"score.weight": torch.ones(2, 32)}, "no place for score.weight"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, "I8, and quantised"),
        ({NORM: torch.ones(32, dtype=torch.float8_e4m3fn)}, "F8_E4M3, and quantised"),
        ({"norm.weight": torch.ones(32)}, "stored twice"),
        ({"lm_head.weight": torch.ones(60, 32)}, r"lm_head.weight has shape \(60, 32\)"),
    ],
)
def test_weights_that_do_not_fit_are_found_by_build(tmp_path, changes, message):
    export(tmp_path)
    rewrite(tmp_path, lambda old: old | changes)
    with pytest.raises(UsageError, match=message):
        ModelSource.from_path(str(tmp_path)).build()


def test_a_head_that_contradicts_the_tie_is_not_dropped(tmp_path):
    export(tmp_path)
    rewrite(tmp_path, lambda old: old | {"lm_head.weight": old[EMBEDDING] + 1})
    with pytest.raises(UsageError, match="tie_word_embeddings to false"):
        materialize(ModelSource.from_path(str(tmp_path)))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("model-00002-*", lambda f: f.write_bytes(f.read_bytes()[:-1]), "model-00002.*damaged"),
        ("model-00002-*", lambda f: f.write_text("version https://git-lfs"), "model-00002.*damaged"),
        ("model-00002-*", lambda f: f.unlink(), "model-00002.*missing"),
        ("*.index.json", lambda f: f.rename(f.with_name("pytorch_model.bin")), "Pickled weights"),
        ("*.index.json", lambda f: f.write_text("{}"), "weight_map"),
        ("*.index.json", lambda f: f.write_text('{"weight_map": {"a": "../b"}}'), "files beside it"),
        ("config.json", lambda f: f.write_text("{,"), "Cannot read .*config.json.*line 1"),
        ("config.json", lambda f: f.write_text("[]"), "JSON object"),
        ("config.json", lambda f: f.unlink(), "model.path=.*no config.json"),
    ],
)
def test_damaged_files_are_named(tmp_path, monkeypatch, pattern, damage, message):
    monkeypatch.setattr(exporting, "FILE_BYTES", 30_000)
    export(tmp_path)
    damage(next(tmp_path.glob(pattern)))
    with pytest.raises(UsageError, match=message):
        ModelSource.from_path(str(tmp_path)).build()


def test_a_model_with_no_memory_cannot_be_filled():
    with pytest.raises(UsageError, match="to_empty"):
        ModelSource.from_preset("tiny").build().initialize(0)


def test_export_casts_and_records_the_dtype(tmp_path):
    model = materialize(ModelSource(CONFIGS["qwen2"] | {"torch_dtype": "float16"}, None))
    model.export(tmp_path, torch.bfloat16)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode
    assert_loads_as(tmp_path, model.bfloat16().float())


def test_export_bounds_its_files_and_replaces_an_earlier_one(tmp_path, monkeypatch):
    export(tmp_path, "gpt2")
    monkeypatch.setattr(exporting, "FILE_BYTES", 12_000)
    assert_loads_as(tmp_path, model := export(tmp_path))
    sizes = [sum(each.nbytes for each in load_file(file).values()) for file in tmp_path.glob("*.safetensors")]
    assert max(sizes) <= 12_000
    assert sum(sizes) == sum(4 * math.prod(parameter.shape) for parameter in model.parameters())


def test_an_export_cut_short_leaves_the_earlier_one(tmp_path):
    model = export(tmp_path)
    full = mock.patch.object(exporting, "save_file", side_effect=OSError("No space left on device"))
    with full, pytest.raises(OdcError, match="No space left"):
        export(tmp_path, "gpt2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert_loads_as(tmp_path, model)
