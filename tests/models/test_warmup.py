"""Loading kernels before the first step."""

from itertools import pairwise

import pytest
import torch

from odc.kernels import cublas_warmup
from odc.kernels.fused import cudnn
from odc.kernels.fused.attention import FusedKernel
from odc.models import Lora, ModelSource
from odc.models.base import TokenLimits
from odc.models.gpt import warmup
from odc.models.gpt.model import Gpt
from odc.models.recompute import Fused
from odc.testing import RankPool
from tests.models.helpers import CONFIGS, CPU
from tests.models.test_fused_attention import attend

FUSED = Fused(equal_weights=True)
OVERRULED_WINDOWS = {
    "use_sliding_window": True,
    "max_window_layers": 0,
    "layer_types": ["full_attention"] * 2,
}


def products_of(layer, tokens, targets, device=CPU):
    with cublas_warmup.ProductTracer(tokens, targets) as tracer:
        warmup._run(layer, tokens, targets, device)
    return tracer.products


@pytest.mark.parametrize(
    ("config", "fused", "lora", "count"),
    [
        (CONFIGS["qwen2"], FUSED, None, 15),
        (CONFIGS["qwen2"] | OVERRULED_WINDOWS, FUSED, None, 15),
        (CONFIGS["gpt2"], None, None, 15),
        (CONFIGS["llama"], FUSED, Lora(rank=3, targets=("layers.1.self_attn.q_proj",)), 16),
        (CONFIGS["llama"], FUSED, Lora(rank=509, targets=("q_proj",)), 16),
    ],
)
def test_products_repeat_as_a_layer_would_make_them_at_another_size(config, fused, lora, count):
    with torch.device("meta"):
        model = Gpt(config)
    if lora:
        model.add_lora(lora)
    model.fused = fused
    layer = model.one_layer().to_empty(device=CPU)
    tokens, targets = warmup._marks(layer)
    recorded = products_of(layer, tokens, targets)
    with cublas_warmup.ProductTracer(700, 99) as repeated:
        for product in recorded:
            product.at_any_size(1000, CPU)(700 if product.rows == tokens else 99)
    assert len(recorded) == count
    assert repeated.products == products_of(layer, 700, 99)


def test_sizes_are_dense_and_few():
    sizes = cublas_warmup.sizes_up_to(2**15)
    assert sizes[0] == 2**15
    assert sizes[-200:] == list(range(200, 0, -1))
    assert all(0.99 * larger < smaller for larger, smaller in pairwise(sizes[:-200]))
    assert {-(-size // 8) for size in sizes} >= set(range(1, 1000))
    assert set(sizes) >= set(range(16, 8193, 16))
    assert len(sizes) < 2200


def products_that_load_a_kernel(layer, sizes, device):
    with torch.profiler.profile() as profile:
        for tokens in sizes:
            warmup._run(layer, tokens, min(sizes), device)
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    loads = [each.start_ns() for each in events if each.name() == "Lazy Function Loading"]
    calls = [each for each in events if each.name() in ("aten::mm", "aten::addmm")]
    return sum(any(call.start_ns() <= load <= call.end_ns() for load in loads) for call in calls)


def loads_before_and_after():
    model = ModelSource.from_preset("tiny", hidden_size=768, intermediate_size=3072).build()
    device, model.fused = torch.device("cuda", torch.cuda.current_device()), FUSED
    layer, sizes = (
        model.one_layer().bfloat16().to_empty(device=device),
        cublas_warmup.sizes_up_to(4000)[:-100],
    )
    before = products_that_load_a_kernel(layer, sizes[::40], device)
    model.preload_kernels(torch.bfloat16, TokenLimits(4000, 0))
    return before, products_that_load_a_kernel(layer, sizes[5::20], device)


@pytest.mark.gpu
def test_products_that_were_only_captured_find_their_kernels_loaded():
    with RankPool(1, cuda=True) as fresh:
        [(before, after)] = fresh.run(loads_before_and_after)
    assert before > 0
    assert after == 0


@pytest.mark.gpu
def test_loading_leaves_alone_the_memory_of_work_that_is_still_queued():
    device, square = torch.device("cuda", 0), cublas_warmup.Operand((64, 64), torch.float32, (0, 1))
    product = cublas_warmup.Product(torch.ops.aten.addmm_, (square,) * 3, 64)
    load = cublas_warmup.load.__wrapped__
    torch.cuda._sleep(1)  # Loading a kernel later would wait for the streams.
    load(product, 64, device)
    inputs = [torch.ones(64, 64, device=device) for _ in range(3)]
    torch.stack(inputs)
    torch.cuda._sleep(1_000_000_000)
    copies = torch.stack(inputs)
    del inputs  # The product's operands now get this memory.
    load(product, 64, device)
    assert copies.eq(1).all()


@pytest.mark.gpu
def test_attention_is_planned_before_the_first_step():
    model = ModelSource.from_preset("tiny", hidden_size=256).build()
    arch, device = model.arch, torch.device("cuda", torch.cuda.current_device())
    model.fused = FUSED
    model.preload_kernels(torch.bfloat16, TokenLimits(5000, 9000))
    planned = cudnn._plan.cache_info().misses

    whole = [[128], [4096], [5000], [200, 3], [500] * 10, [130] + [70] * 63]
    parts = [([200], [1]), ([200], [8800]), ([4500], [4500]), ([900, 900, 300, 7], [0, 8100, 8700, 0])]
    for spans, contexts in [*((each, [0] * len(each)) for each in whole), *parts]:
        query, key = (
            torch.ones(n, heads, arch.head_size, device=device).bfloat16().requires_grad_()
            for n, heads in ((sum(spans), arch.heads), (sum(spans) + max(contexts), arch.key_heads))
        )
        attend(FusedKernel(0, arch.attention_scales[0]), query, key, key, spans, contexts).sum().backward()
    assert cudnn._plan.cache_info().misses == planned
