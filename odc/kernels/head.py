"""The output head: log-probabilities of targets, a chunk of logits at a time."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

CHUNK_ROWS = 1024
"""With a vocabulary of 152K, a chunk's logits take 0.6 GB in fp32."""


@dataclass(frozen=True)
class Head:
    """Logits are `scale * (hidden @ weight.T + bias)`, and with a cap, `cap * tanh(that / cap)`."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    hits: list[torch.Tensor] | None = None
    """If given, `log_probs` appends for each chunk whether its targets have the largest logits."""
    may_overwrite: bool = False
    """Whether `log_probs` may leave the gradient of `hidden` in its place."""

    def at_temperature(self, temperature: float) -> "Head":
        """The head whose logits are this one's divided by `temperature`."""
        return replace(self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Every row's logits, in fp32."""
        logits = F.linear(hidden, self.weight, self.bias).float()
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_() * self.cap
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def log_probs(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """`log_softmax(logits)` at `targets`, in fp32. Backward computes each chunk's logits again."""
        return _ChunkedHead.apply(hidden, self.weight, self.bias, targets, self.scale, self.cap, self.hits)

    def repeated_log_probs(
        self, hidden: torch.Tensor, targets: torch.Tensor, places: torch.Tensor
    ) -> torch.Tensor:
        """`log_probs(hidden, targets)[places]`, where `places` names every target, and some repeatedly."""
        return self.log_probs(hidden, targets).index_select(0, places)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        scale: float,
        cap: float | None,
        hits: list[torch.Tensor] | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.scale, ctx.cap = scale, cap
        head = Head(weight, bias, scale, cap)
        result = hidden.new_empty(len(targets), dtype=torch.float32)
        for rows in _chunks(len(targets)):
            log_probs = head.logits(hidden[rows]).log_softmax(-1)
            result[rows] = log_probs.gather(1, targets[rows, None]).squeeze(1)
            if hits is not None:
                hits.append(log_probs.argmax(-1) == targets[rows])
            del log_probs  # Or it would outlive the making of the next chunk's.
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.scale, ctx.cap)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _chunks(len(targets)):
            grad_product = _product_gradient(head, hidden[rows], targets[rows, None], grad[rows, None])
            if grad_bias is not None:
                grad_bias += grad_product.sum(0)
            grad_product = grad_product.to(hidden.dtype)
            grad_hidden[rows] = grad_product @ weight
            if grad_weight is not None:
                add_product(grad_weight, grad_product.T, hidden[rows])
            del grad_product
        rounded = (None if each is None else each.to(weight.dtype) for each in (grad_weight, grad_bias))
        return grad_hidden, *rounded, None, None, None, None


def _product_gradient(
    head: Head, hidden: torch.Tensor, targets: torch.Tensor, grad_output: torch.Tensor
) -> torch.Tensor:
    """The gradient of `hidden @ weight.T + bias`."""
    logits, grad_output = head.logits(hidden), grad_output * head.scale
    grad = logits.softmax(-1).mul_(-grad_output).scatter_add_(1, targets, grad_output)
    return grad if head.cap is None else grad.mul_(logits.div_(head.cap).square_().neg_().add_(1))


def _chunks(rows: int) -> list[slice]:
    return [slice(start, start + CHUNK_ROWS) for start in range(0, rows, CHUNK_ROWS)]


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """`total += left @ right`, with no rounding below `total`'s fp32."""
    if left.is_cuda and left.dtype in (torch.bfloat16, torch.float16):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
