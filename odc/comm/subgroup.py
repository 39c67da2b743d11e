"""A connection as some of its ranks see it, so that gather and accumulate can run among them alone."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from odc.comm.transport import Connection, Counters, Signals, Window


class Subgroup(Connection):
    """The ranks of `parent` whose entry in `colors` equals this rank's, numbered from 0 in their order.

    Windows, signals and counters are made on the parent, so every subgroup must make the same ones. A
    failure in any reaches all.
    """

    def __init__(self, parent: Connection, colors: Sequence[object]) -> None:
        super().__init__(parent.group.split(colors))
        self.description = parent.description
        self.ranks = [rank for rank, color in enumerate(colors) if color == colors[parent.group.rank]]
        """Each rank's number in the parent."""
        hosts = [parent.hosts[rank] for rank in self.ranks]
        self.hosts = [list(dict.fromkeys(hosts)).index(host) for host in hosts]
        self._parent = parent
        self._meetings = self.signals(2)  # A peer may reach the next barrier before this rank leaves one.

    def window(self, nbytes: int) -> Window:
        self.window_bytes += nbytes
        return _Window(self._parent.window(nbytes), self.ranks)

    def signals(self, depth: int = 1) -> Signals:
        return _Signals(self._parent.signals(depth), self.ranks)

    def counters(self, count: int) -> Counters:
        return _Counters(self._parent.counters(count), self.ranks)

    def can_add_to(self, owner: int) -> bool:
        return self._parent.can_add_to(self.ranks[owner])

    def barrier(self, awaited: str) -> None:
        self.anyone(False, awaited)

    def anyone(self, flag: bool, awaited: str) -> bool:
        """A barrier that also tells whether `flag` is set on any rank. It does not wait for a GPU."""
        self._meetings.send_all(self.group.peers, bytes([flag]))
        notes = self._meetings.receive_all(self.group.peers, awaited)
        return flag or any(note[0] for note in notes)

    def check(self) -> None:
        self._parent.check()

    def synchronize(self) -> None:
        self._parent.synchronize()

    def abort(self, reason: str) -> None:
        self._parent.abort(reason)

    def close(self) -> None:
        """The parent owns everything, and releases it."""

    def overlapping(self) -> AbstractContextManager[object]:
        return self._parent.overlapping()

    def lane(self, peer: int) -> AbstractContextManager[object]:
        return self._parent.lane(self.ranks[peer])


class _Window(Window):
    def __init__(self, whole: Window, ranks: list[int]) -> None:
        self._whole, self._ranks = whole, ranks
        self.local = whole.local

    def get(self, out: torch.Tensor, owner: int, offset: int) -> None:
        self._whole.get(out, self._ranks[owner], offset)

    def put(self, values: torch.Tensor, owner: int, offset: int) -> None:
        self._whole.put(values, self._ranks[owner], offset)

    def put_pieces(self, values: torch.Tensor, pieces: Sequence[tuple[int, int, int, int]]) -> None:
        self._whole.put_pieces(values, [(first, n, self._ranks[owner], at) for first, n, owner, at in pieces])

    def add(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        self._whole.add(values, self._ranks[owner], offset, scale)

    def add_integers(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        self._whole.add_integers(values, self._ranks[owner], offset, scale)


class _Signals(Signals):
    def __init__(self, whole: Signals, ranks: list[int]) -> None:
        self._whole, self._ranks = whole, ranks

    def send(self, peer: int, note: bytes = b"") -> None:
        self._whole.send(self._ranks[peer], note)

    def receive(self, peer: int, awaited: str) -> bytes:
        return self._whole.receive(self._ranks[peer], awaited)

    def send_all(self, peers: Sequence[int], note: bytes = b"") -> None:
        self._whole.send_all([self._ranks[peer] for peer in peers], note)

    def receive_all(self, peers: Sequence[int], awaited: str) -> list[bytes]:
        return self._whole.receive_all([self._ranks[peer] for peer in peers], awaited)

    def poll(self, timeout_s: float) -> list[int]:
        return [self._ranks.index(peer) for peer in self._whole.poll(timeout_s)]

    def landed(self, peers: Sequence[int]) -> list[int]:
        return [self._ranks.index(peer) for peer in self._whole.landed([self._ranks[p] for p in peers])]

    def peek(self, peer: int) -> list[bytes]:
        return self._whole.peek(self._ranks[peer])


class _Counters(Counters):
    def __init__(self, whole: Counters, ranks: list[int]) -> None:
        self._whole, self._ranks = whole, ranks

    def fetch_add(self, owner: int, index: int, amount: int) -> int:
        return self._whole.fetch_add(self._ranks[owner], index, amount)
