"""The exchange of keys and values between the ranks of a shared microbatch, while all others run on.

In each layer a rank puts into each peer's inbox the keys and values that the peer's spans attend to, and
signals it. Backward sends their gradients the opposite way, and the owner adds them up in the order of the
ranks. So a layer takes one message for each peer and pass, however many spans there are.

[Note: members meet at every layer]
The ranks of a shared microbatch must make the same exchanges in the same order, recomputation included, and
all ranks take their shared microbatches in one global order. Then nobody waits in a circle. Each signal says
which exchange it belongs to, so a rank that strays causes an error and not a wait.

An inbox has two slots, which a microbatch's exchanges use in turn. A rank that has a peer's signal for one
exchange knows that the peer has read the one before, whose slot is therefore free for the next.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from odc.comm import Connection, Window
from odc.comm.gather import aligned_offsets
from odc.errors import UsageError
from odc.kernels.attention import Kernel
from odc.kernels.fused.ops import kernels_for
from odc.kernels.recurrent import Convolution, Recurrent
from odc.schedule.routes import Route, TokenSpan, Trade, Transfer, route_of
from odc.schedule.states import States, convolve
from odc.schedule.stopwatch import Stopwatch

_NOTE = struct.Struct("qqq")
_UNRECEIVED = 3  # A microbatch's last exchange, its end, and the beginning of the next.
_AWAITED = "reach the same layer of a split sample"
_GROWTH = 1.5  # A window is freed only with its connection, so inboxes grow in large steps.


class _Phase(IntEnum):
    BEGIN, FORWARD, BACKWARD, SUM, END = range(5)


class _Tag(NamedTuple):
    """Which exchange a signal belongs to."""

    phase: int
    layer: int = 0
    row_bytes: int = 0

    def __str__(self) -> str:
        passes = (
            f"layer {self.layer}'s {name} ({self.row_bytes} bytes a token)"
            for name in ("forward", "backward")
        )
        return ("its beginning", *passes, "a sum by sample", "its end")[self.phase]


class KeyExchange:
    """Every rank's inbox and signals. Making it is collective."""

    def __init__(self, connection: Connection, stopwatch: Stopwatch) -> None:
        self._connection, self._stopwatch = connection, stopwatch
        self.group = connection.group
        self._signals = connection.signals(_UNRECEIVED)
        self._inboxes: Window | None = None
        self._slot_bytes = 0

    def reserve(self, nbytes: int) -> None:
        """Make room for exchanges in which a rank receives `nbytes`. Collective, between steps."""
        if nbytes > self._slot_bytes:
            self._slot_bytes = aligned_offsets([int(_GROWTH * nbytes)])[-1]
            self._inboxes = self._connection.window(2 * self._slot_bytes)

    @contextmanager
    def meeting(self, spans: Sequence[TokenSpan], peers: Sequence[int]) -> Iterator["Meeting"]:
        """For one microbatch. `peers` are the ranks that this one shares a sample with."""
        self._meet(peers, _Tag(_Phase.BEGIN))  # They have emptied their inboxes.
        yield (meeting := Meeting(self, spans, peers))
        meeting.has_ended = True
        self._signals.send_all(peers, _NOTE.pack(*_Tag(_Phase.END)))

    def trade(
        self, rows: torch.Tensor, trade: Trade, peers: Sequence[int], slot: int, tag: _Tag
    ) -> torch.Tensor:
        """Send `rows`, and return those that arrive. They stay in the inbox until the next trade."""
        row_bytes, start = rows.shape[1] * rows.itemsize, slot * self._slot_bytes
        if (
            max([trade.arriving, *(each.offset + each.rows for each in trade.messages)]) * row_bytes
            > self._slot_bytes
        ):
            raise UsageError(
                f"Layer {tag.layer} has {rows.shape[1]} keys and values a token in {rows.dtype}: more "
                "than the model's `keys_and_values_per_token` in its parameters' dtype."
            )
        assert self._inboxes is not None
        pieces, first, width = [], 0, rows.shape[1]
        for peer, count, offset in trade.messages:
            pieces.append((first, count * width, peer, start + offset * row_bytes))
            first += count * width
        self._connection.bytes_moved["key"] += first * rows.itemsize
        self._meet(
            peers, tag._replace(row_bytes=row_bytes), partial(self._inboxes.put_pieces, rows.view(-1), pieces)
        )
        arrived = self._inboxes.local[start : start + trade.arriving * row_bytes]
        return arrived.view(rows.dtype).view(trade.arriving, rows.shape[1])

    def columns_within(self, trade: Trade, dtype: torch.dtype) -> int:
        """How wide the rows of `trade` may be. All of its ranks find the same."""
        return self._slot_bytes // (max(trade.most, 1) * dtype.itemsize)

    def _meet(self, peers: Sequence[int], tag: _Tag, put: Callable[[], object] = bool) -> None:
        note = _NOTE.pack(*tag)
        with self._connection.overlapping():
            put()
            self._signals.send_all(peers, note)
        with self._stopwatch.paused():
            for peer, theirs in zip(peers, self._signals.receive_all(peers, _AWAITED), strict=True):
                if tag.phase == _Phase.BEGIN and _NOTE.unpack_from(theirs)[0] == _Phase.END:
                    # Nobody waits for an end, so the last one was still there.
                    theirs = self._signals.receive(peer, _AWAITED)
                if not theirs.startswith(note):
                    raise UsageError(
                        f"Ranks {self.group.rank} and {peer} share a microbatch, but the first has reached "
                        f"{tag} and the second {_Tag(*_NOTE.unpack_from(theirs))}. All ranks must run the "
                        "same forward and backward passes on every microbatch."
                    )


