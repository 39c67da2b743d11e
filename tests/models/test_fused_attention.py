import sys
from importlib.util import find_spec

import pytest
import torch

from odc.models import Kernel, Segments, attention
from odc.models.fused import cudnn
from odc.models.fused.attention import FusedKernel
from odc.models.fused.cudnn import Mask
from tests.models.helpers import CPU, assert_near


def results(kernel, queries, keys, device=CPU, dtype=torch.float32, size=8):
    """The output and its gradients, on inputs that bf16 holds exactly and that lie as a projection's do."""
    torch.manual_seed(0)
    tensors = [torch.randn(sum(n), heads, size) for n, heads in ((queries, 6), (keys, 4), (queries, 6))]
    query, both, upstream = (each.bfloat16().to(device, dtype) for each in tensors)
    inputs = [each.requires_grad_() for each in (query, *both.chunk(2, 1))]
    output = kernel(0, size**-0.5)(*inputs, Segments.of(queries, device), Segments.of(keys, device))
    return output, *torch.autograd.grad(output, inputs, upstream)


def in_place_of_cudnn(tensors, queries, keys, scale, mask):
    """What `cudnn.run` promises, from the formulas."""
    assert all(each.is_contiguous() for each in tensors)
    lengths = [keys if number in (1, 2, 7, 8) else queries for number in range(len(tensors))]
    for q, k, v, output, log_sums, *rest in zip(*map(torch.split, tensors, lengths), strict=True):
        group = q.shape[1] // k.shape[1]
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        diagonal = {Mask.NONE: len(k), Mask.FROM_FIRST_KEY: 0, Mask.TO_LAST_KEY: len(k) - len(q)}[mask]
        hidden = (
            torch.full((len(q), 1, len(k)), -torch.inf).transpose(0, 1).triu(diagonal + 1).transpose(0, 1)
        )
        scores = torch.einsum("qhd,khd->qhk", q, k) * scale + hidden
        if not rest:
            log_sums.copy_(scores.logsumexp(-1))
            output.copy_(torch.einsum("qhk,khd->qhd", scores.softmax(-1), v))
            continue
        (upstream, of_q, of_k, of_v), weights = rest, (scores - log_sums[..., None]).exp()
        of_weights = torch.einsum("qhd,khd->qhk", upstream, v)
        of_scores = weights * (of_weights - (upstream * output).sum(-1, keepdim=True)) * scale
        of_q.copy_(torch.einsum("qhk,khd->qhd", of_scores, k))
        of_k.copy_(torch.einsum("qhk,qhd->khd", of_scores, q).unflatten(1, (-1, group)).sum(2))
        of_v.copy_(torch.einsum("qhk,qhd->khd", weights, upstream).unflatten(1, (-1, group)).sum(2))


@pytest.mark.parametrize(
    ("queries", "keys", "masks"),
    [
        ([130, 1, 7], [130, 1, 7], [Mask.FROM_FIRST_KEY] * 2),
        ([130], [131], [Mask.TO_LAST_KEY, Mask.FROM_FIRST_KEY, Mask.NONE]),
        ([130], [400], [Mask.TO_LAST_KEY, Mask.FROM_FIRST_KEY, Mask.NONE]),
        ([20], [400], []),
        ([130, 5], [140, 5], []),
    ],
)
def test_the_calls_to_cudnn_add_up_to_attention(monkeypatch, queries, keys, masks):
    calls = []
    monkeypatch.setattr(cudnn, "can_run", lambda *_: True)
    monkeypatch.setattr(cudnn, "run", lambda *args: (calls.append(args[-1]), in_place_of_cudnn(*args)))
    for pair in zip(results(FusedKernel, queries, keys), results(Kernel, queries, keys), strict=True):
        assert_near(*pair)
    assert calls == masks


@pytest.mark.parametrize(("queries", "keys", "bound"), [(1, 1, 4096), (200, 4097, 8192), (4500, 3200, 8192)])
def test_a_plans_bound_covers_queries_and_keys(queries, keys, bound):
    assert cudnn._shape_of(torch.empty(queries, 2, 1), torch.empty(keys, 1, 1), 9)[2:4] == (64, bound)
    assert cudnn._token_bound(cudnn.least_tokens_of_plans(max(queries, keys))[-1]) == bound


def test_unused_segments_are_empty_and_every_row_is_aligned():
    rows = cudnn._lengths_and_offsets(cudnn._Shape(CPU, torch.bfloat16, 8, 4096, 6, 2, 10), (3, 4), (5, 4))
    assert [row[:4].tolist() for row in rows] == [
        [3, 4, 0, 0],
        [5, 4, 0, 0],
        [0, 180, 420, 420],
        [0, 100, 180, 180],
        [0, 18, 42, 42],
    ]
    assert all(row[8] == row[3] and row.data_ptr() % 16 == 0 for row in rows)


def test_without_the_front_end_a_warning_names_it(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setitem(sys.modules, "cudnn", None)
    assert not cudnn._works(cudnn._Shape(CPU, torch.bfloat16, 1, 4096, 6, 2, 16), 1.0)
    assert "pip install 'nvidia-cudnn-frontend" in caplog.text


def test_this_torchs_varlen_attn_takes_fewer_key_heads():
    query, key = (torch.empty(9, heads, 8, device="meta", requires_grad=True) for heads in (6, 2))
    segments = Segments((4, 5), torch.empty(3, dtype=torch.int32, device="meta"))
    attention._varlen(Kernel(0, 1.0), query, key, key, segments, segments).sum().backward()
    assert key.grad.shape == key.shape


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "size", "on_cudnn"),
    [
        ([300, 1, 129], [300, 1, 129], 128, True),
        ([300, 1, 129], [300, 1, 129], 64, True),
        ([200], [1500], 128, True),
        ([200], [201], 128, True),
        ([4096], [4096], 128, True),
        ([7, 4500, 300, 5], [7, 4500, 300, 5], 128, True),
        ([4500], [7700], 128, True),
        ([131] * 64, [131] * 64, 128, True),
        ([131] * 65, [131] * 65, 128, False),
        ([1], [70], 128, False),
    ],
    ids=lambda value: f"{len(value)}x{max(value)}" if isinstance(value, list) else None,
)
def test_a_gpus_kernels_are_as_near_to_fp32_as_the_plain_one(monkeypatch, queries, keys, size, on_cudnn):
    shape, calls, run = (queries, keys, torch.device("cuda", 0)), [], cudnn.run
    exact, plain = (results(Kernel, *shape, dtype, size) for dtype in (torch.float32, torch.bfloat16))

    def between_nans(tensors, *args):
        """A read or a write beyond a tensor would show."""
        guarded = [torch.cat([x, torch.full_like(x, torch.nan)]) for x in tensors]
        calls.append(run([each[: len(each) // 2] for each in guarded], *args))
        for tensor, both in zip(tensors, guarded, strict=True):
            assert both[len(tensor) :].isnan().all()
            tensor.data.copy_(both[: len(tensor)])

    monkeypatch.setattr(cudnn, "run", between_nans)
    fused = results(FusedKernel, *shape, torch.bfloat16, size)
    for ours, theirs, expected in zip(fused, plain, exact, strict=True):
        # The two calls for a span round once more.
        assert (ours - expected).norm() <= 2 * (theirs - expected).norm()
    is_there = torch.cuda.get_device_capability()[0] in (9, 10) and find_spec("cudnn") is not None
    assert bool(calls) == (on_cudnn and is_there)
