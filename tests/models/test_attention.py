"""Queries against a longer key prefix: the kernel, and whole samples run as chunks."""

import pytest
import torch

from odc.errors import UsageError
from odc.kernels import attention
from odc.models import Kernel, ModelSource, Segments, pack
from tests.models.helpers import CONFIGS, CPU, assert_near, materialize, samples_of

PATHS = [
    ("cpu", torch.float32, 1e-5),
    ("cpu", torch.bfloat16, 3e-2),
    pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, 3e-2, marks=pytest.mark.gpu),
]


def plain_attention(kernel, query, key, value):
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * kernel.scale
    if kernel.cap:
        scores = kernel.cap * (scores / kernel.cap).tanh()
    distance = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    hidden = (distance < 0) | (distance >= (kernel.window or len(key)))
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))


@pytest.mark.parametrize(("device", "dtype", "tolerance"), PATHS, ids=str)
@pytest.mark.parametrize(("window", "cap"), [(None, None), (5, None), (None, 1.0), (5, 1.0)])
def test_the_causal_mask_is_aligned_to_the_last_key(window, cap, device, dtype, tolerance):
    kernel, queries, keys = Kernel(0, 0.3, window, cap), (600, 1, 9, 3), (700, 4, 9, 20)
    shapes = [(sum(queries), 4, 8), (sum(keys), 2, 8), (sum(keys), 2, 8)]
    inputs = query, key, value = [torch.randn(shape, requires_grad=True) for shape in shapes]
    parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    expected = torch.cat([plain_attention(kernel, *each) for each in parts])
    segments = (Segments.of(each, torch.device(device)) for each in (queries, keys))
    actual = kernel(*(each.to(device, dtype) for each in inputs), *segments).to(CPU, torch.float32)
    assert_near(actual, expected, tolerance)
    grad_output = torch.randn_like(expected)
    for pair in zip(
        *(torch.autograd.grad(each, inputs, grad_output) for each in (actual, expected)), strict=True
    ):
        assert_near(*pair, tolerance)


@pytest.mark.parametrize("cap", [None, 1.0])
def test_backward_keeps_nothing_quadratic(monkeypatch, cap):
    monkeypatch.setattr(attention, "BLOCK_ROWS", 128)
    query, key, sizes = torch.randn(512, 1, 8, requires_grad=True), torch.randn(1024, 1, 8), []

    def keep(tensor):
        sizes.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        Kernel(0, 1.0, cap=cap)(query, key, key, Segments.of([512], CPU), Segments.of([1024], CPU))
    assert max(sizes) <= key.nbytes


@pytest.mark.parametrize(("device", "dtype", "tolerance"), PATHS, ids=str)
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_a_sample_in_chunks_equals_it_whole(name, device, dtype, tolerance):
    model = materialize(ModelSource(CONFIGS[name] | {"initializer_range": 0.1}, None), device).to(dtype)
    samples, device, earlier = samples_of(37, trained=0.9), torch.device(device), {}
    assert model.splits_samples

    def after_earlier_chunks(kernel, query, key, value):
        chunks = earlier.setdefault(kernel.layer, [])
        chunks.append((key, value))
        key, value = (torch.cat(each) for each in zip(*chunks, strict=True))
        return kernel(query, key, value, Segments.of([len(query)], device), Segments.of([len(key)], device))

    spans = [range(11), range(11, 12), range(12, 37)]
    chunked = torch.cat(
        [model(pack(samples, device, spans=[s], attention=after_earlier_chunks)) for s in spans]
    )
    whole = model(pack(samples, device))
    assert_near(chunked, whole, tolerance)
    gradients = (torch.autograd.grad(each.sum(), list(model.parameters())) for each in (chunked, whole))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, tolerance)


def test_spans_that_cannot_run_are_refused():
    with pytest.raises(UsageError, match="needs `attention`"):
        pack(samples_of(9), CPU, spans=[range(3, 9)])
    with pytest.raises(UsageError, match="sample of 9"):
        pack(samples_of(9), CPU, spans=[range(10)])
    with pytest.raises(UsageError, match="41 tokens"):
        materialize(ModelSource(CONFIGS["gpt2"], None))(pack(samples_of(41), CPU, spans=[range(5)]))