class Contexts:
    """Gives a microbatch's spans their contexts in each layer. Those are all on this rank."""

    def __init__(self, spans: Sequence[TokenSpan], rank: int) -> None:
        self.spans, self._rank = spans, rank
        self._routes: dict[int | None, Route] = {}
        self._states: States | None = None

    def attend(
        self, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """A layer's attention, for `Packed.attention`."""
        route = self._route(kernel.window, key.device)
        key, value = _WithContext.apply(key, value, self, route, kernel.layer or 0)
        # A view of a joint projection would keep the keys and values alive beside their copies.
        return kernel(query.contiguous(), key, value, route.queries, route.keys)

    def recur(self, kernel: Recurrent, *inputs: torch.Tensor) -> torch.Tensor:
        """A layer's convolution or recurrence, for `Packed.recurrence`."""

        def trader(rows: torch.Tensor, trade: Trade, is_backward: bool) -> torch.Tensor:
            tag = _Tag(_Phase.BACKWARD if is_backward else _Phase.FORWARD, kernel.layer)
            return self.trade_in_rounds(rows, trade, tag)

        if isinstance(kernel, Convolution):
            return convolve(kernel, inputs[0], self._route(kernel.window, inputs[0].device), trader)
        self._states = self._states or States(self.spans, self._rank, inputs[0].device)
        return self._states.run(kernel, inputs, trader)

    def _route(self, window: int | None, device: torch.device) -> Route:
        if window not in self._routes:
            self._routes[window] = route_of(self.spans, self._rank, window, device)
        return self._routes[window]

    def transfer(
        self, key: torch.Tensor, value: torch.Tensor, transfer: Transfer, tag: _Tag
    ) -> tuple[torch.Tensor, ...]:
        sum_rows = partial(kernels_for(key).sum_rows, key.contiguous(), value.contiguous())
        (outgoing,) = sum_rows(None, transfer.outgoing)
        return sum_rows(self.trade(outgoing, transfer.trade, tag), transfer.result)

    def trade(self, rows: torch.Tensor, trade: Trade, tag: _Tag) -> torch.Tensor:
        assert trade == Trade([], 0), "without peers, nothing leaves and nothing arrives"
        return rows

    def trade_in_rounds(self, rows: torch.Tensor, trade: Trade, tag: _Tag) -> torch.Tensor:
        """As `trade`, for rows of any width. Those that arrive are copied out of the inbox."""
        return self.trade(rows, trade, tag).clone()


class Meeting(Contexts):
    """This rank's exchanges in one shared microbatch, in which contexts may be on peers."""

    def __init__(self, exchange: KeyExchange, spans: Sequence[TokenSpan], peers: Sequence[int]) -> None:
        super().__init__(spans, exchange.group.rank)
        self._exchange, self._peers = exchange, peers
        self._trades = 0
        self.has_ended = False

    def add_up(self, values: torch.Tensor, trade: Trade) -> torch.Tensor:
        """The differentiable sum of a tensor over this rank and its peers. `trade` has a row for each."""
        return _AddUp.apply(values.flatten(), self, trade).view_as(values)

    def trade(self, rows: torch.Tensor, trade: Trade, tag: _Tag) -> torch.Tensor:
        if self.has_ended:
            raise UsageError(
                "A microbatch's forward and backward must run before the loop takes the next one."
            )
        self._trades += 1
        return self._exchange.trade(rows, trade, self._peers, self._trades % 2, tag)

    def trade_in_rounds(self, rows: torch.Tensor, trade: Trade, tag: _Tag) -> torch.Tensor:
        # Inboxes are sized for keys. A few wide rows usually fit too, or else go some columns at a time.
        width = self._exchange.columns_within(trade, rows.dtype)
        arrived = rows.new_empty(trade.arriving, rows.shape[1])
        for sent, received in zip(rows.split(width, 1), arrived.split(width, 1), strict=True):
            received.copy_(self.trade(sent.contiguous(), trade, tag))
        return arrived


class _WithContext(torch.autograd.Function):
    """From this rank's keys and values to those that its spans see. Both travel in one row a token."""

    @staticmethod
    def forward(
        ctx: Any, key: torch.Tensor, value: torch.Tensor, contexts: Contexts, route: Route, layer: int
    ) -> tuple[torch.Tensor, ...]:
        ctx.contexts, ctx.route, ctx.layer = contexts, route, layer
        return contexts.transfer(key, value, route.forward, _Tag(_Phase.FORWARD, layer))

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_key: torch.Tensor, grad_value: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        tag = _Tag(_Phase.BACKWARD, ctx.layer)
        return *ctx.contexts.transfer(grad_key, grad_value, ctx.route.backward, tag), None, None, None


class _AddUp(torch.autograd.Function):
    """Every rank's result takes the same from each peer, so its gradient is the same sum."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, meeting: Meeting, trade: Trade) -> torch.Tensor:
        ctx.meeting, ctx.trade = meeting, trade
        copies = values.repeat(len(trade.messages), 1)
        return values + meeting.trade_in_rounds(copies, trade, _Tag(_Phase.SUM)).sum(0)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _AddUp.apply(grad_output, ctx.meeting, ctx.trade), None, None
