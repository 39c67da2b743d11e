"""Works out, from all ranks' spans of a shared microbatch, one rank's layout and the keys that it trades."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import torch

from odc.balance import SharedMicrobatch, Workload
from odc.balance.plan import Part
from odc.balance.trees import Tree
from odc.kernels.layout import Segments
from odc.kernels.rows import RowSums, Run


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
    most: int = 0
    """The most rows that arrive at any rank."""

    @classmethod
    def of(cls, traffic: Mapping[tuple[int, int], int], rank: int) -> "Trade":
        """`traffic` has the rows for each (sender, receiver)."""
        messages, filled = [], Counter[int]()
        for (sender, receiver), rows in sorted(traffic.items()):
            if sender == rank:
                messages.append(Message(receiver, rows, filled[receiver]))
            filled[receiver] += rows
        return cls(messages, filled[rank], max(filled.values(), default=0))


class Transfer(NamedTuple):
    """One pass of a layer's exchange. Backward is forward with every arrow reversed."""

    outgoing: RowSums
    """What this rank sends, from what it has."""
    trade: Trade
    result: RowSums
    """What it goes on with, from what it has followed by what arrives."""


class Route(NamedTuple):
    """How one rank runs the layers that have a given window."""

    queries: Segments
    keys: Segments
    """For each segment of `queries`, its context followed by itself."""
    forward: Transfer
    """From this rank's own keys to `keys`."""
    backward: Transfer


class Lineage(NamedTuple):
    """How one rank runs a recurrence, in which a whole span travels as one row. Spans go by their indices."""

    own: list[int]
    sent: list[int]
    arriving: list[int]
    """The peers' spans that any of `own` goes on from, directly or not."""
    forward: Trade
    backward: Trade


def spans_of(shared: SharedMicrobatch, workload: Workload) -> list[TokenSpan]:
    """The spans of the split samples, and then those of the whole ones."""
    placed = [(split.sample, dict(zip(split.ranks, split.spans, strict=True))) for split in shared.splits]
    for rank, samples in shared.filler.items():
        placed += [(sample, {rank: ((0, workload.lengths[sample]),)}) for sample in samples]
    return spans_of_trees((workload.tree(sample), parts) for sample, parts in placed)


def spans_of_trees(placed: Iterable[tuple[Tree, Mapping[int, Part]]]) -> list[TokenSpan]:
    """Each tree's rows, given by rank, cut where the tree branches and where the rank changes."""
    spans: list[TokenSpan] = []
    for tree, parts in placed:
        parents, ranks = tree.parents(), {start: rank for rank, part in parts.items() for start, _ in part}
        forks = (row + 1 for row in parents.values() if row is not None)
        edges, rank = sorted({*parents, *forks, *ranks, tree.tokens}), ranks[0]
        ending_with = {stop - 1: number for number, stop in enumerate(edges[1:], len(spans))}
        for start, stop in pairwise(edges):
            rank, parent = ranks.get(start, rank), parents.get(start, start - 1)
            spans.append(TokenSpan(rank, stop - start, None if parent is None else ending_with[parent]))
    return spans


