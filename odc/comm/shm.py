"""The `shm` transport: every rank of a host maps every other's memory."""

import json
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from odc.comm.group import Group
from odc.comm.health import Health
from odc.comm.hostmem import Condition, host_identity, share
from odc.comm.transport import (
    NOTE_BYTES,
    TRANSPORTS,
    Connection,
    Counters,
    Signals,
    Transport,
    Window,
    check_span,
)
from odc.errors import UsageError

_MAILBOX_BYTES = 2**16


@TRANSPORTS.register("shm")
@dataclass(frozen=True)
class Shm(Transport):
    """Shared host memory, for CPU ranks on one host."""

    def connect(self, group: Group) -> Connection:
        if group.device.type != "cpu":
            raise UsageError(f"The transport 'shm' serves the CPU, not {group.device}. Use 'cuda-ipc'.")
        return ShmConnection(group)


def _share_locked(group: Group, health: Health, nbytes: int) -> tuple[list[np.ndarray], list[Condition]]:
    """As `share`, with a lock for each part. Taking one has a deadline, since its holder may die."""

    def lock(owner: int, part: np.ndarray) -> Condition:
        return Condition(part[: Condition.NBYTES], partial(health.wait, owner, "have its memory unlocked"))

    parts = share(group, mmap.PAGESIZE + nbytes, lambda mine: lock(group.rank, mine).create())
    return [part[mmap.PAGESIZE :] for part in parts], [lock(*each) for each in enumerate(parts)]


