"""Attention on cuDNN where that is the faster kernel, and otherwise on the plain one."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from odc.kernels.attention import Kernel, add_sinks, sinks_gradient
from odc.kernels.fused import cudnn
from odc.kernels.fused.cudnn_call import Call, Lengths, Mask
from odc.kernels.fused.cudnn_pieces import run_backward
from odc.kernels.layout import Segments

LEAST_QUERIES = 128
"""What a microbatch's longest span must have, since cuDNN works on blocks of this many queries."""


@dataclass(frozen=True)
class FusedKernel(Kernel):
    """A layer's attention, on cuDNN unless it has a cap, or a window over spans with contexts."""

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Segments, keys: Segments
    ) -> torch.Tensor:
        longest = max(keys.lengths)
        window = self.window if self.window and longest > self.window else None
        is_plain = self.cap is None and key.shape == value.shape and longest <= (self.chunk or longest)
        is_plain = is_plain and (window is None or queries.lengths == keys.lengths)
        is_long = max(queries.lengths) >= LEAST_QUERIES
        if is_plain and is_long and cudnn.can_run(query, key, keys.lengths, self.scale, window):
            tensors = query.contiguous(), key.contiguous(), value.contiguous(), self.sinks
            return _OnCudnn.apply(*tensors, _calls_for(queries.lengths, keys.lengths, window), self.scale)
        return super().__call__(query, key, value, queries, keys)


class _Calls(NamedTuple):
    """Under `TO_LAST_KEY` cuDNN's backward computes all that is masked, so contexts get a call of their own.

    Given the output and log-sums over all keys, each call computes its own keys' terms of the gradients.
    """

    forward: Call
    on_itself: Call
    on_context: Call | None


@lru_cache(maxsize=4)  # Every layer of a microbatch has the same.
def _calls_for(queries: Lengths, keys: Lengths, window: int | None) -> _Calls:
    whole = Call.packed(queries, keys, Mask.FROM_FIRST_KEY, window)
    query_starts, key_starts = whole.query_starts, whole.key_starts
    if queries == keys:
        return _Calls(whole, whole, None)
    own_starts = (
        *(stop - length for stop, length in zip(key_starts[1:], queries, strict=True)),
        key_starts[-1],
    )
    having = [span for span in range(len(queries)) if keys[span] > queries[span]]
    on_context = Call(
        tuple(queries[span] for span in having),
        tuple(keys[span] - queries[span] for span in having),
        tuple(query_starts[span] for span in (*having, -1)),
        tuple(key_starts[span] for span in (*having, -1)),
        Mask.NONE,
    )
    return _Calls(
        whole._replace(mask=Mask.TO_LAST_KEY), whole._replace(keys=queries, key_starts=own_starts), on_context
    )


class _OnCudnn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        calls: _Calls,
        scale: float,
    ) -> torch.Tensor:
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        cudnn.run([query, key, value, output, log_sums], calls.forward, scale)
        if sinks is not None:
            add_sinks(sinks, output, log_sums)
        ctx.save_for_backward(sinks, query, key, value, output, log_sums)
        ctx.calls, ctx.scale = calls, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sinks, *given = ctx.saved_tensors  # Under checkpointing, they can be read only once.
        given.append(grad_output.contiguous())
        grad_query, grad_key, grad_value = (torch.empty_like(each) for each in given[:3])
        run_backward([*given, grad_query, grad_key, grad_value], ctx.calls.on_itself, ctx.scale)
        if call := ctx.calls.on_context:
            more = torch.empty_like(grad_query)
            rows = slice(call.query_starts[0], call.query_starts[-2] + call.queries[-1])
            reached = more[rows].zero_()  # Not the rows of the whole samples that follow.
            run_backward([*given, more, grad_key, grad_value], call, ctx.scale)
            grad_query[rows].add_(reached)
        grad_sinks = None if sinks is None else sinks_gradient(sinks, *given[3:])
        return grad_query, grad_key, grad_value, grad_sinks, None, None
