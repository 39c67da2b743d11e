"""Carries a Gated DeltaNet layer across the cuts between spans, whether or not they are on one rank.

The convolution gets the last few tokens before each span, as attention with a short window would. For the
recurrence, a rank gets the transitions of the spans before its own. See [Note: spans of a recurrence run at
once]. Each is one exchange, whatever the number of ranks.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from odc.kernels.chaining import Chain, Swap, run_chained
from odc.kernels.recurrent import Convolution, DeltaRule
from odc.kernels.rows import RowSums
from odc.kernels.transfer import send
from odc.schedule.routes import Lineage, Route, TokenSpan, Trade, lineage_of

Trader = Callable[[torch.Tensor, Trade, bool], torch.Tensor]
"""Sends rows, and returns those that arrive. Its last argument says whether this is the backward pass."""


def convolve(convolution: Convolution, rows: torch.Tensor, route: Route, trader: Trader) -> torch.Tensor:
    forward, lengths = route.forward, route.queries.lengths
    picks, places = _tail_rows(
        forward.outgoing, forward.result, lengths, route.keys.lengths, convolution.window, rows.device
    )
    swap = _swap(trader, forward.trade, route.backward.trade)
    rows, tails = _WithTails.apply(rows, picks, places, forward.outgoing.rows, swap)
    return convolution(rows, lengths, tails.unflatten(0, (len(lengths), -1)))


@lru_cache(maxsize=2)  # Every layer of a microbatch has the same.
def _tail_rows(
    outgoing: RowSums,
    result: RowSums,
    own: tuple[int, ...],
    seen: tuple[int, ...],
    window: int,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's rows that leave or come before one of its segments, and where each segment finds its tail.

    That is among a row of zeros, the latter rows, and those that arrive.
    """
    sources, tokens, places = _sources(result), sum(own), np.full((len(own), window), -1)
    for tail, stop, length, total in zip(places, np.cumsum(seen), own, seen, strict=True):
        tail[window - (total - length) :] = sources[stop - total : stop - length]
    is_own = (places >= 0) & (places < tokens)
    picks = np.concatenate([_sources(outgoing), places[is_own]])
    places[places >= tokens] += is_own.sum() - tokens
    places[is_own] = np.arange(is_own.sum())
    return send(picks, device), send(places.flatten() + 1, device)


def _sources(copies: RowSums) -> np.ndarray:
    return np.concatenate(
        [np.arange(0), *(np.arange(start, start + count) for _, start, count in copies.runs)]
    )


def _chain_of(spans: Sequence[TokenSpan], lineage: Lineage, device: torch.device) -> Chain:
    numbers = {index: number for number, index in enumerate([*lineage.arriving, *lineage.own])}
    parents = ((index, spans[index].parent) for index in sorted(numbers))
    links = [(numbers[index], numbers[parent]) for index, parent in parents if parent is not None]
    arriving, sent = len(lineage.arriving), np.array([numbers[index] for index in lineage.sent], np.int64)
    needed = [number for number in (*sent.tolist(), *chain(*links)) if number >= arriving]
    probed = range(min(needed), max(needed) + 1) if needed else range(arriving, arriving)
    lengths = tuple(spans[index].length for index in lineage.own)
    return Chain(arriving, lengths, links, probed, send(sent - probed.start, device))


class States:
    """One rank's part in the recurrences of a microbatch."""

    def __init__(self, spans: Sequence[TokenSpan], rank: int, device: torch.device) -> None:
        self._lineage = lineage_of(spans, rank)
        self._chain = _chain_of(spans, self._lineage, device)

    def run(self, rule: DeltaRule, inputs: Sequence[torch.Tensor], trader: Trader) -> torch.Tensor:
        return run_chained(
            rule, inputs, self._chain, _swap(trader, self._lineage.forward, self._lineage.backward)
        )


def _swap(trader: Trader, there: Trade, back: Trade) -> Swap:
    return lambda rows, is_backward: trader(rows, back if is_backward else there, is_backward)


class _WithTails(torch.autograd.Function):
    """Returns the rows as they are, and their segments' tails. `picks` and `places` are from `_tail_rows`.

    Left to autograd, the gradient of these few rows would be a second tensor of the size of all.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, picks: torch.Tensor, places: torch.Tensor, leaving: int, swap: Swap
    ) -> tuple[torch.Tensor, torch.Tensor]:
        outgoing, own = rows.index_select(0, picks).tensor_split([leaving])
        table = torch.cat([rows.new_zeros(1, rows.shape[1]), own, swap(outgoing, False)])
        ctx.picks, ctx.places, ctx.swap, ctx.table_shape, ctx.own = picks, places, swap, table.shape, len(own)
        return rows.view_as(rows), table.index_select(0, places)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_rows: torch.Tensor, grad_tails: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        table = grad_tails.new_zeros(ctx.table_shape).index_add_(0, ctx.places, grad_tails)
        _, own, arrived = table.tensor_split([1, 1 + ctx.own])
        # In place, since the convolution has just made that gradient and nothing else reads it.
        return grad_rows.index_add_(0, ctx.picks, torch.cat([ctx.swap(arrived, True), own])), *[None] * 4
