"""The reduction daemon: senders put into bounded inboxes, and a thread of the owner adds them up.

Each owner keeps an inbox of two slots for each peer. A sender puts into the next slot and signals
`filled`; the daemon adds the slot to the sums and signals `freed`, which the sender receives before
it uses that slot again. On a GPU the daemon only queues this work. Senders whose puts have already run
share a lane and its calls. Any other gets a lane of its own, so that it holds up nobody.

A stream that waits delays the start of every kernel on its GPU. So a lazy piece stays in its inbox until it
has landed, which keeps its sender's host within two pieces of its GPU. The last pieces of a backward pass are
served at once, so that the host keeps that lead for what follows. docs/protocol.md has the whole exchange.

Handing the GIL to the daemon and back costs the training thread far more than the daemon's work would. So
while the training thread calls `serve` often, it empties the inboxes itself, and the daemon sleeps.
"""

import math
import struct
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch

from odc.comm.accumulate import ACCUMULATORS, Accumulator, Sums
from odc.comm.gather import ALIGNMENT
from odc.comm.transport import Connection, check_range, check_span
from odc.errors import CommError, UsageError
from odc.limits import MAX_BUFFER_BYTES, check_limit

SLOTS = 2
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)
_NOTE = struct.Struct("?Bqqd")  # whether it is lazy, dtype, start, count, scale
_IDLE_POLL_S, _LANDING_POLL_S = 0.1, 0.0005
_ATTENDED_S = 0.012
"""How long the daemon sleeps after a `serve`: more than a host takes to queue a layer's pass."""


