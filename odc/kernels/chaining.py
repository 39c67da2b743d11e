"""A Gated DeltaNet's recurrence on spans that go on from others, which may be running on other ranks.

[Note: spans of a recurrence run at once]
The delta rule's state is a matrix S with a row for each number of a key, and a column for each number of a
value. Every token changes it by `S = M @ S + u`, and reads `q @ S`. So both the state at the end of a span
and the span's outputs are affine in the state that it starts from, column by column. A probe finds those
maps, without gradients: it runs each span from zero, and in further columns from the identity with values of
zero. The spans' transitions are then chained, and each span runs from the state that this gives it.

Backward needs no second probe. The same maps, transposed, take the outputs' gradients to those of the states.
So each span knows the gradient of its last state before its own backward begins.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from odc.kernels.recurrent import DeltaRule

Swap = Callable[[torch.Tensor, bool], torch.Tensor]
"""Sends rows, and returns those that arrive. Its last argument says whether this is the backward pass."""


@dataclass(frozen=True)
class Chain:
    """One rank's spans, and the peers' that they go on from. In numbering them, the peers' come first."""

    arriving: int
    """How many are the peers'."""
    lengths: tuple[int, ...]
    """Of this rank's."""
    links: Sequence[tuple[int, int]]
    """Each span that goes on from another, and that other. A parent's own link comes earlier."""
    probed: range
    """A run of this rank's spans that includes all that are linked or sent."""
    sent: torch.Tensor
    """For each row that leaves, the place in `probed` of the span that it describes."""

    @cached_property
    def inner(self) -> list[int]:
        """The spans that have both a parent and a child."""
        return sorted({span for span, _ in self.links} & {parent for _, parent in self.links})

    @cached_property
    def probed_lengths(self) -> tuple[int, ...]:
        return self.lengths[self.probed.start - self.arriving : self.probed.stop - self.arriving]

    @cached_property
    def probed_rows(self) -> slice:
        start = sum(self.lengths[: self.probed.start - self.arriving])
        return slice(start, start + sum(self.probed_lengths))


def run_chained(rule: DeltaRule, inputs: Sequence[torch.Tensor], chain: Chain, swap: Swap) -> torch.Tensor:
    """The outputs of this rank's spans. It swaps once in each pass, whatever it has to send."""
    inputs = [each.contiguous() for each in inputs]  # Or each of the two runs would copy them.
    (_, heads, key_size), value_size = inputs[1].shape, inputs[2].shape[2]
    with torch.no_grad():
        factors, own = _probe(rule, inputs, chain)
        arrived = swap(own.flatten(1).index_select(0, chain.sent), False).view(chain.arriving, *own.shape[1:])
        numbers = (*range(chain.arriving), *chain.probed)
        from_zero, products = (
            dict(zip(numbers, (*arrived[..., half], *own[..., half]), strict=True))
            for half in (slice(value_size), slice(value_size, None))
        )
        starts = own.new_zeros(chain.arriving + len(chain.lengths), heads, key_size, value_size)
        states = starts.unbind()
        for span, parent in chain.links:
            torch.baddbmm(from_zero[parent], products[parent], states[parent], out=states[span])
        # Copies, so that a tree of many branches does not keep all its transitions until backward.
        inner = torch.stack([products[span] for span in chain.inner]) if chain.inner else own.new_empty(0)
    outputs, ends = rule.run(inputs, chain.lengths, starts[chain.arriving :])
    return _GoesOn.apply(outputs, ends, factors, inner, chain, swap)


def _probe(
    rule: DeltaRule, inputs: Sequence[torch.Tensor], chain: Chain
) -> tuple[torch.Tensor, torch.Tensor]:
    """The factors of the probed spans' starting states in their outputs, and those spans' transitions.

    A transition is (heads, key size, columns) in fp32: the last state from zero, and beside it the factors.
    """
    query, key, value, decay, rate = (each[chain.probed_rows] for each in inputs)
    (_, heads, value_size), key_size, lengths = value.shape, key.shape[2], chain.probed_lengths
    starts = key.new_zeros(len(lengths), heads, key_size, value_size + key_size, dtype=torch.float32)
    if not lengths:
        return key.new_empty(key.shape), starts
    starts.diagonal(value_size, 2, 3).fill_(1)
    outputs, ends = rule.run((query, key, F.pad(value, (0, key_size)), decay, rate), lengths, starts)
    assert ends is not None
    return outputs[..., value_size:], ends.float()


class _GoesOn(torch.autograd.Function):
    """Returns the outputs as they are. Its backward gives the last states the gradients of later spans."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: torch.Tensor,
        ends: torch.Tensor,
        factors: torch.Tensor,
        inner: torch.Tensor,
        chain: Chain,
        swap: Swap,
    ) -> torch.Tensor:
        ctx.chain, ctx.swap, ctx.state_shape = chain, swap, ends.shape[1:]
        ctx.save_for_backward(factors, inner)
        return outputs.view_as(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (factors, inner), chain = ctx.saved_tensors, ctx.chain
        products, first = dict(zip(chain.inner, inner, strict=True)), chain.probed.start
        lefts = factors.permute(1, 2, 0).split(chain.probed_lengths, 2)
        rights = grad_outputs[chain.probed_rows].transpose(0, 1).split(chain.probed_lengths, 1)
        # Each rank takes its own outputs' gradients back to every earlier span. The owner adds them up.
        grad_ends = inner.new_zeros(chain.arriving + len(chain.lengths), *ctx.state_shape)
        by_span = grad_ends.unbind()
        for span, parent in reversed(chain.links):
            if span in products:
                torch.baddbmm(by_span[parent], products[span].mT, by_span[span], out=by_span[parent])
            if span in chain.probed:
                by_span[parent].add_(torch.bmm(lefts[span - first], rights[span - first]))
        rows = grad_ends.flatten(1)
        rows[first:].index_add_(0, chain.sent, ctx.swap(rows[: chain.arriving], True))
        return grad_outputs, grad_ends[chain.arriving :], *[None] * 4
