"""The estimate of what forward keeps, and the recomputation that follows from it."""

import gc
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch._dynamo  # Imported during a measurement, it would leave that call's tensors in a cycle.
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from odc.models import Lora, ModelSource, Segments, pack
from odc.models.recompute import Fused, Recompute
from tests.models.helpers import CPU, samples_of
from tests.models.test_fused import build, force


class Storages(TorchDispatchMode):
    """Follows all memory that operators allocate. Hooks on saved tensors would miss a checkpoint's."""

    def __init__(self):
        super().__init__()
        self._made, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {
            StorageWeakRef(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)
        }
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if (reference := StorageWeakRef(storage)) not in given:
                self._made[reference] = storage.nbytes()
        self.peak = max(self.peak, self.alive())
        return result

    def alive(self):
        self._made = {each: size for each, size in self._made.items() if not each.expired()}
        return sum(self._made.values())


def measure(model, batch):
    """The bytes alive after forward, and the most at any time. Cycles count, as they would in training."""
    gc.disable()
    try:
        with Storages() as storages:
            loss = model(batch).sum()
            kept = storages.alive()
            loss.backward()
    finally:
        gc.enable()
    return kept, storages.peak


@pytest.mark.parametrize("level", Recompute, ids=lambda level: level.name)
@pytest.mark.parametrize(
    ("name", "lengths", "rank"),
    [
        *((name, (320, 192), 0) for name in ("gpt2", "qwen3", "gated gelu")),
        ("qwen2", (512,), 0),
        ("qwen2", (512,), 2),
    ],
    ids=str,
)
def test_the_estimate_is_what_autograd_keeps(monkeypatch, name, lengths, rank, level):
    model = build(name, lora=Lora(rank, merge=True) if rank else None, intermediate_size=96)
    model.fused = Fused()
    force(monkeypatch, level, level)
    kept, peak = measure(model, pack(samples_of(*lengths, trained=1), CPU))
    footprint, shape = model.footprint(CPU, torch.float32), ([level] * 2, 512, 0, len(lengths) > 1)
    # Frozen layers keep less, and the first block needs no gradient of its input.
    assert (0.9 if rank else 0.95) < kept / footprint.kept(*shape) <= 1.01
    assert peak <= footprint.peak(*shape)


def test_the_estimate_covers_the_key_prefixes_of_a_part():
    model, spans = build("llama"), [range(192, 256), range(448, 512)]
    model.fused = Fused()

    def attention(kernel, query, key, value):
        outputs = []
        for queries, span in zip(query.chunk(2), spans, strict=True):
            prefix = torch.cat([key, value], 1).repeat(span.stop // len(key), 1, 1)
            shapes = Segments.of([len(span)], CPU), Segments.of([span.stop], CPU)
            outputs.append(kernel(queries, *prefix.chunk(2, 1), *shapes))
        return torch.cat(outputs)

    kept, _ = measure(model, pack(samples_of(512, trained=1) * 2, CPU, spans=spans, attention=attention))
    assert 0.8 < kept / model.footprint(CPU, torch.float32).kept([Recompute.NOTHING] * 2, 128, 1024) <= 1


def footprint_of(preset):
    return ModelSource.from_preset(preset).build().footprint(CPU, torch.bfloat16)


def test_a_plan_recomputes_as_little_as_fits_and_attention_last():
    footprint, batch = footprint_of("qwen2.5-1.5b"), pack(samples_of(20_000, 12_000), CPU)
    budgets = [math.inf, *(gigabytes * 1e9 for gigabytes in range(80, -1, -2))]
    plans = [footprint.plan(batch, Fused(budget)) for budget in budgets]
    assert set(plans[0]) == set(plans[1]) == {Recompute.NOTHING}
    assert set(plans[-1]) == {Recompute.BLOCK}
    for budget, plan in zip(budgets, plans, strict=True):
        assert plan == sorted(plan, reverse=True)
        assert plan[0] - plan[-1] <= 1
        assert footprint.peak(plan, 32_000) <= budget or set(plan) == {Recompute.BLOCK}
        if plan[0]:
            assert footprint.peak([Recompute(plan[0] - 1), *plan[1:]], 32_000) > budget
    assert all(sum(looser) <= sum(tighter) for looser, tighter in pairwise(plans))


@pytest.mark.parametrize("gigabytes", [3, 7, 9, 14, 40])
def test_parts_of_any_size_repeat_attention_in_the_same_blocks(gigabytes):
    footprint, sample = footprint_of("qwen2.5-1.5b"), samples_of(40_000)
    spans = range(1), range(1, 5000), range(5000, 20_000), range(20_000, 40_000)
    parts = [
        replace(pack(sample, CPU, spans=[span], attention=object()), largest_part=20_000) for span in spans
    ]
    plans = [footprint.plan(part, Fused(gigabytes * 1e9)) for part in parts]
    assert len({tuple(level is Recompute.BLOCK for level in plan) for plan in plans}) == 1
    assert plans[0] != plans[-1] or set(plans[0]) == {Recompute.BLOCK}
