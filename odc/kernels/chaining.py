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
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from odc.kernels.recurrent import DeltaRule

Swap = Callable[[torch.Tensor, bool], torch.Tensor]
"""Sends rows, and returns those that arrive. Its last argument says whether this is the backward pass."""


class Chain(NamedTuple):
    """One rank's spans, and the peers' that they go on from. In numbering them, the peers' come first."""

    arriving: int
    """How many are the peers'."""
    lengths: tuple[int, ...]
    """Of this rank's."""
    links: Sequence[tuple[int, int]]
    """Each span that goes on from another, and that other. A parent's own link comes earlier."""
    sent: torch.Tensor
    """Which of this rank's spans, counted from 0, each row that leaves describes."""
    probed: int
    """How many of this rank's spans it takes to include all that are linked or sent."""


def run_chained(rule: DeltaRule, inputs: Sequence[torch.Tensor], chain: Chain, swap: Swap) -> torch.Tensor:
    """The outputs of this rank's spans. It swaps once in each pass, whatever it has to send."""
    inputs = [each.contiguous() for each in inputs]  # Or each of the two runs would copy them.
    (_, heads, key_size), value_size = inputs[1].shape, inputs[2].shape[2]
    with torch.no_grad():
        factors, own = _probe(rule, inputs, chain.lengths[: chain.probed])
        arrived = swap(own.flatten(1).index_select(0, chain.sent), False).view(chain.arriving, *own.shape[1:])
        from_zero, products = _transitions(arrived, own, value_size)
        starts = own.new_zeros(chain.arriving + len(chain.lengths), heads, key_size, value_size)
        states = starts.unbind()
        for span, parent in chain.links:
            torch.baddbmm(from_zero[parent], products[parent], states[parent], out=states[span])
    outputs, ends = rule.run(inputs, chain.lengths, starts[chain.arriving :])
    return _GoesOn.apply(outputs, ends, factors, arrived, own, chain, swap)


def _probe(
    rule: DeltaRule, inputs: Sequence[torch.Tensor], lengths: tuple[int, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For the first spans: the factors of their starting states in their outputs, and their transitions.

    A transition is (heads, key size, columns) in fp32: the last state from zero, and beside it the factors.
    """
    query, key, value, decay, rate = (each[: sum(lengths)] for each in inputs)
    (_, heads, value_size), key_size = value.shape, key.shape[2]
    starts = key.new_zeros(len(lengths), heads, key_size, value_size + key_size, dtype=torch.float32)
    if not lengths:
        return key, starts
    starts.diagonal(value_size, 2, 3).fill_(1)
    outputs, ends = rule.run((query, key, F.pad(value, (0, key_size)), decay, rate), lengths, starts)
    assert ends is not None
    return outputs[..., value_size:], ends.float()


def _transitions(
    arrived: torch.Tensor, own: torch.Tensor, value_size: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Both halves of each, by the spans' numbers."""
    halves = (each.tensor_split([value_size], 3) for each in (arrived, own))
    from_zero, products = ([*theirs, *ours] for theirs, ours in zip(*halves, strict=True))
    return from_zero, products


class _GoesOn(torch.autograd.Function):
    """Returns the outputs as they are. Its backward gives the last states the gradients of later spans."""

    @staticmethod
    def forward(
        ctx: Any,
        outputs: torch.Tensor,
        ends: torch.Tensor,
        factors: torch.Tensor,
        arrived: torch.Tensor,
        own: torch.Tensor,
        chain: Chain,
        swap: Swap,
    ) -> torch.Tensor:
        ctx.chain, ctx.swap, ctx.state_shape = chain, swap, ends.shape[1:]
        ctx.save_for_backward(factors, arrived, own)
        return outputs.view_as(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (factors, arrived, own), chain = ctx.saved_tensors, ctx.chain
        _, products = _transitions(arrived, own, grad_outputs.shape[2])
        edges, parents = [0, *accumulate(chain.lengths)], {parent for _, parent in chain.links}
        # Each rank takes its own outputs' gradients back to every earlier span. The owner adds them up.
        grad_ends = own.new_zeros(chain.arriving + len(chain.lengths), *ctx.state_shape)
        by_span = grad_ends.unbind()
        for span, parent in reversed(chain.links):
            if span in parents:
                torch.baddbmm(by_span[parent], products[span].mT, by_span[span], out=by_span[parent])
            if (number := span - chain.arriving) >= 0:
                rows = slice(edges[number], edges[number + 1])
                by_span[parent].add_(_start_gradient(factors[rows], grad_outputs[rows]))
        theirs, ours = grad_ends.flatten(1).tensor_split([chain.arriving])
        ours.index_add_(0, chain.sent, ctx.swap(theirs, True))
        return grad_outputs, grad_ends[chain.arriving :], *[None] * 5


def _start_gradient(factors: torch.Tensor, grad_outputs: torch.Tensor) -> torch.Tensor:
    return torch.bmm(factors.permute(1, 2, 0), grad_outputs.transpose(0, 1))
