"""A model on fused operations against the same model on plain ones."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from odc.kernels.fused import head
from odc.models import Lora, ModelSource, Sampler, pack
from odc.models.gpt.memory import GptFootprint
from odc.models.recompute import Fused, Recompute
from tests.models.helpers import CONFIGS, CPU, assert_near, materialize, perturb_adapters, samples_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPES = CONFIGS | {"gated gelu": CONFIGS["llama"] | {"hidden_act": "gelu"}}
LORA = Lora(rank=2, merge=True)


def build(name, device="cpu", lora=None, **changes):
    source = ModelSource(SHAPES[name] | {"n_positions": 8192, "initializer_range": 0.1} | changes, None)
    model = perturb_adapters(materialize(source, device, lora=lora))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter += torch.linspace(-0.3, 0.3, len(parameter), device=device).roll(len(key))
    return model


def run(model, samples, weighted=True, **options):
    """The log-probabilities and every gradient."""
    device = next(model.parameters()).device
    log_probs = model(pack(samples, device), **options)
    weights = torch.linspace(-1, 2, len(log_probs), device=device) if weighted else -0.3
    trained = {key: each for key, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad((log_probs * weights).sum(), list(trained.values()))
    return {"log_probs": log_probs.detach(), **dict(zip(trained, gradients, strict=True))}


def assert_all_near(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_near(actual[key], expected[key], tolerance, key)


def force(monkeypatch, *levels):
    monkeypatch.setattr(GptFootprint, "plan", lambda *_: list(levels))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "lora"), [*((name, None) for name in SHAPES), ("gpt2", LORA), ("qwen3", LORA)]
)
def test_every_level_of_recomputation_gives_the_plain_gradients(monkeypatch, name, lora, device):
    monkeypatch.setattr(head, "CHUNK_ROWS", 16)
    model, samples = build(name, device, lora), samples_of(33, 1, 16, 7)
    expected = run(model, samples, temperature=0.7)
    model.fused = Fused()
    for level in Recompute:
        force(monkeypatch, level, level)
        assert_all_near(run(model, samples, temperature=0.7), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [(33, 9), (1,), ()], ids=str)
def test_equal_weights_give_the_plain_gradients(monkeypatch, lengths, device):
    monkeypatch.setattr(head, "CHUNK_ROWS", 16)
    model, samples = build("qwen2", device), samples_of(*lengths)
    expected = run(model, samples, weighted=False)
    model.fused = Fused(equal_weights=True)
    assert_all_near(run(model, samples, weighted=False), expected)


def test_a_broken_promise_of_equal_weights_is_an_error():
    model = build("llama")
    model.fused = Fused(equal_weights=True)
    with pytest.raises(RuntimeError, match="equal_weights"):
        run(model, samples_of(20))


def test_only_the_projections_that_a_level_names_run_again(monkeypatch):
    model, samples = build("qwen2"), samples_of(30, trained=1)
    arch, layers = model.arch, model.blocks[0]

    def multiplications(options, level):
        model.fused = options
        force(monkeypatch, level, Recompute.NOTHING)
        with FlopCounterMode(display=False) as counter:
            run(model, samples, weighted=False)
        counts = counter.get_flop_counts()["Global"]
        return sum(counts.get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm)) // 2

    up, qkv, output = (
        30 * each.weight.numel() for each in (layers.mlp.up, layers.attention.qkv, layers.attention.output)
    )
    counts = [multiplications(Fused(equal_weights=True), level) for level in Recompute]
    assert [each - counts[0] for each in counts] == [0, 0, up, up + qkv + output]
    assert multiplications(Fused(), Recompute.NOTHING) - counts[0] == 29 * arch.vocab_size * arch.width


def test_sampling_and_logits_are_unchanged():
    model, batch = build("qwen3"), pack(samples_of(20, 3), CPU)
    sampler, prompts = Sampler(group_size=2, max_new_tokens=4), [np.arange(3, 9), np.arange(5, 25)]

    def outputs():
        groups = sampler.sample(model, prompts, [[1, 2], [3, 4]])
        return [list(each.tokens) for group in groups for each in group], model(batch, logits=True)

    tokens, logits = outputs()
    model.fused = Fused()
    assert outputs()[0] == tokens
    assert_near(outputs()[1], logits)


@pytest.mark.parametrize(
    ("device", "lengths"),
    [("cpu", (90, 1, 37)), pytest.param("cuda", (300, 4500, 1, 129), marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_bf16_is_about_as_near_to_fp32_as_the_plain_path(name, device, lengths):
    model, samples = build(name, device, head_dim=64).bfloat16().float(), samples_of(*lengths)
    exact = torch.cat([each.flatten() for each in run(model, samples, weighted=False).values()][1:])

    def distance():
        gradients = list(run(model, samples, weighted=False).values())[1:]
        return (torch.cat([each.flatten() for each in gradients]) - exact).norm()

    model.bfloat16()
    plain = distance()
    model.fused = Fused(equal_weights=True)
    assert distance() < 1.2 * plain


@pytest.mark.gpu
@pytest.mark.parametrize("level", Recompute)
@pytest.mark.parametrize("lengths", [(), (500, 4500, 7)], ids=["empty", "full"])
def test_the_host_never_waits(monkeypatch, level, lengths):
    model = build("qwen3", "cuda", head_dim=64).bfloat16()
    model.fused = Fused(equal_weights=True)
    force(monkeypatch, level, level)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(model, samples_of(*lengths), weighted=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.isfinite().all() for each in results.values())
