"""Small messages between hosts, and the deadlines and failures that they announce.

They travel on plain TCP whatever carries the data. Neither backend can sleep until a message comes, nor
tell an idle rank that a peer has died; a socket does both.
"""

import contextlib
import itertools
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from odc.comm.group import Group
from odc.comm.health import CHECK_INTERVAL_S, Health, Wait
from odc.comm.net.sockets import connect_all
from odc.errors import CommError

Reply = Callable[[bytes], None]
Handler = Callable[[int, bytes, Reply], None]
"""Takes the sender, the message and a way to answer a `call`. It must not wait: all share one thread."""

_HEADER = struct.Struct("<IQH")  # channel, ticket, length
_REPLY, _FAILED, _LEAVING = range(3)
_REASON_BYTES = 2000


class Mesh:
    """Ordered messages to and from `peers`. Failures flow both ways between them and this host's `health`."""

    def __init__(self, group: Group, peers: Sequence[int], address: str, health: Health) -> None:
        self._group = group
        self._health = health
        self._sockets = connect_all(group, peers, address)
        self._sending = {peer: threading.Lock() for peer in peers}
        self._handlers: dict[int, Handler] = {}
        self._tickets = itertools.count(1)
        self._calls: dict[int, Future[bytes]] = {}
        self._leaving: dict[int, threading.Event] = {peer: threading.Event() for peer in [*peers, group.rank]}
        self.has_failed = False
        self._closed = False
        self._bell, self._ringer = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="odc-mesh", daemon=True)
        self._thread.start()

    def channel(self, handler: Handler) -> int:
        """A new channel, whose messages go to `handler`. Collective."""
        channel = _LEAVING + 1 + len(self._handlers)
        with self._group.together():
            self._handlers[channel] = handler
        return channel

    def send(self, peer: int, channel: int, message: bytes, ticket: int = 0) -> None:
        # A broken socket is reported by its reader, once it has read the peer's last words.
        with self._sending[peer], contextlib.suppress(OSError):
            self._sockets[peer].sendall(_HEADER.pack(channel, ticket, len(message)) + message)

    def call(self, peer: int, channel: int, message: bytes) -> Future[bytes]:
        """Send a message that its handler answers."""
        ticket = next(self._tickets)
        self._calls[ticket] = answer = Future[bytes]()
        self.send(peer, channel, message, ticket)
        return answer

    def wait(self, peer: int, awaited: str, attempt: Callable[[float], bool], served: bool = False) -> None:
        """Repeat `attempt`, which may sleep for the seconds it is given, until it succeeds.

        `served` is for what the peer's threads do, which they go on doing while it waits to leave.
        """
        group = self._group
        deadline = time.monotonic() + (group.timeout_s if served else group.patience_s)
        while not attempt(CHECK_INTERVAL_S):
            if self._closed:
                raise CommError(f"Rank {group.members[group.rank]} has closed its connection.")
            wait, failure = Wait(group, peer, awaited), self._health.failure()
            if not failure and not served and self._leaving[peer].is_set():
                failure = wait.closed()
            if not failure and time.monotonic() > deadline:
                failure = wait.too_long(served)
            if failure:
                if attempt(0):
                    return
                self.abort(failure)
                raise wait.ended_by(failure)

    def result(self, peer: int, awaited: str, future: Future[bytes]) -> bytes:
        """Wait for something that `peer`'s threads serve."""
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        self.wait(peer, awaited, done.wait, served=True)
        return future.result()

    def abort(self, reason: str) -> None:
        self._health.abort(reason)
        if not self.has_failed:
            self.has_failed = True
            for peer in self._sockets:
                self.send(peer, _FAILED, reason.encode()[:_REASON_BYTES])

    def leave(self, timeout_s: float) -> bool:
        """Say that this rank will ask for nothing more. Returns whether all peers said the same in time."""
        if failure := self._health.failure():
            self.abort(failure)
            return False
        self._leaving[self._group.rank].set()
        for peer in self._sockets:
            self.send(peer, _LEAVING, b"")
        deadline = time.monotonic() + timeout_s
        for peer in self._sockets:
            while not self._leaving[peer].wait(CHECK_INTERVAL_S):
                if self._health.failure() or time.monotonic() > deadline:
                    return False
        return True

    def close(self) -> None:
        self._closed = True
        self._ringer.close()
        self._thread.join(self._group.timeout_s)
        self._handlers.clear()  # They refer back to this mesh, and would keep windows until a collection.
        for each in (self._bell, *self._sockets.values()):
            each.close()

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            for peer, each in self._sockets.items():
                selector.register(each, selectors.EVENT_READ, (peer, bytearray()))
            next_check = 0.0
            while not self._closed:
                for key, _ in selector.select(CHECK_INTERVAL_S):
                    try:
                        if key.data and not self._read(*key.data):
                            selector.unregister(key.fileobj)
                    except Exception as error:
                        self.abort(f"Rank {self._group.members[self._group.rank]} failed to serve: {error!r}")
                if time.monotonic() > next_check:
                    next_check = time.monotonic() + CHECK_INTERVAL_S
                    if failure := self._health.failure():
                        self.abort(failure)

    def _read(self, peer: int, unread: bytearray) -> bool:
        """Handle what has come from `peer`. Returns whether more may."""
        fate = "has died"
        try:
            data = self._sockets[peer].recv(2**16)
        except OSError as error:
            data = b""
            if not isinstance(error, ConnectionError):
                fate = f"is cut off from rank {self._group.members[self._group.rank]}"
        if not data and not (self._leaving[peer].is_set() and self._leaving[self._group.rank].is_set()):
            self.abort(f"Rank {self._group.members[peer]} {fate}.")
        unread += data
        while len(unread) >= _HEADER.size:
            channel, ticket, length = _HEADER.unpack_from(unread)
            if len(unread) < (end := _HEADER.size + length):
                break
            message = bytes(unread[_HEADER.size : end])
            del unread[:end]
            self._handle(peer, channel, ticket, message)
        return bool(data)

    def _handle(self, peer: int, channel: int, ticket: int, message: bytes) -> None:
        if channel == _REPLY:
            self._calls.pop(ticket).set_result(message)
        elif channel == _FAILED:
            # Passed on, so that no peer sees this rank go before it has heard why.
            self.abort(message.decode(errors="replace"))
        elif channel == _LEAVING:
            self._leaving[peer].set()
        else:
            self._handlers[channel](peer, message, lambda answer: self.send(peer, _REPLY, answer, ticket))
