"""Attention on cuDNN where that is the faster kernel, and otherwise on the plain one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from odc.models.attention import Kernel
from odc.models.fused import cudnn
from odc.models.fused.cudnn import Lengths, Mask
from odc.models.packing import Segments

LEAST_QUERIES = 128
"""In the longest segment. cuDNN works on blocks of this many."""


@dataclass(frozen=True)
class FusedKernel(Kernel):
    """It has no window and no cap."""

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments
    ) -> torch.Tensor:
        is_whole_or_alone = queries.lengths == keys.lengths or len(keys.lengths) == 1
        suits = is_whole_or_alone and max(queries.lengths) >= LEAST_QUERIES
        if suits and cudnn.can_run(query, key, keys.lengths, self.scale):
            inputs = query.contiguous(), key.contiguous(), value.contiguous()
            return _OnCudnn.apply(*inputs, queries.lengths, keys.lengths, self.scale)
        return super().__call__(query, key, value, queries, keys)


class _OnCudnn(torch.autograd.Function):
    """Whole samples, or one span with the keys that precede it."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        queries: Lengths,
        keys: Lengths,
        scale: float,
    ) -> torch.Tensor:
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        mask = Mask.FROM_FIRST_KEY if queries == keys else Mask.TO_LAST_KEY
        cudnn.run([query, key, value, output, log_sums], queries, keys, scale, mask)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.queries, ctx.scale = queries, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Under `TO_LAST_KEY` cuDNN computes all that is masked, so earlier keys get a call of their own.

        Given the whole's output and log-sums, each call's gradients are its terms of the whole's.
        """
        query, key, value, output, log_sums = ctx.saved_tensors
        of_key, of_value, upstream = torch.empty_like(key), torch.empty_like(value), upstream.contiguous()

        def through(rows: slice, keys: Lengths, mask: Mask) -> torch.Tensor:
            gradients = torch.empty_like(query), of_key[rows], of_value[rows]
            tensors = [query, key[rows], value[rows], output, log_sums, upstream, *gradients]
            cudnn.run(tensors, ctx.queries, keys, ctx.scale, mask)
            return gradients[0]

        earlier = len(key) - len(query)
        of_query = through(slice(earlier, None), ctx.queries, Mask.FROM_FIRST_KEY)
        if earlier:
            of_query += through(slice(earlier), (earlier,), Mask.NONE)
        return of_query, of_key, of_value, None, None, None
