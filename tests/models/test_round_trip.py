"""An export has its source's class, names, files and untrained tensors, and means what the model does."""

import copy
import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from typer.testing import CliRunner

from odc.cli import app
from odc.errors import UsageError
from odc.models import Lora, ModelSource, pack
from odc.models.transformers.network import drop_towers
from odc.models.weights import exporting
from tests.models.helpers import (
    CONFIGS,
    CPU,
    assert_near,
    materialize,
    perturb_adapters,
    run_reference,
    samples_of,
    save_reference,
)
from tests.models.sources import EXTRA_TENSORS, FILES, add_tensors, load_as_source, save_source, tensors_in
from tools import zoo

SAMPLES = samples_of(19, 6)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assert_has_the_files_of(source, export):
    assert {file.name for file in export.iterdir()} == {file.name for file in source.iterdir()}
    assert all((export / name).read_text() == text for name, text in FILES.items())
    assert config_in(export) == config_in(source) | {"torch_dtype": "float32"}


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_a_trained_model_is_its_source_with_the_update(tmp_path, name):
    source, export = save_source(tmp_path / "in", name), tmp_path / "out"
    model = materialize(ModelSource.from_path(str(source)))
    model.export(export, torch.float32)
    assert_has_the_files_of(source, export)
    torch.testing.assert_close(tensors_in(export), tensors_in(source), rtol=0, atol=0)

    reference = load_as_source(source, source)
    for each, log_probs in [
        (model, model(pack(SAMPLES, CPU))),
        (reference, run_reference(reference, SAMPLES)[1]),
    ]:
        (-log_probs.mean()).backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    model.export(export, torch.float32)
    loaded = load_as_source(export, source)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict())
    assert_near(model(pack(SAMPLES, CPU), logits=True), run_reference(loaded, SAMPLES)[0])


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_an_adapter_means_the_same_on_its_source_merged_and_continued(tmp_path, name):
    from peft import PeftModel, get_peft_model_state_dict

    folder, adapter, batch = save_source(tmp_path / "in", name), tmp_path / "adapter", pack(SAMPLES, CPU)
    source = ModelSource.from_path(str(folder))
    targets = {
        each.rpartition(".")[2]
        for site in source.build().linear_layers()
        for each in site.halves or [site.name]
    }
    model = perturb_adapters(materialize(source, lora=Lora(2, 3, tuple(targets), embeddings=True)))
    with torch.no_grad():
        model.output_head().weight.mul_(1.1)
    model.export(adapter, torch.float32)
    assert not (adapter / "config.json").exists()

    peft = PeftModel.from_pretrained(load_as_source(folder, folder), adapter, is_trainable=True).eval()
    torch.testing.assert_close(get_peft_model_state_dict(peft), tensors_in(adapter), rtol=0, atol=0)
    logits, log_probs = run_reference(peft, SAMPLES)
    assert_near(model(batch, logits=True), logits)
    (log_probs.sum() + model(batch).sum()).backward()
    expected = {
        key.replace(".modules_to_save", "").replace(".default", ""): each.grad
        for key, each in peft.named_parameters()
        if each.grad is not None
    }
    for key, gradient in expected.items():
        assert_near(model.get_parameter(model.adapters.exported[key]).grad, gradient, 1e-4, key)
    assert len(expected) == sum(each.grad is not None for each in model.parameters())

    continued = materialize(source, lora=Lora(path=str(adapter), merge=True))
    torch.testing.assert_close(continued.state_dict(), model.state_dict(), rtol=0, atol=0)
    continued.export(tmp_path / "merged", torch.float32)
    assert_has_the_files_of(folder, tmp_path / "merged")
    assert_near(run_reference(load_as_source(tmp_path / "merged", folder), SAMPLES)[0], logits)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3"])
def test_pefts_auto_class_finds_the_class_that_an_adapter_is_for(tmp_path, name):
    from peft import AutoPeftModelForCausalLM, PeftModel

    folder, adapter = save_source(tmp_path / "in", name), tmp_path / "adapter"
    model = perturb_adapters(materialize(ModelSource.from_path(str(folder)), lora=Lora()))
    model.export(adapter, torch.float32)
    loaded = [AutoPeftModelForCausalLM.from_pretrained(adapter)]
    if name == "qwen3_5":  # The manual's way onto the class of the text model alone.
        text, moved = AutoModelForCausalLM.from_pretrained(folder), {"^model.language_model": "model"}
        loaded.append(PeftModel.from_pretrained(text, adapter, key_mapping=moved))
    for each in loaded:
        assert_near(run_reference(each, SAMPLES)[0], model(pack(SAMPLES, CPU), logits=True))


