"""Loads the GPU kernels that microbatches of any size will need, before the first step.

CUDA loads a kernel on its first use, which waits for all of the rank's streams, the daemon's among them,
and so for the slowest peer. cuBLAS picks other kernels as the number of tokens changes, so without this
the first tens of steps lose much of what ODC gains.
"""

import functools
import json

import numpy as np
import torch

from odc.models import LanguageModel, Segments, pack
from odc.models.fused import cudnn
from odc.models.fused.attention import LEAST_QUERIES, FusedKernel
from odc.models.fused.memory import Fused
from odc.models.gpt import Gpt
from odc.models.packing import UNTRAINED
from odc.training.fit import Fit

_SIZES = 160
_MOST_TOKENS = 2**15  # Beyond this, the choice of kernels no longer changes much.
_SAMPLE_TOKENS = 512  # Short samples keep attention cheap, and need the same kernels as long ones.
_MOST_TARGETS = 1500  # More than one chunk of the head.
_MOST_FUSED_TARGETS = 6000


def load_kernels(model: LanguageModel, fit: Fit, longest_split: int) -> None:
    """Runs one layer of the model's shape at many sizes. Other families' kernels load as they are met.

    `longest_split` is the most tokens in a sample that ranks may share, or 0.
    """
    if isinstance(model, Gpt):
        config = json.dumps(model.config | {"num_hidden_layers": 1, "layer_types": None})
        _sweep(config, min(fit.microbatch_tokens, _MOST_TOKENS), fit.dtype, fit.fused)
        if fit.fused is not None:
            _plan_attention(model, fit, longest_split)


@functools.cache  # Kernels stay loaded for the life of the process.
def _sweep(config: str, most_tokens: int, dtype: torch.dtype, fused: Fused | None) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    with torch.device("meta"):
        layer = Gpt(json.loads(config)).to(dtype)
    layer.to_empty(device=device)
    if fused is not None:
        layer.fuse(fused)
    sample_tokens = min(_SAMPLE_TOKENS, layer.max_length or _SAMPLE_TOKENS)
    most_targets = _MOST_TARGETS if fused is None else _MOST_FUSED_TARGETS
    # Largest first, so that the allocator reuses its blocks, and densest among the small sizes.
    for tokens in (most_tokens * np.linspace(1, 0, _SIZES) ** 2).astype(int).clip(2).tolist():
        ids = np.zeros(tokens, np.int64)
        labels = np.where(np.arange(tokens) <= tokens % most_targets, ids, UNTRAINED)
        cuts = list(range(sample_tokens, tokens, sample_tokens))
        layer(
            pack(list(zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)), device)
        ).sum().backward()
    del layer
    torch.cuda.empty_cache()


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
            for count in cudnn.SEGMENT_BOUNDS[1:]:
                lengths = [least // (count - 1) + 1] * (count - 1) + [LEAST_QUERIES]
                attend(lengths, lengths)
        if least <= longest_split:
            attend([LEAST_QUERIES], [least + LEAST_QUERIES])
    torch.cuda.empty_cache()