def route_of(spans: Sequence[TokenSpan], rank: int, window: int | None, device: torch.device) -> Route:
    """A token's keys travel to a rank once, however many of its spans see them, and only if one does."""
    contexts = [list(_context(spans, span, window))[::-1] for span in spans]
    # By reader, how many last tokens of each span.
    wanted: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for span, context in zip(spans, contexts, strict=True):
        for index, count in context:
            if spans[index].rank != span.rank:
                wanted[span.rank][index] = max(count, wanted[span.rank].get(index, 0))

    own = {index: span.length for index, span in enumerate(spans) if span.rank == rank}
    arriving = sorted(wanted[rank].items(), key=lambda item: (spans[item[0]].rank, item[0]))
    # Where each span that this rank sees ends, among its own keys and then those that arrive.
    ends, rows = {}, 0
    for index, count in (*own.items(), *arriving):
        ends[index] = rows = rows + count

    traffic: Counter[tuple[int, int]] = Counter()
    sent = []
    for reader, counts in sorted(wanted.items()):
        for index, count in sorted(counts.items()):
            traffic[spans[index].rank, reader] += count
            sent += [(index, count)] if index in own else []
    segments = _segments(spans)[rank]
    seen = [[*contexts[each[0]], *((index, own[index]) for index in each)] for each in segments]

    def end_to_end(pieces: Iterable[tuple[int, int]]) -> tuple[list[Run], int]:
        runs, total = [], 0
        for index, count in pieces:
            runs.append(Run(total, ends[index] - count, count))
            total += count
        return runs, total

    (sending, sent_rows), (seeing, seen_rows) = end_to_end(sent), end_to_end(chain(*seen))
    tokens = sum(own.values())
    returning = [Run(source - tokens, target, n) for target, source, n in seeing if source >= tokens]
    keeping = [Run(source, target, n) for target, source, n in seeing if source < tokens]
    keeping += [Run(source, seen_rows + target, n) for target, source, n in sending]
    returns = {(reader, owner): rows for (owner, reader), rows in traffic.items()}
    sums = partial(RowSums, device=device)
    return Route(
        Segments.of([sum(own[index] for index in each) for each in segments], device),
        Segments.of([sum(count for _, count in each) for each in seen], device),
        Transfer(sums(sending, sent_rows), Trade.of(traffic, rank), sums(seeing, seen_rows)),
        Transfer(sums(returning, rows - tokens), Trade.of(returns, rank), sums(keeping, tokens)),
    )


def lineage_of(spans: Sequence[TokenSpan], rank: int) -> Lineage:
    ancestors: defaultdict[int, set[int]] = defaultdict(set)
    for span in spans:
        ancestors[span.rank].update(index for index, _ in _context(spans, span, None))
    travelling = sorted(
        (spans[index].rank, reader, index)
        for reader, indices in ancestors.items()
        for index in indices
        if spans[index].rank != reader
    )
    return Lineage(
        own=[index for index, span in enumerate(spans) if span.rank == rank],
        sent=[index for owner, _, index in travelling if owner == rank],
        arriving=[index for _, reader, index in travelling if reader == rank],
        forward=Trade.of(Counter((owner, reader) for owner, reader, _ in travelling), rank),
        backward=Trade.of(Counter((reader, owner) for owner, reader, _ in travelling), rank),
    )


def most_rows_arriving(shared: SharedMicrobatch) -> int:
    """A bound on the keys, or the gradients of keys, that any rank receives in one layer."""
    keys, gradients = Counter[int](), Counter[int]()
    for split in shared.splits:
        length = sum(split.tokens)
        for rank, tokens in zip(split.ranks, split.tokens, strict=True):
            keys[rank] += length - tokens
            gradients[rank] += tokens * (len(split.ranks) - 1)
    return max(*keys.values(), *gradients.values())


def keys_by_rank(spans: Sequence[TokenSpan]) -> dict[int, int]:
    """How many keys each rank's attention takes in a layer without a window."""
    ends: list[int] = []
    for span in spans:
        ends.append(span.length + (0 if span.parent is None else ends[span.parent]))
    return {rank: sum(ends[each[-1]] for each in segments) for rank, segments in _segments(spans).items()}


def most_states(spans: Sequence[TokenSpan]) -> int:
    """A bound on the matrices that a recurrence keeps on any rank, for each head.

    There is one for each of its spans, and one for each span that both has a context and is one.
    """
    parents = {span.parent for span in spans}
    inner = sum(index in parents and span.parent is not None for index, span in enumerate(spans))
    return max(Counter(span.rank for span in spans).values()) + inner


def _segments(spans: Sequence[TokenSpan]) -> defaultdict[int, list[list[int]]]:
    """Each rank's spans, in runs in which each goes on from the last. A run needs its context only once."""
    by_rank: defaultdict[int, list[list[int]]] = defaultdict(list)
    for index, span in enumerate(spans):
        segments = by_rank[span.rank]
        if not segments or segments[-1][-1] != span.parent:
            segments.append([])
        segments[-1].append(index)
    return by_rank


def _context(spans: Sequence[TokenSpan], span: TokenSpan, window: int | None) -> Iterator[tuple[int, int]]:
    """The spans that its first token sees, nearest first, each with how many of its last tokens."""
    seen = 1
    while span.parent is not None and seen != window:
        index, span = span.parent, spans[span.parent]
        count = span.length if window is None else min(span.length, window - seen)
        seen += count
        yield index, count