def test_a_vision_tower_takes_no_memory_and_keeps_its_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "FILE_BYTES", 20_000)
    source = save_source(tmp_path / "in", "gemma3")
    model = materialize(ModelSource.from_path(str(source)))
    assert all("language_model" in name for name in model.state_dict())
    model.export(tmp_path / "out", torch.bfloat16)
    before, after = tensors_in(source), tensors_in(tmp_path / "out")
    expected = {key: each.bfloat16() if "language_model" in key else each for key, each in before.items()}
    torch.testing.assert_close(after, expected, rtol=0, atol=0)
    assert sum(model.source.tensor_bytes(torch.bfloat16)) == sum(each.nbytes for each in after.values())
    assert load_as_source(tmp_path / "out", source).config.text_config.dtype == torch.float32


def multimodal_gemma4():
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma4",
        text_config=copy.deepcopy(zoo.ARCHITECTURES["gemma4_text"][1]),
        vision_config=tower | {"intermediate_size": 16, "position_embedding_size": 16},
        audio_config=tower | {"output_proj_dims": 16},
    )
    return AutoModelForImageTextToText.from_config(config)


def test_gemma4_s_projectors_keep_their_bits(tmp_path):
    multimodal_gemma4().save_pretrained(tmp_path / "in")
    model = materialize(ModelSource.from_path(str(tmp_path / "in")))
    model.export(tmp_path / "out", torch.bfloat16)
    before, after = tensors_in(tmp_path / "in"), tensors_in(tmp_path / "out")
    assert all(torch.equal(after[key], each) for key, each in before.items() if "language_model" not in key)
    # A checkpoint of release 0.1.0 holds it under this name, and opens only if that is passed over.
    assert model.transformers_names().is_in_tower("network.model.embed_audio.embedding_projection.weight")


def test_a_projector_that_also_embeds_tokens_is_built():
    network = multimodal_gemma4()
    network.model.embed_audio.embedding = torch.nn.Embedding(4, 16)  # As in Gemma 3n, which needs timm.
    assert set(drop_towers(network)) == {"vision_tower", "audio_tower", "embed_vision"}


def strip_prefix(tensors):
    return {key.removeprefix("transformer."): value for key, value in tensors.items()}


@pytest.mark.parametrize("family", ["gpt", "transformers"])
@pytest.mark.parametrize(
    "change",
    [
        lambda old: strip_prefix(old) | {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)},
        lambda old: old | {"lm_head.weight": old["transformer.wte.weight"].clone()},
        lambda old: {"lm_head.weight": old.pop("transformer.wte.weight")} | old,
        lambda old: {key: each if "ln_f" in key else each.bfloat16() for key, each in old.items()},
    ],
    ids=["as on the hub", "tied weight twice", "tied weight as the head", "a few in fp32"],
)
def test_the_source_s_way_to_store_its_tensors_is_kept(tmp_path, family, change):
    save_reference(tmp_path / "in", CONFIGS["gpt2"])
    stored = change(load_file(file := tmp_path / "in/model.safetensors"))
    save_file(stored, file)
    dtype = max(stored.values(), key=torch.numel).dtype
    materialize(ModelSource.from_path(str(tmp_path / "in")), family=family).export(tmp_path / "out", dtype)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), stored, rtol=0, atol=0)


def test_experts_that_are_stored_fused_stay_so(tmp_path):
    zoo.build("qwen3_5_moe").save_pretrained(tmp_path / "in", save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in tensors_in(tmp_path / "in"))
    materialize(ModelSource.from_path(str(tmp_path / "in"))).export(tmp_path / "out", torch.float32)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "llama4"])
def test_layouts_that_transformers_would_not_save_are_kept(tmp_path, name):
    """The first stores its experts transposed. The second trains as a class whose names lack a prefix."""
    _, qwen = zoo.ARCHITECTURES["qwen3_vl"]
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    widths = dict.fromkeys(
        ["hidden_size", "vision_output_dim", "projector_input_dim", "projector_output_dim"], 16
    )
    tower = widths | {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "image_size": 28,
    }
    settings = {
        "qwen3_vl_moe": qwen | {"text_config": qwen["text_config"] | experts},
        "llama4": {"text_config": zoo.ARCHITECTURES["llama4_text"][1], "vision_config": tower},
    }[name]
    reference = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **copy.deepcopy(settings)))
    reference.save_pretrained(source := tmp_path / "in")
    add_tensors(source, {k: v.mT.contiguous() for k, v in tensors_in(source).items() if "mlp.experts" in k})
    model = materialize(ModelSource.from_path(str(source)))
    assert_near(model(pack(SAMPLES, CPU)), run_reference(reference.eval(), SAMPLES)[1])
    model.export(tmp_path / "out", torch.float32)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(source), rtol=0, atol=0)


