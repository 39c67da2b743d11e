"""A Gated DeltaNet's kernels on spans equal the plain form on whole samples."""

import inspect
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from odc.kernels import fla_kernels
from odc.kernels.chaining import Chain, run_chained
from odc.kernels.layout import Segments
from odc.kernels.recurrent import Convolution, DeltaRule
from tests.models.helpers import CPU, assert_near

RULE = DeltaRule(0, inspect.unwrap(torch_chunk_gated_delta_rule), normalizes=True)
SAMPLES, SPANS = (300, 1, 70), (100, 30, 3, 167, 1, 70)

needs_fla = pytest.mark.skipif(find_spec("fla") is None, reason="pip install fla-core")


def with_gradients(function, inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    output = function(*inputs)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output, *torch.autograd.grad(output, inputs, grad_output.to(output))


def rule_inputs(heads, key_size, value_size):
    """bf16 holds them exactly. A state lasts for the length of a sample."""
    torch.manual_seed(0)
    shape = sum(SAMPLES), heads
    vectors = [torch.randn(*shape, size) for size in (key_size, key_size, value_size)]
    return [each.bfloat16().float() for each in (*vectors, -torch.rand(shape) / 100, torch.rand(shape))]


def whole(*inputs):
    return RULE.on_samples(Segments.of(SAMPLES, inputs[0].device), *inputs)


def in_spans(*inputs):
    """The first two spans reach the later ones as a peer's would, and so are also the numbers 0 and 1."""
    links = [(1, 0), (3, 2), (4, 1), (5, 4)]
    chain = Chain(2, SPANS, links, range(2, 6), torch.tensor([0, 1], device=inputs[0].device))
    return run_chained(RULE, inputs, chain, lambda rows, _: rows.clone())


@pytest.mark.parametrize(("key_size", "value_size"), [(8, 8), (8, 12), (12, 8)])
def test_spans_that_run_at_once_give_what_whole_samples_do(key_size, value_size):
    inputs = rule_inputs(2, key_size, value_size)
    for pair in zip(with_gradients(in_spans, inputs), with_gradients(whole, inputs), strict=True):
        assert_near(*pair)


def test_without_fla_a_warning_names_the_extra(monkeypatch, caplog):
    for name in ("fla", "fla.modules.causal_conv1d"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(fla_kernels, "_is_installed", fla_kernels._is_installed.__wrapped__)
    assert not fla_kernels.can_run(torch.device("cuda"), torch.float32)
    assert not caplog.text
    assert not fla_kernels.can_run(torch.device("cuda"), torch.bfloat16)
    assert "odc-train[fla]" in caplog.text


def test_flas_chunks_are_listed_on_the_host():
    found = fla_kernels._segments((130, 1, 64), CPU)
    assert found["cu_seqlens"].tolist() == [0, 130, 131, 195]
    assert found["chunk_indices"].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [2, 0]]


@pytest.mark.gpu
@needs_fla
@pytest.mark.timeout(900)  # With nothing in Triton's cache, fla tunes for minutes.
@pytest.mark.parametrize("function", [whole, in_spans])
def test_flas_recurrence(function):
    inputs = rule_inputs(8, 128, 128)
    # As in the models, the decay alone is in fp32.
    on_gpu = [each.cuda() if n == 3 else each.cuda().bfloat16() for n, each in enumerate(inputs)]
    assert fla_kernels.can_run(on_gpu[0].device, torch.bfloat16)
    for pair in zip(with_gradients(function, on_gpu), with_gradients(whole, inputs), strict=True):
        assert_near(*pair, 2e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_fla])])
@pytest.mark.parametrize("has_tails", [False, True])
def test_a_convolution_stays_within_each_segment(device, has_tails):
    torch.manual_seed(0)
    lengths = (130, 1, 67)
    shapes = [(sum(lengths), 3072), (3072, 4), *[(3, 4, 3072)] * has_tails]
    inputs = [torch.randn(shape).bfloat16().float() for shape in shapes]

    def ours(rows, weight, tails=None):
        return Convolution(0, weight, None, silu=True)(rows, lengths, tails)

    def by_formula(rows, weight, tails=None):
        tails = torch.zeros(3, 4, 3072) if tails is None else tails
        windows = [
            torch.cat(pair).unfold(0, 4, 1)[1:] for pair in zip(tails, rows.split(lengths), strict=True)
        ]
        return F.silu((torch.cat(windows) * weight).sum(2))

    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 1e-2)
    found = with_gradients(ours, [each.to(device, dtype) for each in inputs])
    for pair in zip(found, with_gradients(by_formula, inputs), strict=True):
        assert_near(*pair, tolerance)