class ShmWindow(Window):
    def __init__(self, group: Group, health: Health, nbytes: int) -> None:
        parts, self._locks = _share_locked(group, health, nbytes)
        self._parts = [torch.from_numpy(part) for part in parts]
        self.local = self._parts[group.rank]

    def get(self, out: torch.Tensor, owner: int, offset: int) -> None:
        out.view(-1).view(torch.uint8).copy_(self._bytes(out, owner, offset))

    def put(self, values: torch.Tensor, owner: int, offset: int) -> None:
        self._bytes(values, owner, offset).copy_(values.view(-1).view(torch.uint8))

    def add(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        sums = self._bytes(values, owner, offset, itemsize=4).view(torch.float32)
        with self._locks[owner]:
            sums.add_(values.view(-1), alpha=scale)

    def add_integers(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        sums = self._bytes(values, owner, offset, itemsize=8).view(torch.int64)
        if values.is_floating_point():
            values = (values.float() * scale).long()
        with self._locks[owner]:
            sums.add_(values.view(-1))

    def _bytes(self, tensor: torch.Tensor, owner: int, offset: int, itemsize: int = 0) -> torch.Tensor:
        check_span(tensor, offset, len(self._parts[owner]), itemsize)
        return self._parts[owner][offset : offset + tensor.numel() * (itemsize or tensor.itemsize)]


class ShmSignals(Signals):
    """The receiver owns, for each sender, a count of signals and a ring of notes.

    A layer takes dozens of signals, so this is written on plain memory views, which cost least.
    """

    def __init__(self, group: Group, health: Health, depth: int) -> None:
        self._rank = group.rank
        self._health = health
        self._depth = depth
        parts, self._locks = _share_locked(group, health, group.size * (8 + depth * NOTE_BYTES))
        self._counts = [part.data[: 8 * group.size].cast("q") for part in parts]
        self._notes = [part.data[8 * group.size :] for part in parts]
        self._received = [0] * group.size

    def send(self, peer: int, note: bytes = b"") -> None:
        self.send_all((peer,), note)

    def receive(self, peer: int, awaited: str) -> bytes:
        return self.receive_all((peer,), awaited)[0]

    def send_all(self, peers: Sequence[int], note: bytes = b"") -> None:
        rank, note = self._rank, note.ljust(NOTE_BYTES, b"\0")
        for peer in peers:
            lock, counts = self._locks[peer], self._counts[peer]
            with lock:
                self._notes[peer][self._place(rank, counts[rank])] = note
                counts[rank] += 1
                lock.notify()

    def receive_all(self, peers: Sequence[int], awaited: str) -> list[bytes]:
        counts, received, ring = self._counts[self._rank], self._received, self._notes[self._rank]
        with self._locks[self._rank]:
            missing = [peer for peer in peers if counts[peer] <= received[peer]]
        for peer in missing:
            self._await(peer, awaited)
        notes = []
        for peer in peers:
            notes.append(bytes(ring[self._place(peer, received[peer])]))
            received[peer] += 1
        return notes

    def poll(self, timeout_s: float, unless: Callable[[], bool] = bool) -> list[int]:
        """It does not sleep if `unless()` is true. Whoever makes that true calls `wake` next."""
        return self._pending(timeout_s, None, unless)

    def landed(self, peers: Sequence[int]) -> list[int]:
        return list(peers)

    def peek(self, peer: int) -> list[bytes]:
        with self._locks[self._rank]:
            numbers = range(self._received[peer], self._counts[self._rank][peer])
            return [bytes(self._notes[self._rank][self._place(peer, number)]) for number in numbers]

    def wake(self) -> None:
        with self._locks[self._rank]:
            self._locks[self._rank].notify()

    def _await(self, peer: int, awaited: str) -> None:
        self._health.wait(peer, awaited, lambda timeout_s: peer in self._pending(timeout_s, peer))

    def _place(self, sender: int, number: int) -> slice:
        start = (sender * self._depth + number % self._depth) * NOTE_BYTES
        return slice(start, start + NOTE_BYTES)

    def _pending(self, timeout_s: float, wanted: int | None, unless: Callable[[], bool] = bool) -> list[int]:
        """Peers with unreceived signals, after one sleep if `wanted` (or, for None, anyone) has none."""
        lock, counts = self._locks[self._rank], self._counts[self._rank]
        with lock:
            peers = [peer for peer, received in enumerate(self._received) if counts[peer] > received]
            if timeout_s == 0 or (peers if wanted is None else wanted in peers) or unless():
                return peers
            lock.enlist()
        lock.sleep(timeout_s)
        return self._pending(0, wanted)


class ShmCounters(Counters):
    def __init__(self, group: Group, health: Health, count: int) -> None:
        parts, self._locks = _share_locked(group, health, 8 * count)
        self._values = [part.view(np.int64) for part in parts]

    def fetch_add(self, owner: int, index: int, amount: int) -> int:
        with self._locks[owner]:
            before = int(self._values[owner][index])
            self._values[owner][index] = before + amount
        return before


class Mailboxes:
    """An all-gather of short messages between hosts' threads, which no GPU or socket takes part in.

    A rank writes to its two boxes in turn. A peer's signal for one message shows that it has read the last.
    """

    def __init__(self, group: Group, health: Health) -> None:
        self._group, self._turn = group, 0
        self._boxes = [part.reshape(2, -1) for part in share(group, 2 * _MAILBOX_BYTES)]
        self._posted = ShmSignals(group, health, 2)

    def exchange(self, message: bytes) -> list[bytes]:
        group, self._turn = self._group, 1 - self._turn
        lengths = [len(message)] * group.size
        self._boxes[group.rank][self._turn].data[: len(message)] = message[:_MAILBOX_BYTES]
        self._posted.send_all(group.peers, len(message).to_bytes(8, "little"))
        notes = self._posted.receive_all(group.peers, "report on the step")
        for peer, note in zip(group.peers, notes, strict=True):
            lengths[peer] = int.from_bytes(note, "little")
        if max(lengths) > _MAILBOX_BYTES:
            return group.exchange_bytes(message)
        return [box[self._turn, :length].tobytes() for box, length in zip(self._boxes, lengths, strict=True)]


class ShmConnection(Connection):
    description = "shm"

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        if len(set(hosts := group.exchange(host_identity()))) > 1:
            stranger = next(rank for rank, host in enumerate(hosts) if host != hosts[0])
            raise UsageError(
                f"Ranks 0 and {stranger} are on different hosts, or in different containers, and cannot "
                "map each other's memory. Use the transport 'auto'."
            )
        self.health = Health(group)
        self._meetings, self._mailboxes = self.signals(), Mailboxes(group, self.health)

    def window(self, nbytes: int) -> Window:
        self.window_bytes += nbytes
        return ShmWindow(self.group, self.health, nbytes)

    def signals(self, depth: int = 1) -> Signals:
        return ShmSignals(self.group, self.health, depth)

    def counters(self, count: int) -> Counters:
        return ShmCounters(self.group, self.health, count)

    def can_add_to(self, owner: int) -> bool:
        return True

    def barrier(self, awaited: str) -> None:
        self._meetings.send_all(self.group.peers)
        self._meetings.receive_all(self.group.peers, awaited)

    def exchange(self, value: Any) -> list[Any]:
        return list(map(json.loads, self._mailboxes.exchange(json.dumps(value).encode())))

    def check(self) -> None:
        self.health.check()

    def synchronize(self) -> None:
        self.check()

    def abort(self, reason: str) -> None:
        self.health.abort(reason)

    def close(self) -> None:
        # No meeting is needed: a peer's mappings keep this rank's memory alive.
        self.health.close()
