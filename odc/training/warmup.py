"""Loads the GPU kernels that microbatches of any size will need, before the first step.

CUDA loads a library's kernels on their first use, which waits for all of the rank's streams, the daemon's
among them, and so for the slowest peer. Each such wait can cost a step much of what ODC gains.
"""

import dataclasses
from itertools import count

import numpy as np
import torch

from odc.models import LanguageModel, Segments, head, pack
from odc.models.fused import cudnn
from odc.models.fused import head as fused_head
from odc.models.fused.attention import LEAST_QUERIES, FusedKernel
from odc.models.gpt import Gpt
from odc.models.packing import UNTRAINED
from odc.training import products
from odc.training.fit import Fit

_MOST_TOKENS = 2**15  # Beyond this, cuBLAS chooses among kernels that it has chosen before.
_SAMPLE_TOKENS = 512  # Short samples keep attention cheap, and need the same kernels as long ones.


def load_kernels(model: LanguageModel, fit: Fit, longest_split: int) -> None:
    """For one layer of the model's shape, at every size. Other families' kernels load as they are met.

    `longest_split` is the most tokens in a sample that ranks may share, or 0.
    """
    if isinstance(model, Gpt):
        _sweep(model, fit)
        if fit.fused is not None:
            _plan_attention(model, fit, longest_split)
        torch.cuda.empty_cache()


def _sweep(model: Gpt, fit: Fit) -> None:
    device, most = torch.device("cuda", torch.cuda.current_device()), min(fit.microbatch_tokens, _MOST_TOKENS)
    layer = _one_layer(model, fit, device)
    for halvings in range(most.bit_length() - 1):
        _run(layer, most >> halvings, most >> halvings, device)
    tokens, targets = _marks(layer)
    with products.Recorder(tokens, targets) as recorder:
        _run(layer, tokens, targets, device)
    del layer
    chunk = (head if fit.fused is None else fused_head).CHUNK_ROWS
    for product in recorder.products:
        products.load(product, most if product.rows == tokens else min(most, chunk), device)


def _marks(layer: Gpt) -> list[int]:
    """A number of tokens and a smaller one of targets, which no side of a weight can be taken for."""
    sides = {side for weight in layer.parameters() for side in weight.shape}
    return [next(mark for mark in count(prime, -2) if mark not in sides) for prime in (509, 251)]


def _one_layer(model: Gpt, fit: Fit, device: torch.device) -> Gpt:
    """Its weights are whatever the memory held."""
    with torch.device("meta"):
        layer = Gpt(model.config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    if model.adapters is not None:
        lora = model.adapters.options
        targets = lora.targets and tuple(each.rpartition(".")[2] for each in lora.targets)  # Of any layer.
        layer.add_lora(dataclasses.replace(lora, targets=targets))
        # In the model, earlier layers' adapters ask for the gradient of a layer's input.
        layer.embedding.register_forward_hook(lambda _, __, hidden: hidden.requires_grad_())
    if fit.fused is not None:
        layer.fuse(fit.fused)
    return layer.to(fit.dtype).to_empty(device=device)


def _run(layer: Gpt, tokens: int, targets: int, device: torch.device) -> None:
    ids, sample_tokens = np.zeros(tokens, np.int64), min(_SAMPLE_TOKENS, layer.max_length or _SAMPLE_TOKENS)
    labels = np.full(tokens, UNTRAINED)
    labels[np.flatnonzero(np.arange(tokens) % sample_tokens)[:targets]] = 0  # A first token is no target.
    cuts = list(range(sample_tokens, tokens, sample_tokens))
    layer(pack(list(zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)), device)).sum().backward()


def _plan_attention(model: Gpt, fit: Fit, longest_split: int) -> None:
    """Meets each of cuDNN's plans that this run can need."""
    device, arch = torch.device("cuda", torch.cuda.current_device()), model.arch
    kernel = FusedKernel(0, arch.attention_scales[0])

    def attend(queries: list[int], keys: list[int]) -> None:
        query, key = (
            torch.zeros(sum(lengths), heads, arch.head_size, dtype=fit.dtype, device=device).requires_grad_()
            for lengths, heads in ((queries, arch.heads), (keys, arch.key_heads))
        )
        if cudnn.can_run(query, key, tuple(keys), kernel.scale):
            segments = Segments.of(queries, device), Segments.of(keys, device)
            kernel(query, key, key, *segments).sum().backward()

    for least in cudnn.least_tokens_of_plans(max(fit.microbatch_tokens, longest_split)):
        if least <= fit.microbatch_tokens:
            attend([least], [least])
        if least <= (fit.packing_tokens or fit.microbatch_tokens):
            for bound in cudnn.SEGMENT_BOUNDS[1:]:
                lengths = [least // (bound - 1) + 1] * (bound - 1) + [LEAST_QUERIES]
                attend(lengths, lengths)
        if least <= longest_split:
            attend([LEAST_QUERIES], [least + LEAST_QUERIES])
