"""Loads the GPU kernels of a transformers model before the first step, for the reasons in `gpt/warmup.py`.

A twin with one block of each kind runs in the model's place, since the model's own weights are sharded.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from odc.kernels import cublas_warmup
from odc.kernels.attention import Kernel
from odc.kernels.chaining import Chain, run_chained
from odc.kernels.recurrent import Convolution, DeltaRule, Recurrent
from odc.models.base import LanguageModel, TokenLimits
from odc.models.gpt.warmup import Heads, load_products, plan_attention
from odc.models.packing import pack

_SAMPLE_TOKENS = 1024


def repeated_units(units: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that have the weights' shapes and the settings of an earlier one."""

    def kind_of(unit: nn.Module) -> tuple[Any, ...]:
        settings = (
            item
            for module in unit.modules()
            for item in vars(module).items()
            if isinstance(item[1], int | float | str) and item[0] != "layer_idx"
        )
        return *((name, each.shape) for name, each in unit.named_parameters()), *settings

    firsts: dict[tuple[Any, ...], nn.Module] = {}
    return [unit for unit in units if firsts.setdefault(kind_of(unit), unit) is not unit]


def load_kernels(twin: LanguageModel, limits: TokenLimits) -> None:
    """Its weights are on the GPU, and finite."""
    weight = twin.output_head().weight
    load_products(twin, limits.microbatch)
    ids = np.zeros(min(_SAMPLE_TOKENS, twin.max_length or _SAMPLE_TOKENS), np.int64)
    batch, later = pack([(ids, ids)], weight.device), list[Callable[[], object]]()

    def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if twin.fused is not None and kernel.cap is None:
            heads = Heads(query.shape[1], key.shape[1], query.shape[2], kernel.scale, kernel.window)
            later.append(lambda: plan_attention(heads, weight.dtype, weight.device, limits))
        return batch.attend(kernel, query, key, value)

    def recur(kernel: Recurrent, *inputs: torch.Tensor) -> torch.Tensor:
        if isinstance(kernel, Convolution):
            later.append(lambda: _convolve_every_way(kernel, inputs[0], limits.split_sample > 0))
        elif limits.split_sample:
            later.append(lambda: _load_chaining(kernel, inputs, limits.microbatch))
        return batch.recur(kernel, *inputs)

    with torch.no_grad():
        twin.hidden_states(dataclasses.replace(batch, attention=attend, recurrence=recur))
    for each in later:
        each()


def _convolve_every_way(kernel: Convolution, rows: torch.Tensor, splits: bool) -> None:
    """Triton has a kernel for multiples of 16 rows and one for the rest, each with and without tails."""
    rows = rows.requires_grad_()
    for own, has_tails in product((rows, rows[1:]), {False, splits}):
        output = kernel(own, (len(own),), rows[None, : kernel.window] if has_tails else None)
        output.backward(output.detach())


def _load_chaining(rule: DeltaRule, inputs: Sequence[torch.Tensor], most_tokens: int) -> None:
    """fla has other kernels for spans that start from a state, and cuBLAS finds that state's gradient."""
    for each in chaining_products(rule, inputs):
        cublas_warmup.load(each, most_tokens, inputs[0].device)


def chaining_products(rule: DeltaRule, inputs: Sequence[torch.Tensor]) -> list[cublas_warmup.Product]:
    """Those that follow the length of a span with a context. They are found by running two such spans."""
    inputs, mark = [each.requires_grad_() for each in inputs], len(inputs[0]) // 4 | 1
    # The second span goes on from the first by way of a swap, and the third from the second.
    lengths, sent = (len(inputs[0]) - 2 * mark, mark, mark), inputs[0].new_zeros(1, dtype=torch.int64)
    chain = Chain(1, lengths, [(2, 0), (3, 2)], range(1, 4), sent)
    with cublas_warmup.ProductTracer(mark, operators=cublas_warmup.BATCHED_PRODUCTS) as tracer:
        outputs = run_chained(rule, inputs, chain, lambda rows, _: rows.clone())
        outputs.backward(outputs.detach())
    return list(tracer.products)