@ACCUMULATORS.register("daemon")
@dataclass(frozen=True)
class Daemon(Accumulator):
    """The owner's daemon adds what peers put into its inboxes. It works over every transport."""

    slot_bytes: int | None = None
    """By default one usual add in bf16, so that a rank's inboxes total about one layer in fp32."""

    def __post_init__(self) -> None:
        if self.slot_bytes is not None and self.slot_bytes <= 0:
            raise UsageError(f"The daemon's slot_bytes must be positive, not {self.slot_bytes}.")
        check_limit("comm.accumulate.slot_bytes", self.slot_bytes, MAX_BUFFER_BYTES)

    def open(
        self, connection: Connection, numel: int, usual_numel: int, dtype: torch.dtype = torch.float32
    ) -> Sums:
        # The floor keeps a model of tiny layers from sending its large ones in crumbs.
        slot_bytes = self.slot_bytes or min(max(2 * usual_numel, 2**16), 2**28)
        return DaemonSums(connection, numel, -(-slot_bytes // ALIGNMENT) * ALIGNMENT, dtype)


class DaemonSums(Sums):
    def __init__(self, connection: Connection, numel: int, slot_bytes: int, dtype: torch.dtype) -> None:
        super().__init__(connection, numel, dtype)
        self._numels, slot_sizes = zip(*self._group.exchange([numel, slot_bytes]), strict=True)
        self._slot_bytes = max(slot_sizes)
        self._inboxes = connection.window(len(self._group.peers) * SLOTS * self._slot_bytes)
        self._arrived = [self._inboxes.local.view(dtype) for dtype in _DTYPES]
        self._filled = connection.signals(SLOTS)
        self._freed = connection.signals()
        self._sent, self._in_flight, self._served = (dict.fromkeys(self._group.peers, 0) for _ in range(3))
        self._serving, self._recalled = threading.Lock(), threading.Event()
        self._attended_until, self._closing = 0.0, False
        self._has_just_added, self._sent_at = False, time.monotonic()
        self._thread = threading.Thread(target=self._run_daemon, name="odc-daemon", daemon=True)
        self._thread.start()

    def add(self, values: Mapping[int, torch.Tensor], start: int = 0, scale: float = 1.0) -> None:
        remote = {owner: tensor for owner, tensor in values.items() if owner != self._group.rank}
        itemsize = self.local.itemsize
        for owner, tensor in remote.items():
            check_span(tensor, itemsize * start, itemsize * self._numels[owner], itemsize)
        self._attend(is_adding=True)
        pieces = [self._pieces(owner, tensor, start) for owner, tensor in remote.items()]
        # Piece by piece round the owners, so that each has time to free a slot.
        with self._connection.overlapping():
            for piece, owner, first in filter(None, chain.from_iterable(zip_longest(*pieces))):
                self._send(piece.view(-1), {owner: 0}, piece.numel(), first, scale, math.inf)
        if self._group.rank in values:
            self._add(values[self._group.rank], self._group.rank, start, scale)

    def scatter(self, rows: torch.Tensor, start: int = 0, scale: float = 1.0) -> None:
        self._scatter(rows, start, scale, math.inf)

    def scatter_lazily(
        self, rows: torch.Tensor, start: int = 0, scale: float = 1.0, least_gap_s: float = 0.0
    ) -> None:
        """Unless it takes several pieces, between which the GPU would have nothing to compute."""
        is_one_piece = rows.shape[1] * rows.itemsize <= self._slot_bytes
        self._scatter(rows, start, scale, least_gap_s if is_one_piece else math.inf)

    def serve(self) -> None:
        self._attend(is_adding=False)

    def flush(self) -> None:
        self._recall_daemon()
        while owners := [owner for owner, count in self._in_flight.items() if count]:
            self._reclaim(owners)

    def close(self) -> None:
        self._closing = True
        self._recall_daemon()
        self._thread.join(self._group.timeout_s)

    def _scatter(self, rows: torch.Tensor, start: int, scale: float, least_gap_s: float) -> None:
        """As `add`, but every owner gets the same note, so that all are served by the same few calls."""
        (size, numel), (stride, spacing), itemsize = rows.shape, rows.stride(), self.local.itemsize
        if spacing != 1 or size != self._group.size or not numel:
            super().scatter(rows, start, scale)
            return
        check_range(itemsize * start, itemsize * (start + numel), itemsize * min(self._numels))
        self._attend(is_adding=True)
        flat, step = rows.as_strided(((size - 1) * stride + numel,), (1,)), self._slot_bytes // rows.itemsize
        with self._connection.overlapping():
            for done in range(0, numel, step) if size > 1 else ():
                firsts = {owner: owner * stride + done for owner in self._group.peers}
                self._send(flat, firsts, min(step, numel - done), start + done, scale, least_gap_s)
        self._add(rows[self._group.rank], self._group.rank, start, scale)

    def _attend(self, is_adding: bool) -> None:
        """Once a layer: a gather between two reduces leaves pieces to pile up, and be served together."""
        self._attended_until = time.monotonic() + _ATTENDED_S
        is_due, self._has_just_added = is_adding or not self._has_just_added, is_adding
        if is_due and self._serving.acquire(blocking=False):
            try:
                if self._empty_inboxes(0) == SLOTS:  # Its sender may be waiting.
                    self._recall_daemon()
            finally:
                self._serving.release()

    def _pieces(self, owner: int, tensor: torch.Tensor, start: int) -> list[tuple[torch.Tensor, int, int]]:
        step, numel = self._slot_bytes // tensor.itemsize, tensor.numel()
        pieces = tensor.split(step) if numel > step else [tensor] * (numel > 0)
        return [(piece, owner, start + number * step) for number, piece in enumerate(pieces)]

    def _send(
        self,
        values: torch.Tensor,
        firsts: dict[int, int],
        count: int,
        start: int,
        scale: float,
        least_gap_s: float,
    ) -> None:
        """Send each owner in `firsts` the `count` numbers of `values` that begin there."""
        rank, sent, in_flight = self._group.rank, self._sent, self._in_flight
        if full := [owner for owner in firsts if in_flight[owner] == SLOTS]:
            self._reclaim(full)
        # After that wait, lazy pieces follow each other at the GPU's pace.
        last_sent_at, self._sent_at = self._sent_at, time.monotonic()
        is_lazy = self._sent_at - last_sent_at >= least_gap_s
        pieces = [
            (first, count, owner, self._slot(owner, rank, sent[owner])) for owner, first in firsts.items()
        ]
        self._inboxes.put_pieces(values, pieces)
        self._filled.send_all(
            list(firsts), _NOTE.pack(is_lazy, _DTYPES.index(values.dtype), start, count, scale)
        )
        for owner in firsts:
            sent[owner] += 1
            in_flight[owner] += 1

    def _reclaim(self, owners: list[int]) -> None:
        if not set(owners).issubset(self._freed.poll(0)):
            self._recall_daemon()  # An owner may be waiting for this rank in just the same way.
        self._freed.receive_all(owners, "empty its inbox")
        for owner in owners:
            self._in_flight[owner] -= 1

    def _slot(self, owner: int, sender: int, sequence: int) -> int:
        inbox = (sender - owner - 1) % self._group.size
        return (inbox * SLOTS + sequence % SLOTS) * self._slot_bytes

    def _recall_daemon(self) -> None:
        self._attended_until = 0.0
        self._recalled.set()

    def _run_daemon(self) -> None:
        left = 0
        try:
            while not self._closing:
                if left < SLOTS and (nap_s := self._attended_until - time.monotonic()) > 0:
                    self._recalled.wait(nap_s)
                    self._recalled.clear()
                else:
                    with self._serving:
                        left = self._empty_inboxes(_IDLE_POLL_S)
                    if left:
                        time.sleep(_LANDING_POLL_S)
        except CommError as error:
            self._connection.abort(str(error))
        except Exception as error:
            rank = self._group.members[self._group.rank]
            self._connection.abort(f"The daemon of rank {rank} failed: {error!r}")

    def _empty_inboxes(self, timeout_s: float) -> int:
        """Returns the most lazy pieces that it has left in any inbox."""
        for wait_s in (timeout_s, *[0] * (SLOTS - 1)):
            senders, left = self._filled.poll(wait_s), []
            if landed := senders and self._filled.landed(senders):
                self._empty(landed, self._group.rank)
            for sender in senders:
                if sender not in landed:
                    if (notes := self._filled.peek(sender)) and all(note[0] for note in notes):
                        left.append(len(notes))
                    else:
                        self._empty([sender], sender)
            if len(left) == len(senders):
                break
        return max(left, default=0)

    def _empty(self, senders: list[int], lane: int) -> None:
        """Add up the next slot of each sender, and free it."""
        rank = self._group.rank
        with self._connection.lane(lane):
            for sender, note in zip(
                senders, self._filled.receive_all(senders, "send a gradient"), strict=True
            ):
                _, code, start, count, scale = _NOTE.unpack(note)
                first = self._slot(rank, sender, self._served[sender]) // _DTYPES[code].itemsize
                self._add(self._arrived[code][first : first + count], rank, start, scale)
                self._served[sender] += 1
            self._freed.send_all(senders)