@pytest.mark.parametrize("auto_class", [AutoModelForImageTextToText, AutoModelForCausalLM])
@pytest.mark.parametrize("tied", [True, False])
def test_the_source_s_class_decides_whether_the_head_is_tied(tmp_path, auto_class, tied):
    """The whole model reads the top of its config, and the text model reads `text_config`."""
    config = zoo.make_config("qwen3_5", tie_word_embeddings=not tied)
    config.tie_word_embeddings = tied
    reference = auto_class.from_config(copy.deepcopy(config))
    config.architectures = [type(reference).__name__]
    reference.save_pretrained(source := tmp_path / "in")
    config.save_pretrained(source)
    model = materialize(ModelSource.from_path(str(source)))
    is_tied = reference.lm_head.weight is reference.get_input_embeddings().weight
    assert (model.output_head().weight is model.network.get_input_embeddings().weight) == is_tied
    model.export(tmp_path / "out", torch.float32)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(source), rtol=0, atol=0)
    assert config_in(tmp_path / "out")["text_config"] == config_in(source)["text_config"]
    assert config_in(tmp_path / "out")["tie_word_embeddings"] == tied


def test_gemma4_loads_from_a_config_in_the_hub_s_spelling(tmp_path):
    reference = zoo.build("gemma4_text", head_dim=8).eval()
    reference.save_pretrained(tmp_path)
    config = {key: value for key, value in config_in(tmp_path).items() if key != "per_layer_config"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"global_head_dim": 16}))
    model = materialize(ModelSource.from_path(str(tmp_path)))
    assert_near(model(pack(SAMPLES, CPU)), run_reference(reference, SAMPLES)[1])


def test_the_simulator_takes_a_model_of_the_family_transformers(tmp_path):
    arguments = ["simulate", "longalign-like", "--steps=1", f"--model={save_source(tmp_path, 'mistral')}"]
    assert "lb-split" in CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_a_config_keeps_the_spelling_that_older_releases_read(tmp_path):
    source = save_source(tmp_path / "in", "mistral")
    config = {key: value for key, value in config_in(source).items() if key != "rope_parameters"}
    (source / "config.json").write_text(json.dumps(config | {"rope_theta": 1e6}))
    materialize(ModelSource.from_path(str(source))).export(tmp_path / "out", torch.float32)
    assert config_in(tmp_path / "out") == config | {"rope_theta": 1e6, "torch_dtype": "float32"}


def test_untrained_weights_in_other_formats_are_left_behind(tmp_path):
    source = save_source(tmp_path / "in", "llama3")
    wanted = {file.name for file in source.iterdir()}
    (source / "original").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin.index.json", "original/params.json", ".env"):
        (source / name).write_text("old")
    materialize(ModelSource.from_path(str(source))).export(tmp_path / "out", torch.float32)
    assert {file.name for file in (tmp_path / "out").iterdir()} == wanted


def test_a_source_that_has_vanished_does_not_cost_the_trained_weights(tmp_path, caplog):
    source = save_source(tmp_path / "in", "qwen3_next")
    model, stored = materialize(ModelSource.from_path(str(source))), tensors_in(source)
    shutil.rmtree(source)
    with caplog.at_level(logging.WARNING, "odc"):
        model.export(tmp_path / "out", torch.float32)
    assert "mtp.fc.weight" in caplog.text
    assert stored.keys() - tensors_in(tmp_path / "out").keys() == EXTRA_TENSORS["qwen3_next"].keys()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "whisper"}, "encoder-decoder"),
        ({"model_type": "clip"}, "no class that predicts the next token"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}, "quantised"),
        (CONFIGS["llama"] | {"quantization": {"bits": 4}}, "quantised"),
    ],
)
def test_what_cannot_be_trained_is_refused_in_a_line(config, message):
    with pytest.raises(UsageError, match=message) as caught:
        ModelSource(config, None).build()
    assert len(str(caught.value)) < 250


def test_packed_weights_are_called_quantised_whatever_the_config_says(tmp_path):
    source = save_source(tmp_path, "gpt_oss")
    add_tensors(source, {"model.layers.0.mlp.experts.down_proj_blocks": torch.ones(4, dtype=torch.uint8)})
    with pytest.raises(
        UsageError, match=r"down_proj_blocks as U8, and quantised.*save_original_format=False"
    ):
        ModelSource.from_path(str(source)).build()


@pytest.mark.parametrize(
    ("file", "message"), [("a.gguf", "GGUF"), ("adapter_config.json", "model.lora.path")]
)
def test_a_folder_of_another_kind_is_named(tmp_path, file, message):
    (tmp_path / file).touch()
    with pytest.raises(UsageError, match=message):
        ModelSource.from_path(str(tmp_path))
