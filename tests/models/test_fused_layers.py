"""The family `transformers` on fused operations: which modules take them, and that nothing changes."""

from collections import Counter

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

from odc.kernels.cublas_warmup import BATCHED_PRODUCTS, ProductTracer
from odc.kernels.fused import cudnn
from odc.kernels.recurrent import Convolution
from odc.models import MODELS, Lora, pack
from odc.models.base import TokenLimits
from odc.models.fp8 import convert_to_fp8, fp8_layers
from odc.models.recompute import Fused
from odc.models.transformers import warmup
from odc.schedule.exchange import Contexts
from odc.schedule.routes import TokenSpan
from odc.training import Config
from odc.training.optim import local_gradients
from tests.models.helpers import CPU, assert_near, materialize, samples_of
from tests.models.test_fused_training import config_of
from tests.models.test_layer_kinds import source_of
from tests.models.test_recurrent import RULE, needs_fla, rule_inputs
from tests.training.test_trainer import trainer_for
from tools import zoo

FUSED = {
    "qwen3_moe": {"Attention": 2, "RMSNorm": 9},
    "qwen3_5": {"Attention": 1, "RMSNorm": 7, "RMSNormGated": 1, "MLP": 2},
    "gemma3_text": {"Attention": 2, "RMSNorm": 13, "MLP": 2},
    "gpt_oss": {"Attention": 2, "RMSNorm": 5},
    "glm4": {"RMSNorm": 9, "MLP": 2},  # It turns neighbours, and not halves.
    "deepseek_v3": {"Attention": 2, "RMSNorm": 9, "MLP": 2},
}
# The heads of the published models, for which there are kernels.
_DELTA_HEADS = {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
ON_GPUS = {
    "qwen3_moe": {"head_dim": 128, "num_experts": 16},
    "qwen3_5": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, **_DELTA_HEADS},
    "gemma3_text": {"head_dim": 256},
    "gpt_oss": {"head_dim": 64},
    "deepseek_v3": {},
}
ON_MLPS = Lora(targets=("gate_proj", "up_proj", "down_proj"), merge=True)


def model_of(name, lora=None, **changes):
    """Every weight matters, and bf16 holds it exactly."""
    model = materialize(source_of(name, **changes), family="transformers", lora=lora)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for each in model.parameters():
            each.copy_((each + 0.1 * torch.randn(each.shape, generator=generator)).bfloat16())
    return model


def on_gpu(model):
    for each in model.cuda().parameters():
        each.data = each.data.bfloat16()
    return model


def fused_kinds(model):
    kinds = ("Attention", "RMSNorm", "RMSNormGated", "MLP")
    names = [type(each).__name__ for each in model._fused_layers.forwards]
    return Counter(next(filter(name.endswith, kinds)) for name in names)


def gradients_of(model, samples, device=CPU):
    model.zero_grad()
    model(pack(samples, device)).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def check_fusing_changes_nothing(model):
    plain, model.fused = gradients_of(model, samples_of(40, 9)), Fused()
    for name, gradient in gradients_of(model, samples_of(40, 9)).items():
        assert_near(gradient, plain[name], name=name)
    model.fused = None
    assert all(
        torch.equal(each, plain[name]) for name, each in gradients_of(model, samples_of(40, 9)).items()
    )


@pytest.mark.parametrize("name", FUSED)
def test_modules_are_fused_and_every_gradient_stays(name):
    model = model_of(name)
    assert fused_kinds(model) == FUSED[name]
    check_fusing_changes_nothing(model)


def test_adapters_still_act_on_projections_and_experts():
    check_fusing_changes_nothing(model_of("deepseek_v3", ON_MLPS))


def test_a_module_that_computes_something_else_keeps_its_code(monkeypatch):
    assert "MLP" not in fused_kinds(model_of("qwen3", hidden_act="gelu"))

    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))

    def with_epsilon_outside(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)

    monkeypatch.setattr(modeling_qwen3.Qwen3MLP, "forward", clamped)
    monkeypatch.setattr(modeling_qwen3.Qwen3RMSNorm, "forward", with_epsilon_outside)
    assert fused_kinds(model_of("qwen3")) == {"Attention": 2}


def test_the_trial_finds_tables_that_the_fused_rotation_would_misread(monkeypatch):
    own = modeling_qwen3.Qwen3RotaryEmbedding.forward
    monkeypatch.setattr(
        modeling_qwen3.Qwen3RotaryEmbedding,
        "forward",
        lambda *args: [each.roll(1, -1).cumsum(-1) / 8 for each in own(*args)],
    )
    model = model_of("qwen3")
    assert model._fused_layers is None
    check_fusing_changes_nothing(model)


