"""Attention on cuDNN where that is the faster kernel, and otherwise on the plain one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from odc.kernels.attention import Kernel
from odc.kernels.fused import cudnn
from odc.kernels.fused.cudnn import Mask
from odc.kernels.layout import Layout

LEAST_QUERIES = 128
"""What a microbatch's longest span must have, since cuDNN works on blocks of this many queries."""


@dataclass(frozen=True)
class FusedKernel(Kernel):
    """A layer's attention in the family `gpt`, which has no window and no cap."""

    def on_layout(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout
    ) -> torch.Tensor:
        is_long = max(layout.spans.lengths) >= LEAST_QUERIES
        if is_long and cudnn.can_run(query, key, layout.keys.lengths, self.scale):
            return _OnCudnn.apply(
                query.contiguous(), key.contiguous(), value.contiguous(), layout, self.scale
            )
        return super().on_layout(query, key, value, layout)


class _OnCudnn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout, scale: float
    ) -> torch.Tensor:
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        mask = Mask.TO_LAST_KEY if layout.has_context else Mask.FROM_FIRST_KEY
        tensors = [query, layout.gather(key), layout.gather(value), output, log_sums]
        cudnn.run(tensors, layout.spans.lengths, layout.keys.lengths, scale, mask)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Under `TO_LAST_KEY` cuDNN computes all that is masked, so the contexts get a call of their own.

        Given the output and log-sums over all keys, each call computes its own keys' terms of the gradients.
        """
        query, key, value, output, log_sums = ctx.saved_tensors
        layout, own, grad_output = ctx.layout, slice(len(query)), grad_output.contiguous()
        fresh = torch.zeros_like if layout.has_context else torch.empty_like
        grad_query, grad_key, grad_value = torch.empty_like(query), fresh(key), fresh(value)
        tensors = [query, key[own], value[own], output, log_sums, grad_output]
        tensors += [grad_query, grad_key[own], grad_value[own]]
        cudnn.run(tensors, layout.spans.lengths, layout.spans.lengths, ctx.scale, Mask.FROM_FIRST_KEY)
        if layout.has_context:
            query_rows, query_lengths, key_rows, key_lengths = layout.contexts_alone
            inputs = [query[query_rows], key.index_select(0, key_rows), value.index_select(0, key_rows)]
            # cuDNN needs 16-byte alignment, which a slice of the log-sums may lack.
            saved = [output[query_rows], log_sums[query_rows].clone(), grad_output[query_rows]]
            more = [torch.empty_like(each) for each in inputs]
            cudnn.run(inputs + saved + more, query_lengths, key_lengths, ctx.scale, Mask.NONE)
            grad_query[query_rows] += more[0]
            grad_key.index_add_(0, key_rows, more[1])
            grad_value.index_add_(0, key_rows, more[2])
        return grad_query, grad_key, grad_value, None, None
