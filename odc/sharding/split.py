"""Attention for a sample whose tokens are spread over a few ranks, while all others run on undisturbed.

In each layer, every member publishes its keys and values and gets those that precede its queries.
In backward it returns their gradients with accumulating puts. Both run on a stream of their own:
the keys of a later span arrive while an earlier one is computed, and its gradients leave likewise.

[Note: members meet at every layer]
The members of a split must make the same calls in the same order, recomputation included, and ranks
that share several splits must take them in one global order. Then nobody waits in a circle.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from odc.comm import Accumulator, Connection
from odc.errors import UsageError

Span = tuple[int, int]
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Causal attention of queries against keys and values that end at the last query. Tokens come first."""

_USUAL_PIECES = 8  # Of a full part's gradient. It sizes the inboxes, which every peer has.


class KeyExchange(ABC):
    """Room on each rank for one layer of a part: `tokens` tokens of `width` keys and values. Collective."""

    def __init__(self, connection: Connection, tokens: int, width: int, dtype: torch.dtype) -> None:
        self.group = connection.group
        self.window = connection.window(tokens * width * dtype.itemsize)
        self.published, self.added = connection.signals(), connection.signals()
        self.read = _Receipts(connection, "read the keys of a split sample")
        self.cleared = _Receipts(connection, "take the key gradients of a split sample")
        self.streams: Any = torch.get_device_module(self.group.device)
        self.aside = self.streams.Stream(priority=-1)

    @abstractmethod
    def attention(self, spans: Mapping[int, Sequence[Span]]) -> "SplitAttention":
        """For a sample of which each member, this rank among them, holds the tokens `spans[member]`."""

    def close(self) -> None:  # noqa: B027
        """Stop serving peers."""