def test_the_twin_for_preloading_has_one_block_of_each_kind():
    kinds = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
    model = source_of("gemma3_text", num_hidden_layers=4, layer_types=kinds).build(
        MODELS.create("transformers")
    )
    model.fused = Fused()
    convert_to_fp8(model)
    twin = model.one_of_each_kind(CPU, torch.float32)
    assert len(list(fp8_layers(twin))) == 4 * 7
    assert [any(each.numel() for each in unit.parameters()) for unit in twin.units()] == [1, 0, 1, 0]
    assert twin(pack(samples_of(9), CPU)).isfinite().all()


@pytest.mark.parametrize("splits", [False, True])
def test_preloading_convolves_every_kind_of_microbatch(monkeypatch, splits):
    calls, own = set(), Convolution.__call__

    def note(kernel, rows, lengths, tails):
        calls.add((len(rows) % 16 == 0, tails is not None))
        return own(kernel, rows, lengths, tails)

    monkeypatch.setattr(Convolution, "__call__", note)
    warmup._convolve_every_way(Convolution(0, torch.ones(8, 4), None, True), torch.ones(32, 8), splits)
    assert calls == {(even, tails) for even in (False, True) for tails in (False, splits)}


def test_preloading_repeats_the_products_that_chain_states():
    inputs = rule_inputs(2, 8, 8)
    recorded = warmup.chaining_products(RULE, [each.clone() for each in inputs])
    contexts = Contexts([TokenSpan(0, 300, None), TokenSpan(0, 71, 0)], 0)
    with ProductTracer(71, operators=BATCHED_PRODUCTS) as real:
        contexts.recur(RULE, *(each.requires_grad_() for each in inputs)).backward(inputs[2].detach())
    with ProductTracer(71, operators=BATCHED_PRODUCTS) as repeated:
        for product in recorded:
            product.at_any_size(100, CPU)(71)
    assert len(recorded) == 1
    assert repeated.products == real.products


@pytest.mark.gpu
@pytest.mark.timeout(900)  # With nothing in Triton's cache, fla tunes for minutes.
@pytest.mark.parametrize(
    ("name", "lora"),
    [*(pytest.param(n, None, marks=[needs_fla] * (n == "qwen3_5")) for n in ON_GPUS), ("qwen3_moe", ON_MLPS)],
)
def test_in_bf16_on_a_gpu_it_is_as_near_to_fp32_as_the_plain_path(name, lora):
    model, samples = model_of(name, lora, **ON_GPUS[name]), samples_of(300, 1, 70)
    device = torch.device("cuda", 0)

    def gradient(device):
        return torch.cat([each.flatten() for each in gradients_of(model, samples, device).values()])

    exact = gradient(CPU).cuda()
    on_gpu(model)
    plain, model.fused = gradient(device), Fused()
    assert (gradient(device) - exact).norm() <= 1.5 * (plain - exact).norm() <= 0.3 * exact.norm()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(pack(samples_of(200, 33), device)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def gradient_of_a_step(values):
    with trainer_for(Config.from_dict(values)) as trainer:
        next(trainer.steps())
        return torch.cat([each.flatten() for each in local_gradients(trainer.model)]).cpu()


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("qwen3_5", marks=needs_fla)])
def test_in_bf16_on_a_gpu_split_samples_give_what_whole_ones_do(ranks, tmp_path, name):
    zoo.build(name, **ON_GPUS[name]).save_pretrained(tmp_path / "model")
    values = config_of(tmp_path, [900, 301], {"device": "cuda", "microbatch_tokens": 1300})
    values["model"] = {"path": str(tmp_path / "model")}
    whole, split = (
        torch.cat(ranks(2, "cuda").run(gradient_of_a_step, values | {"balance": {"type": policy}}))
        for policy in ("lb-mini", "split-all")
    )
    assert not torch.equal(split, whole)
    assert_near(split, whole, 2e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_expert_without_tokens_gets_a_zero_gradient(device):
    model = model_of("qwen3_moe", **ON_GPUS["qwen3_moe"])
    model, model.fused = on_gpu(model) if device == "cuda" else model, Fused()
    gradients_of(model, samples_of(99), torch.device(device))  # It leaves other numbers in the freed memory.
    for name, gradient in gradients_of(model, samples_of(2, trained=1), torch.device(device)).items():
        if "experts" in name:
            assert 2 <= gradient.flatten(1).any(1).sum() <= 4


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text", pytest.param("qwen3_5", marks=needs_fla)])
def test_attention_is_planned_before_the_first_step(name):
    model, device = on_gpu(model_of(name, **ON_GPUS[name])), torch.device("cuda", 0)
    model.fused = Fused()
    warmup.load_kernels(model.one_of_each_kind(device, torch.bfloat16), TokenLimits(2000, 2000))
    planned = cudnn._plan.cache_info().misses
    for lengths in ([2000], [200, 3], [130] * 10):
        gradients_of(model, samples_of(*lengths), device)
    assert cudnn._plan.cache_info().misses == planned
