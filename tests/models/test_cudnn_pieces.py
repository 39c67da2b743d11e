"""A tree at the token cap takes no more memory than whole samples, in part by a backward in pieces."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from odc.balance.trees import Prefixes
from odc.kernels.fused import cudnn
from odc.kernels.fused.attention import FusedKernel
from odc.models import Kernel, ModelSource, Segments, pack
from odc.models.presets import PRESETS
from odc.models.recompute import Fused
from odc.schedule.packing import pack_trees
from tests.models.helpers import CPU, assert_near, materialize
from tests.models.test_fused_attention import in_place_of_cudnn, results

CAP, CUDA = 8192, torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("spans", "contexts", "key_rows"),
    [
        ([130, 9, 1, 7], [0] * 4, [147]),
        ([130, 130], [900, 1500], [2660, 2660]),
        ([150, 5, 3, 8, 1, 6, 2, 4], [0, 120, 125, 60, 129, 0, 128, 130], [871, 871]),
        ([150, 5, 3, 8, 1, 6], [0, 1200, 1250, 600, 1290, 0], [3216, 7, 3058, 1290]),
    ],
    ids=["whole", "split", "small tree", "tree"],
)
def test_only_large_trees_are_cut_and_their_pieces_add_up(monkeypatch, spans, contexts, key_rows):
    calls = []
    monkeypatch.setattr(cudnn, "can_run", lambda *_: True)
    monkeypatch.setattr(cudnn, "run", lambda *args: (calls.append(args[1]), in_place_of_cudnn(*args)))
    for pair in zip(results(FusedKernel, spans, contexts), results(Kernel, spans, contexts), strict=True):
        assert_near(*pair)
    assert [call.key_starts[-1] for call in calls[1:]] == key_rows


def test_backward_works_in_a_recomputed_block(monkeypatch):
    monkeypatch.setattr(cudnn, "can_run", lambda *_: True)
    monkeypatch.setattr(cudnn, "run", in_place_of_cudnn)
    torch.manual_seed(0)
    heads, spans = torch.randn(130, 2, 8, requires_grad=True), Segments.of([130], CPU)
    outputs = (
        checkpoint(kernel(0, 0.3), heads, heads, heads, spans, spans, use_reentrant=False)
        for kernel in (FusedKernel, Kernel)
    )
    assert_near(*(torch.autograd.grad(output.square().sum(), heads)[0] for output in outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("branches", [8, 70])
def test_on_a_gpu_they_are_as_near_to_fp32_as_the_plain_kernel(branches):
    shape = [1501] + [131] * branches, [0] + [1400] * branches, CUDA
    exact, plain = (results(Kernel, *shape, dtype, 128) for dtype in (torch.float32, torch.bfloat16))
    fused = results(FusedKernel, *shape, torch.bfloat16, 128)
    for ours, theirs, expected in zip(fused, plain, exact, strict=True):
        assert (ours - expected).norm() <= 2 * (theirs - expected).norm()


def tree_at_the_cap(prompt, answer, device=CUDA):
    answers = (np.full(answer, number + 1) for number in range(CAP // answer))
    samples = [(ids := np.concatenate([np.zeros(prompt, np.int64), each]), ids) for each in answers]
    prefixes = Prefixes([[ids] for ids, _ in samples])
    trees = (prefixes.tree(range(count)) for count in range(len(samples), 0, -1))
    tree = next(each for each in trees if prefixes.size_of(each) <= CAP)
    return pack_trees([tree], samples[: len(tree.items)], device)


def peak_bytes(model, batch):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(batch).mean().backward()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("fused", [Fused(), None], ids=["fused", "plain"])
@pytest.mark.parametrize(
    ("preset", "sizes"), [("qwen2.5-1.5b", {"num_hidden_layers": 4}), ("gpt2", {"n_positions": CAP})]
)
def test_a_tree_at_the_cap_takes_no_more_memory_than_whole_samples(preset, sizes, fused, recompute):
    config = PRESETS[preset] | sizes | {"vocab_size": 1024}
    model = materialize(ModelSource(config, None), "cuda").bfloat16()
    model.fused, model.recompute = fused, recompute
    whole = pack([(np.zeros(CAP // 4, np.int64),) * 2] * 4, CUDA)
    peak_bytes(model, whole)  # It allocates the gradients.
    shapes = (2688, 384), (6144, 128), (1024, 128), (2048, 64), (1024, 32), (4096, 700), (512, 1024)
    ratios = [peak_bytes(model, tree_at_the_cap(*each)) / peak_bytes(model, whole) for each in shapes]
    assert max(ratios) <= 1, ratios