class SplitExchange(KeyExchange):
    """Gradients return by accumulating puts, in any order."""

    def __init__(
        self, connection: Connection, accumulator: Accumulator, tokens: int, width: int, dtype: torch.dtype
    ) -> None:
        super().__init__(connection, tokens, width, dtype)
        pieces = max(_USUAL_PIECES, connection.group.size)
        self.sums = accumulator.open(connection, tokens * width, tokens * width // pieces)

    def attention(self, spans: Mapping[int, Sequence[Span]]) -> "SplitAttention":
        return _SummingAttention(self, spans)

    def close(self) -> None:
        self.sums.close()


class _Receipts:
    """Signals that say "your memory is free again", which are received only when it is needed again."""

    def __init__(self, connection: Connection, awaited: str) -> None:
        self._signals, self._awaited = connection.signals(), awaited
        self._due: Counter[int] = Counter()

    def trade(self, peers: Sequence[int]) -> None:
        for peer in peers:
            self._signals.send(peer)
        self._due.update(peers)

    def collect(self, peers: Sequence[int] | None = None) -> None:
        for peer in list(self._due) if peers is None else peers:
            for _ in range(self._due.pop(peer, 0)):
                self._signals.receive(peer, self._awaited)


class SplitAttention(ABC):
    """Stands in for a model's attention, on this rank's spans laid end to end."""

    def __init__(self, exchange: KeyExchange, spans: Mapping[int, Sequence[Span]]) -> None:
        self._exchange = exchange
        self._spans = spans[exchange.group.rank]
        self._peers = [peer for peer in exchange.group.peers if peer in spans]
        self._pieces = sorted(_pieces(spans))
        starts, stops = ([piece[end] for piece in self._pieces] for end in (0, 1))
        if starts != [0, *stops[:-1]] or list(self._spans) != sorted(self._spans):
            raise UsageError(f"The spans {dict(spans)} do not tile a sample in ascending order.")

    def __call__(
        self, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """All are (tokens, heads, head size)."""
        own = torch.cat((key, value), 1)
        whole, arrivals = self._fetch(own.detach())
        link = _Share.apply(own, self)
        sizes = [stop - start for start, stop in self._spans]
        outputs, prefix, known = [], None, 0
        for (_, stop), queries, arrival in zip(self._spans, query.split(sizes), arrivals, strict=True):
            self._exchange.streams.current_stream().wait_event(arrival)
            stretch = _Stretch.apply(link, whole[known:stop], known, self)
            prefix, known = stretch if prefix is None else torch.cat((prefix, stretch)), stop
            outputs.append(kernel(queries, *prefix.chunk(2, 1)))
        return torch.cat(outputs)

    def _fetch(self, own: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
        """Publish `own`, and start to get the sample up to this rank's last token, with an event a span."""
        exchange, row_bytes = self._exchange, own.nbytes // len(own)
        whole, arrivals = own.new_empty(self._spans[-1][1], *own.shape[1:]), []
        exchange.read.collect()
        exchange.window.put(own, exchange.group.rank, 0)
        for peer in self._peers:
            exchange.published.send(peer)
        exchange.aside.wait_stream(exchange.streams.current_stream())
        with exchange.streams.stream(exchange.aside):
            for peer in self._peers:
                exchange.published.receive(peer, "reach the same layer of a split sample")
            for start, stop, owner, row in self._pieces_in(0, len(whole)):
                exchange.window.get(whole[start:stop], owner, row * row_bytes)
                if owner == exchange.group.rank:  # The end of a prefix.
                    arrivals.append(exchange.aside.record_event())
            exchange.read.trade(self._peers)
        return whole, arrivals

    @abstractmethod
    def return_gradient(self, gradient: torch.Tensor, first: int) -> None:
        """Start to send the gradient of the tokens from `first` on to their owners."""

    @abstractmethod
    def collect_gradient(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """The gradient of this rank's keys and values, once every stretch's is on its way."""

    def _pieces_in(self, first: int, end: int) -> list[tuple[int, int, int, int]]:
        return [piece for piece in self._pieces if first <= piece[0] < end]


class _SummingAttention(SplitAttention):
    """One add for each owner of a stretch."""

    _exchange: SplitExchange

    def __init__(self, exchange: SplitExchange, spans: Mapping[int, Sequence[Span]]) -> None:
        super().__init__(exchange, spans)
        self._sending: list[torch.Tensor] = []  # Kept alive while the other stream reads them.

    def return_gradient(self, gradient: torch.Tensor, first: int) -> None:
        exchange, width = self._exchange, gradient.numel() // len(gradient)
        rows: dict[int, int] = {}
        pieces = defaultdict(list)
        for start, stop, owner, row in self._pieces_in(first, first + len(gradient)):
            rows.setdefault(owner, row)  # Its other pieces here are the next rows of its part.
            pieces[owner].append(gradient[start - first : stop - first])
        adds = {owner: _joined(each).view(-1) for owner, each in pieces.items()}
        self._sending += adds.values()
        exchange.aside.wait_stream(exchange.streams.current_stream())
        with exchange.streams.stream(exchange.aside):
            exchange.cleared.collect(self._peers)
            for owner, values in adds.items():
                exchange.sums.add({owner: values}, rows[owner] * width)

    def collect_gradient(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        exchange = self._exchange
        with exchange.streams.stream(exchange.aside):
            exchange.sums.flush()
            for peer in self._peers:
                exchange.added.send(peer)
        exchange.streams.current_stream().wait_stream(exchange.aside)
        self._sending.clear()
        for peer in self._peers:
            exchange.added.receive(peer, "return the key gradients of a split sample")
        sums = exchange.sums.local[: shape.numel()]
        gradient = sums.to(dtype, copy=True).view(shape)
        sums.zero_()
        exchange.cleared.trade(self._peers)
        return gradient


def _joined(pieces: list[torch.Tensor]) -> torch.Tensor:
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)


def _pieces(spans: Mapping[int, Sequence[Span]]) -> Iterator[tuple[int, int, int, int]]:
    """Each span's start and stop in the sample, its owner, and its first row in the owner's part."""
    for owner, owned in spans.items():
        row = 0
        for start, stop in owned:
            yield start, stop, owner, row
            row += stop - start


class _Share(torch.autograd.Function):
    """Its empty result ties every stretch to this rank's keys, so that its backward runs after theirs."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, attention: SplitAttention) -> torch.Tensor:
        ctx.attention, ctx.shape, ctx.dtype = attention, own.shape, own.dtype
        return own.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.attention.collect_gradient(ctx.shape, ctx.dtype), None


class _Stretch(torch.autograd.Function):
    """The keys and values from `first` up to the end of one of this rank's spans."""

    @staticmethod
    def forward(
        ctx: Any, link: torch.Tensor, stretch: torch.Tensor, first: int, attention: SplitAttention
    ) -> torch.Tensor:
        ctx.first, ctx.attention = first, attention
        return stretch.view_as(stretch)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        ctx.attention.return_gradient(gradient, ctx.first)
        return gradient.new_empty(0), None, None, None
