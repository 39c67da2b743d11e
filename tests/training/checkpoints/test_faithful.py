"""Whole runs: what final/ and `odc export` take from the source, and runs that train part of a model."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from odc.data import Prompt, Sample, load_tokenizer
from odc.errors import UsageError
from odc.models import Lora, ModelSource
from odc.training.checkpoints import export_checkpoint, open_newest
from odc.training.checkpoints.disk_space import _export_bytes
from odc.training.checkpoints.identity import check_identity
from odc.training.checkpoints.tokenizer_files import add_tokenizer
from odc.training.stop_tokens import generation_config_of, trained_stop_tokens
from tests.models.helpers import materialize, perturb_adapters
from tests.models.sources import add_tensors, load_as_source, save_source
from tests.training.checkpoints.helpers import (
    assert_same_weights,
    changed,
    crashed_copy,
    finish,
    forge,
    run,
    weights,
)
from tests.training.reference import make_rows, mean_loss, read_metrics, write_rows

END_OF_TEXT, END_OF_TURN, THINK = 2, 3, 5
ROWS = make_rows([90, 9, (20, 4)])


def save_tokenizer(folder):
    """In the spelling of transformers 4."""
    words = ["a", "b", "<|endoftext|>", "<|im_end|>", "<|im_start|>", "<|think|>", "user", "assistant", "?"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[2:6])
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": words[2], "chat_template": "old"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"additional_special_tokens": words[3:6]})
    )
    return folder


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def export(output, target, **options):
    export_checkpoint(open_newest(output, print), target, **options)
    return target


def test_final_and_an_export_of_the_checkpoint_take_the_rest_from_the_source(ranks, tmp_path, values):
    source, out = save_tokenizer(save_source(tmp_path / "in", "qwen3_5")), tmp_path / "out"
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b a"}]}
    data = {"path": write_rows(tmp_path / "chats.jsonl", [chat] * 3), "chat_template": "chatml"}
    finish(ranks(2), changed(values, model={"path": str(source)}, data=data, train={"steps": 1}))

    before, after = weights(source), weights(out / "final")
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key], before[key]) for key in before if "visual" in key or "mtp" in key)
    assert load_as_source(out / "final", source).generation_config.eos_token_id == [END_OF_TEXT, END_OF_TURN]
    final, original = files_in(out / "final"), files_in(source)
    assert final.keys() == {*original, "chat_template.jinja"}
    assert final["tokenizer.json"] == original["tokenizer.json"]
    template = {"chat_template": final["chat_template.jinja"].decode()}
    assert (
        json.loads(final["tokenizer_config.json"]) == json.loads(original["tokenizer_config.json"]) | template
    )
    assert files_in(export(out, tmp_path / "exported")) == final

    moved = source.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match="is gone"):
        export(out, tmp_path / "again")
    with pytest.raises(UsageError, match="not the model that was trained on"):
        export(out, tmp_path / "again", base=str(out / "final"))
    assert files_in(export(out, tmp_path / "again", base=str(moved))) == final


def test_a_checkpoint_with_every_tensor_is_exported_without_its_source(ranks, tmp_path, values, capsys):
    source = shutil.copytree(values["model"]["path"], tmp_path / "in")
    finish(ranks(1), changed(values, model={"path": str(source)}, train={"steps": 1}))
    shutil.rmtree(source)
    assert_same_weights(export(tmp_path / "out", tmp_path / "exported"), tmp_path / "out/final")
    assert "not that model's other files" in capsys.readouterr().err


def test_a_tokenizer_from_elsewhere_replaces_the_source_s_in_the_older_spelling(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.model").write_text("The source's.")
    tokenizer = load_tokenizer(str(save_tokenizer(tmp_path)))
    add_tokenizer(tmp_path / "out", tokenizer)
    settings = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert "extra_special_tokens" not in settings
    assert not (tmp_path / "out/tokenizer.model").exists()
    assert "<|think|>" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").all_special_tokens


class Samples(list):
    kind = "sft"


def test_only_a_token_that_ends_answers_becomes_a_stop_token(tmp_path):
    whole, cut_off = [-100, THINK, 0, END_OF_TURN, -100], [-100, THINK]
    earlier_turn = [-100, 1, 4, -100, *whole]
    samples = Samples(Sample(None, np.array(labels)) for labels in (whole, cut_off, earlier_turn))
    assert trained_stop_tokens(samples, load_tokenizer(str(save_tokenizer(tmp_path)))) == [END_OF_TURN]


@pytest.mark.parametrize(
    ("prompt", "expected"), [([0, END_OF_TURN], {"eos_token_id": [8, END_OF_TURN]}), ([0], None)]
)
def test_rollouts_teach_the_stop_token_of_their_template(tmp_path, prompt, expected):
    prompts = Samples([Prompt(np.array(prompt), {})])
    prompts.kind = "prompts"
    source, model = SimpleNamespace(config={"eos_token_id": 8}), SimpleNamespace(generation_config=None)
    tokenizer = load_tokenizer(str(save_tokenizer(tmp_path)))
    assert (
        generation_config_of(SimpleNamespace(source=source, model=model, tokenizer=tokenizer, train=prompts))
        == expected
    )


def test_the_disk_estimate_counts_what_is_carried_along(tmp_path):
    source = save_source(tmp_path / "in", "qwen3_5")
    add_tensors(source, {"mtp.large.weight": torch.zeros(2**20)})
    (source / "notes.txt").write_bytes(bytes(2**20))
    model = materialize(ModelSource.from_path(str(source)))
    model.export(tmp_path / "out", torch.bfloat16)
    estimate = _export_bytes(SimpleNamespace(model=model, settings=SimpleNamespace(dtype=torch.bfloat16)))
    assert 1 <= estimate / sum(map(len, files_in(tmp_path / "out").values())) < 1.02


def test_a_checkpoint_that_also_holds_a_tower_is_of_the_same_run():
    now = {"parameters": {"text": [[2], True]}, "weights": {"text": "a"}}
    saved = {
        "parameters": {"text": [[2], True], "tower": [[3], True]},
        "weights": {"text": "a", "tower": "b"},
    }
    check_identity(saved, now, "It")
    with pytest.raises(UsageError, match="other parameters"):
        check_identity(now, saved, "It")


def two_steps(values, tmp_path, **model):
    """Both are on all of ROWS, of which the first is too long for one rank."""
    data = {"path": write_rows(tmp_path / "three.jsonl", ROWS)}
    train = {"steps": 2, "microbatch_tokens": 64, "clip_norm": None}
    return changed(
        values, model=model, data=data, train=train, optim={"schedule": "constant", "weight_decay": 0}
    )


def train_reference(model):
    optimizer = torch.optim.SGD(
        [each for each in model.parameters() if each.requires_grad], 0.3, momentum=0.9
    )
    for _ in range(2):
        optimizer.zero_grad()
        mean_loss(model, ROWS)[0].backward()
        optimizer.step()
    return model


def assert_resumes_and_exports(ranks, tmp_path, values):
    output = crashed_copy(tmp_path / "out", tmp_path / "resumed", 1)
    assert "after step 1" in finish(ranks(2), changed(values, output=output))
    assert_same_weights(output / "final", tmp_path / "out/final", atol=2e-6)
    assert files_in(export(output, tmp_path / "exported")) == files_in(output / "final")


@pytest.mark.parametrize(
    ("name", "freeze"), [("llama3", ["embed_tokens", "layers.0"]), ("qwen3_vl", ["language_model.layers.1"])]
)
def test_a_run_with_frozen_parameters_trains_the_others(ranks, tmp_path, values, name, freeze):
    source = save_source(tmp_path / "in", name)
    values = two_steps(values, tmp_path, path=str(source), freeze=freeze)
    finish(ranks(3), values)
    reference = load_as_source(source, source)
    for key, parameter in reference.named_parameters():
        parameter.requires_grad_(not any(each in key for each in freeze))
    trained = load_as_source(tmp_path / "out/final", source)
    torch.testing.assert_close(trained.state_dict(), train_reference(reference).state_dict())
    assert_resumes_and_exports(ranks, tmp_path, values)
    assert "trains others" in ranks(2).run(run, changed(values, model={"freeze": ["norm"]}))[0]


def save_adapter(tmp_path, source, **options):
    model = perturb_adapters(materialize(ModelSource.from_path(str(source)), lora=Lora(2, 3, **options)))
    model.export(tmp_path / "adapter", torch.float32)
    return str(tmp_path / "adapter")


def test_a_run_continues_an_adapter_of_experts_and_embeddings_as_peft_would(ranks, tmp_path, values):
    from peft import PeftModel, get_peft_model_state_dict

    source = save_source(tmp_path / "in", "qwen3_moe")
    adapter = save_adapter(tmp_path, source, targets=("gate_proj", "up_proj", "down_proj"), embeddings=True)
    values = two_steps(values, tmp_path, path=str(source), lora={"path": adapter})
    finish(ranks(3), values)
    reference = PeftModel.from_pretrained(load_as_source(source, source), adapter, is_trainable=True).eval()
    expected = get_peft_model_state_dict(train_reference(reference))
    torch.testing.assert_close(weights(tmp_path / "out/final"), expected)

    values["model"]["lora"]["path"] = str(shutil.move(adapter, tmp_path / "moved"))
    assert_resumes_and_exports(ranks, tmp_path, values)
    merged = load_as_source(export(tmp_path / "out", tmp_path / "merged", merge=True), source)
    torch.testing.assert_close(merged.state_dict(), reference.merge_and_unload().state_dict())
    values["model"]["lora"]["path"] = str(tmp_path / "out/final")
    assert "is from another run" in ranks(2).run(run, values)[0]


@pytest.mark.parametrize("continues", [True, False])
def test_the_reference_is_the_model_that_training_started_from(ranks, tmp_path, values, continues):
    source = save_tokenizer(save_source(tmp_path / "in", "llama3"))
    # With so small an alpha, only the embeddings have an effect.
    lora = {"path": save_adapter(tmp_path, source)} if continues else {"alpha": 1e-6, "embeddings": True}
    pair = {"prompt": "a", "chosen": "b a", "rejected": "a"}
    data = {"path": write_rows(tmp_path / "pairs.jsonl", [pair] * 3), "chat_template": "chatml"}
    model = {"path": str(source), "lora": lora}
    finish(ranks(2), changed(values, model=model, data=data, objective={"type": "dpo"}, train={"steps": 2}))
    first, second = (each["train/loss"] for each in read_metrics(tmp_path / "out"))
    assert first == pytest.approx(math.log(2), abs=1e-6)
    assert second < first - 1e-3


def test_a_run_of_the_first_release_goes_on_without_the_experts_that_its_targets_now_name(
    ranks, tmp_path, values
):
    source, lora = str(save_source(tmp_path / "in", "deepseek_v3")), {"targets": ["down_proj"]}
    values = two_steps(values, tmp_path, path=source, lora=lora | {"experts": False})
    finish(ranks(2), values)
    assert not any(".experts" in name for name in weights(tmp_path / "out/final"))

    old = crashed_copy(tmp_path / "out", tmp_path / "old", 1)
    checkpoint = old / "checkpoints/step-000001"
    state = json.loads((checkpoint / "state.json").read_text())
    del state["identity"]["model.lora.experts"], state["model"]["lora"]["experts"]
    forge(checkpoint, "state.json", json.dumps(state).encode())
    assert weights(export(old, tmp_path / "exported")).keys() == weights(tmp_path / "out/final").keys()

    values = changed(values, model={"lora": lora}, checkpoint={"resume": True}, output=old)
    finish(ranks(2), values)
    assert_same_weights(old / "final", tmp_path / "out/final", atol=1e-6)
    assert "has finished its 2 steps" in ranks(2).run(run, values)[0]
