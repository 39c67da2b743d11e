"""Gets and puts between hosts, in chunks, through a bounded buffer.

A rank's buffer has SLOTS slots for its own transfers, each carrying one chunk at a time. A window is
reached in one of two ways:

- Direct: the backend moves a chunk between a slot and the window itself.
- Relayed: the window's owner moves it, between that slot and one of SLOTS more slots of its own, which
  it copies to or from the window. Both buffers are then host memory, pinned if the windows are on GPUs.

The caller waits until its stream is idle, and then until the last chunk has landed. So no stream ever
waits for the network, which keeps [Note: no wait ahead of its signal].
"""

import struct
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial

import torch

from odc.comm.net.backend import Backend, Job
from odc.comm.net.mesh import Mesh, Reply
from odc.comm.net.pump import Pump
from odc.comm.net.streams import Streams
from odc.comm.transport import Connection

SLOTS = 4
_REQUEST = struct.Struct("<?qqq")  # is a get, offset in the window, bytes, offset in the caller's buffer
_STOP_TIMEOUT_S, _BRIEF_STOP_S = 10.0, 1.0

Move = Callable[[bool, int, int, int, int], Job]
"""Moves one chunk between a slot and a window: is a get, owner, offset in the window, bytes, slot."""


class Transfers:
    """Takes over `backend`. `near` serves the ranks whose memory this one maps. Collective."""

    def __init__(
        self, backend: Backend, mesh: Mesh, near: Connection, streams: Streams, chunk_bytes: int
    ) -> None:
        self._backend = backend
        self._mesh = mesh
        self._streams = streams
        self._chunk_bytes = chunk_bytes
        self._own_slots = [chunk_bytes * slot for slot in range(SLOTS)]
        self._relay_slots = [chunk_bytes * slot for slot in range(SLOTS, 2 * SLOTS)]
        self._pinned = ExitStack()
        if backend.direct:
            self._buffer = backend.expose(near.window(SLOTS * chunk_bytes).local)
        else:
            self._buffer = backend.allocate(2 * SLOTS * chunk_bytes)
            self._pinned.enter_context(streams.pinned(self._buffer.local))
        rank = near.group.members[near.group.rank]
        self._pump = Pump(backend.progress, partial(_fail, mesh, rank), streams.lane())

    def offer(self, memory: torch.Tensor) -> Move:
        """Let peers reach `memory`, and return the way to reach theirs. Collective."""
        if self._backend.direct:
            region = self._backend.expose(memory)

            def move(is_get: bool, owner: int, offset: int, nbytes: int, slot: int) -> Job:
                return (region.read if is_get else region.write)(self._slot(slot, nbytes), owner, offset)

            return move
        return partial(self._ask, self._mesh.channel(partial(self._on_request, memory)))

    def run(self, move: Move, is_get: bool, data: torch.Tensor, owner: int, offset: int) -> None:
        """Move the bytes `data` from or to `offset` in the owner's window, and wait for it."""
        self._streams.drain()
        awaited = "serve a read" if is_get else "take a write"
        under_way: deque[Future[bytes]] = deque()
        for start in range(0, len(data), self._chunk_bytes):
            # Twice as many as fit, so that no slot waits for this thread to wake.
            if len(under_way) == 2 * SLOTS:
                self._mesh.result(owner, awaited, under_way.popleft())
            chunk = data[start : start + self._chunk_bytes]
            under_way.append(self._pump.submit(self._carry(move, is_get, chunk, owner, offset + start)))
        for done in under_way:
            self._mesh.result(owner, awaited, done)

    def leave(self) -> Future[bytes]:
        """Once no peer will ask for anything more."""
        self._pinned.close()
        return self._pump.submit(self._backend.leave())

    def close(self) -> None:
        # After a failure the pump may be stuck for good, as in MPI's Flush across a cut link.
        if self._pump.stop(_BRIEF_STOP_S if self._mesh.has_failed else _STOP_TIMEOUT_S):
            self._pinned.close()
            self._backend.close()

    def _carry(self, move: Move, is_get: bool, chunk: torch.Tensor, owner: int, offset: int) -> Job:
        slot = yield from _take(self._own_slots)
        staged = self._slot(slot, len(chunk))
        if not is_get:
            yield from self._streams.copy(staged, chunk)
        yield from move(is_get, owner, offset, len(chunk), slot)
        if is_get:
            yield from self._streams.copy(chunk, staged)
        self._own_slots.append(slot)

    def _ask(self, channel: int, is_get: bool, owner: int, offset: int, nbytes: int, slot: int) -> Job:
        answer = self._mesh.call(owner, channel, _REQUEST.pack(is_get, offset, nbytes, slot))
        while not answer.done():
            yield

    def _on_request(self, memory: torch.Tensor, peer: int, request: bytes, reply: Reply) -> None:
        self._pump.submit(self._relay(memory, peer, request, reply))

    def _relay(self, memory: torch.Tensor, peer: int, request: bytes, reply: Reply) -> Job:
        is_get, offset, nbytes, their_slot = _REQUEST.unpack(request)
        slot = yield from _take(self._relay_slots)
        staged, piece = self._slot(slot, nbytes), memory[offset : offset + nbytes]
        if is_get:
            yield from self._streams.copy(staged, piece)
            yield from self._buffer.write(staged, peer, their_slot)
        else:
            yield from self._buffer.read(staged, peer, their_slot)
            yield from self._streams.copy(piece, staged)
        self._relay_slots.append(slot)
        reply(b"")

    def _slot(self, slot: int, nbytes: int) -> torch.Tensor:
        return self._buffer.local[slot : slot + nbytes]


def _fail(mesh: Mesh, rank: int, error: Exception) -> None:
    mesh.abort(f"A transfer of rank {rank} failed: {error}")


def _take(slots: list[int]) -> Generator[None, None, int]:
    while not slots:
        yield
    return slots.pop()
