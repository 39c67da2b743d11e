"""The head with logits that stay in the compute dtype, and turn into their own gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from odc.kernels.fused.ops import kernels_for
from odc.kernels.head import Head, add_product

CHUNK_ROWS = 4096
"""Each chunk reads and writes the weight's whole fp32 gradient, which fewer rows would not pay for."""


@dataclass(frozen=True)
class FusedHead(Head):
    """It has no bias and no cap."""

    equal_weights: bool = False
    """Whether the loss gives every target of a call the same weight."""

    def log_probs(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        assert self.bias is None
        assert self.cap is None
        # A row's gradient can be scaled afterwards. The weight's, a sum over rows, only by a common factor.
        if torch.is_grad_enabled() and (self.equal_weights or not self.weight.requires_grad):
            return self._in_one_pass(hidden, targets, None)
        return _TwoPasses.apply(hidden, self.weight, targets, self.scale, self.hits)

    def repeated_log_probs(
        self, hidden: torch.Tensor, targets: torch.Tensor, places: torch.Tensor
    ) -> torch.Tensor:
        if torch.is_grad_enabled() and self.equal_weights and self.weight.requires_grad:
            return self._in_one_pass(hidden, targets, places)
        return super().repeated_log_probs(hidden, targets, places)

    def _in_one_pass(
        self, hidden: torch.Tensor, targets: torch.Tensor, places: torch.Tensor | None
    ) -> torch.Tensor:
        hidden = hidden if self.may_overwrite else hidden.clone()
        return _OnePass.apply(hidden, self.weight, targets, self.scale, self.hits, places)


class _OnePass(torch.autograd.Function):
    """Forward also computes the gradients of the sum of its results, or of those at `places`.

    That of `hidden` overwrites it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        scale: float,
        hits: Any,
        places: torch.Tensor | None,
    ) -> torch.Tensor:
        counts = hidden.new_ones(len(targets if places is None else places), dtype=torch.float32)
        if places is not None:
            counts = counts.new_zeros(len(targets)).index_add_(0, places, counts)
        result, grad_weight = _run(hidden, weight, targets, scale, counts, ctx.needs_input_grad[1], hits)
        ctx.save_for_backward(hidden, grad_weight)
        return result if places is None else result.index_select(0, places)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if grad_weight is not None:
            # An ordinary check would make the host wait for the GPU.
            torch._assert_async(
                (grad_output.diff().nan_to_num() == 0).all(),
                "equal_weights is set, but targets' weights differ.",
            )
            grad_weight = _scaled(grad_weight, grad_output[:1].sum(), grad_hidden.dtype)
        factors = grad_output[: len(grad_hidden), None]  # With `places` there are more, and all are equal.
        return _scaled(grad_hidden, factors, grad_hidden.dtype), grad_weight, None, None, None, None


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, scale: float, hits: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.scale = scale
        return _run(hidden, weight, targets, scale, None, False, hits)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        grad_hidden = hidden.clone()
        _, grad_weight = _run(grad_hidden, weight, targets, ctx.scale, grad_output.contiguous(), True)
        assert grad_weight is not None
        return grad_hidden, grad_weight.to(weight.dtype), None, None, None


def _run(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    scale: float,
    grad_output: torch.Tensor | None,
    trains_weight: bool,
    hits: list[torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The log-probabilities, and with `grad_output` two gradients: `weight`'s, and `hidden`'s in place."""
    result = hidden.new_empty(len(targets), dtype=torch.float32)
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
    for start in range(0, len(targets), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        logits, factors = hidden[rows] @ weight.T, None if grad_output is None else grad_output[rows]
        if hits is not None:
            hits.append(logits.argmax(-1) == targets[rows])
        result[rows] = kernels_for(logits).log_probs(logits, targets[rows], scale, factors)
        if grad_weight is not None:
            add_product(grad_weight, logits.T, hidden[rows])
        if grad_output is not None:
            torch.mm(logits, weight, out=hidden[rows])
        del logits  # Or it would outlive the making of the next chunk's.
    return result, grad_weight


def _scaled(values: torch.Tensor, factors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.mul(values, factors, out=torch.empty_like(values, dtype=dtype))
