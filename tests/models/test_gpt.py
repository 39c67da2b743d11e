import copy
import json

import pytest
import torch

from odc.errors import UsageError
from odc.models import MODELS, ModelSource, pack
from tests.models.helpers import (
    CONFIGS,
    CPU,
    assert_near,
    materialize,
    run_reference,
    samples_of,
    save_reference,
)

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = [
    *[(name, {"tie_word_embeddings": tied}) for name in CONFIGS for tied in (True, False)],
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 19, "activation_function": "gelu"}),
    ("gpt2", {"scale_attn_weights": False, "activation_function": "relu", "layer_norm_epsilon": 0.1}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "rms_norm_eps": 0.1}),
    ("llama", {"pad_token_id": 3, "tie_word_embeddings": True}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 500}),
    ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 128}}),
    ("qwen2", {"rope_scaling": YARN}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    ("qwen3", {"rope_parameters": YARN | {"rope_theta": 300.0, "truncate": False, "beta_fast": 4}}),
    ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, "attention_bias": True}),
]


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_logits_and_gradients_match_transformers(tmp_path, name, changes):
    config = CONFIGS[name] | changes
    reference = save_reference(tmp_path, copy.deepcopy(config))
    samples = samples_of(40, 1, 7, 33)
    samples[0][0][0] = 3  # The padding token of one variant.
    batch = pack(samples, CPU)
    logits, log_probs = run_reference(reference, samples)
    weights = torch.randn_like(log_probs)
    (weights @ log_probs).backward()
    expected = {key: parameter.grad for key, parameter in reference.named_parameters()}

    # The config as written above, then as transformers respells it.
    for source in (ModelSource(config, tmp_path), ModelSource.from_path(str(tmp_path))):
        model = materialize(source)
        assert_near(model(batch, logits=True), logits)
        assert_near(ours := model(batch), log_probs)
        (weights @ ours).backward()
        for key, parameter in model.named_parameters():
            parts = [
                expected[p.name].T if p.transposed else expected[p.name]
                for p in model.stored_names.pieces[key]
            ]
            assert_near(parameter.grad, torch.cat(parts), name=key)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("lengths", [(), (5, 3)])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_targets_give_every_parameter_a_zero_gradient(name, lengths, recompute):
    model = materialize(ModelSource(CONFIGS[name], None))
    model.recompute = recompute
    log_probs = model(pack(samples_of(*lengths, trained=0), CPU))
    assert (log_probs.shape, log_probs.dtype) == ((0,), torch.float32)
    log_probs.sum().backward()
    for parameter in model.parameters():
        assert torch.equal(parameter.grad, torch.zeros_like(parameter))


def test_recomputation_saves_less_and_changes_nothing():
    def run(recompute):
        model, saved = materialize(ModelSource(CONFIGS["qwen3"], None)), []
        model.recompute = recompute
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            log_probs = model(pack(samples_of(90, 30), CPU))
        log_probs.sum().backward()
        return sum(saved), [parameter.grad for parameter in model.parameters()]

    (plain, expected), (recomputed, gradients) = run(False), run(True)
    assert recomputed < plain / 4
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_norm_sums_its_gradients_over_tokens_in_fp32(name):
    norm = materialize(ModelSource(CONFIGS[name], None)).bfloat16().norm
    norm(torch.tensor([1.0, -1.0], dtype=torch.bfloat16).repeat(8192, 16)).sum().backward()
    assert all(parameter.grad.abs().eq(8192).all() for parameter in norm.parameters())


def test_a_sample_past_the_learned_positions_is_refused():
    model = materialize(ModelSource(CONFIGS["gpt2"], None))
    assert model.max_length == 40
    with pytest.raises(UsageError, match=r"41 tokens.*data\.max_length to 40"):
        model(pack(samples_of(3, 41), CPU))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding-window layers"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention layers"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention layers"),
        ("llama", {"model_type": "mamba"}, "model_type='mamba'.*gpt2, llama, qwen2, qwen3"),
        ("llama", {"model_type": "lfm2"}, "model_type='lfm2'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters=.*all layers"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "no factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"hidden_size": "32"}, "hidden_size='32'"),
        ("llama", {"num_hidden_layers": None}, "no num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ("llama", {"head_dim": 7}, "head_dim=7"),
        ("llama", {"pad_token_id": 61}, "pad_token_id=61"),
        ("llama", {"tie_word_embeddings": "no"}, "tie_word_embeddings='no'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 5}, "n_head=5"),
    ],
)
def test_what_cannot_run_is_refused_by_name(name, changes, message):
    with pytest.raises(UsageError, match=message):
        ModelSource(CONFIGS[name] | changes, None).build(MODELS.create("gpt"))


def test_random_weights_follow_the_config_and_the_seed():
    source = ModelSource(CONFIGS["gpt2"] | {"n_embd": 256, "initializer_range": 0.05}, None)
    model = materialize(source)
    first = copy.deepcopy(model.state_dict())
    assert first["blocks.0.mlp.up.weight"].std() == pytest.approx(0.05, rel=0.02)
    assert first["blocks.0.mlp.down.weight"].std() == pytest.approx(0.05 / 2, rel=0.02)
    assert not torch.equal(first["blocks.0.mlp.up.weight"], first["blocks.1.mlp.up.weight"])
    assert first["norm.weight"].eq(1).all()
    assert first["norm.bias"].eq(0).all()
    model.initialize(1)
    assert not torch.equal(model.embedding.weight, first["embedding.weight"])
    model.initialize(0)
    torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["tiny", "gpt2"])
def test_an_exported_preset_loads_in_transformers(tmp_path, name):
    from transformers import AutoModelForCausalLM

    source = ModelSource.from_preset(name, num_hidden_layers=1, hidden_size=24, eos_token_id=7)
    model = materialize(source)
    model.export(tmp_path, torch.float32)
    reference, samples = AutoModelForCausalLM.from_pretrained(tmp_path), samples_of(9)
    assert_near(model(pack(samples, CPU)), run_reference(reference, samples)[1])
    assert reference.generation_config.eos_token_id == 7
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [type(reference).__name__]
