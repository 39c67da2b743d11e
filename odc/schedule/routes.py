"""Works out, from all ranks' spans of a shared microbatch, one rank's layout and the keys that it trades."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from odc.balance import SharedMicrobatch
from odc.kernels.layout import Layout, Segments, rows_of


class TokenSpan(NamedTuple):
    """Consecutive tokens that one rank computes. A rank's spans lie end to end, as they are listed."""

    rank: int
    length: int
    parent: int | None = None
    """The index of the span that it goes on from. Its context is that span, that one's parent, and so on."""


class Message(NamedTuple):
    peer: int
    rows: int
    offset: int
    """The row of the peer's inbox at which it lands."""


class Trade(NamedTuple):
    """One rank's side of an all-to-all. What it sends, and what arrives, is in the order of the ranks."""

    messages: list[Message]
    arriving: int

    @classmethod
    def of(cls, traffic: Mapping[tuple[int, int], int], rank: int) -> "Trade":
        """`traffic` has the rows for each (sender, receiver)."""
        messages, filled = [], Counter[int]()
        for (sender, receiver), rows in sorted(traffic.items()):
            if sender == rank:
                messages.append(Message(receiver, rows, filled[receiver]))
            filled[receiver] += rows
        return cls(messages, filled[rank])


class Route(NamedTuple):
    """How one rank runs the layers that have a given window."""

    layout: Layout
    sent_rows: torch.Tensor
    """Its own tokens whose keys it sends, once for each reader."""
    forward: Trade
    backward: Trade


def spans_of(shared: SharedMicrobatch, lengths: Sequence[int]) -> list[TokenSpan]:
    """Each split sample is a chain of spans, and each whole sample a span without a parent."""
    spans: list[TokenSpan] = []
    for split in shared.splits:
        chain = sorted(
            (span, rank) for rank, part in zip(split.ranks, split.spans, strict=True) for span in part
        )
        for (start, stop), rank in chain:
            spans.append(TokenSpan(rank, stop - start, len(spans) - 1 if start else None))
    return spans + [
        TokenSpan(rank, lengths[each]) for rank, samples in shared.filler.items() for each in samples
    ]


def route_of(spans: Sequence[TokenSpan], rank: int, window: int | None, device: torch.device) -> Route:
    """A token's keys travel to a rank once, however many of its spans see them, and only if one does."""
    contexts = [list(_context(spans, span, window))[::-1] for span in spans]
    wanted: defaultdict[int, dict[int, int]] = defaultdict(
        dict
    )  # By reader, how many last tokens of each span.
    for span, context in zip(spans, contexts, strict=True):
        for index, count in context:
            if spans[index].rank != span.rank:
                wanted[span.rank][index] = max(count, wanted[span.rank].get(index, 0))

    own = {index: span.length for index, span in enumerate(spans) if span.rank == rank}
    arriving = sorted(wanted[rank].items(), key=lambda item: (spans[item[0]].rank, item[0]))
    ends, rows = {}, 0  # Where each span that this rank sees ends in its table of keys.
    for index, count in (*own.items(), *arriving):
        ends[index] = rows = rows + count

    def last(index: int, count: int) -> range:
        return range(ends[index] - count, ends[index])

    traffic: Counter[tuple[int, int]] = Counter()
    sent = []
    for reader, counts in sorted(wanted.items()):
        for index, count in sorted(counts.items()):
            traffic[spans[index].rank, reader] += count
            sent += [last(index, count)] if index in own else []
    layout = Layout(
        Segments.of(list(own.values()), device), [[last(*each) for each in contexts[n]] for n in own]
    )
    returns = {(reader, owner): rows for (owner, reader), rows in traffic.items()}
    return Route(layout, rows_of(sent, device), Trade.of(traffic, rank), Trade.of(returns, rank))


def most_rows_arriving(shared: SharedMicrobatch) -> int:
    """A bound on the keys, or the gradients of keys, that any rank receives in one layer."""
    keys, gradients = Counter[int](), Counter[int]()
    for split in shared.splits:
        length = sum(split.tokens)
        for rank, tokens in zip(split.ranks, split.tokens, strict=True):
            keys[rank] += length - tokens
            gradients[rank] += tokens * (len(split.ranks) - 1)
    return max(*keys.values(), *gradients.values())


def _context(spans: Sequence[TokenSpan], span: TokenSpan, window: int | None) -> Iterator[tuple[int, int]]:
    """The spans that its first token sees, nearest first, each with how many of its last tokens."""
    seen = 1
    while span.parent is not None and seen != window:
        index, span = span.parent, spans[span.parent]
        count = span.length if window is None else min(span.length, window - seen)
        seen += count
        yield index, count
