"""What a transport provides: windows of memory, signals and counters.

[Note: ordering]
`get`, `put`, `add`, `send` and `receive` take effect in the order in which they are issued: a
thread's order on the CPU, the current stream's order on a GPU, where they return before they have
run. Between ranks only signals give order: all that a rank issued before `send` is complete and
visible before anything that its peer issues after the matching `receive`.

[Note: no wait ahead of its signal]
`receive` holds the calling thread until the peer has *issued* the matching `send`, and only then
makes the stream wait for it to *run*. So whatever a stream waits for is already queued on some GPU,
and needs no further help from any host. That matters because `cudaFree` and lazy kernel loading
wait for all of a process's streams while blocking launches from its other threads: two ranks whose
streams each waited for a launch by the other's daemon would stop for good.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from odc.comm.group import Group
from odc.errors import UsageError
from odc.registry import Registry

NOTE_BYTES = 32
"""The most that a signal can carry."""


class Window(ABC):
    """Memory that each rank owns a part of, zeroed at first. The owner's code takes no part in access.

    Offsets count bytes. Tensors are contiguous, of any dtype, and on the group's device.
    """

    local: torch.Tensor
    """This rank's part, as bytes. It stays valid after the connection has closed."""

    @abstractmethod
    def get(self, out: torch.Tensor, owner: int, offset: int) -> None:
        """Fill `out` from the owner's part."""

    def get_rows(self, out: torch.Tensor, owners: Sequence[int], offset: int) -> None:
        """Fill row r of `out` from the part of each rank r in `owners`, in any order."""
        rows = out.unbind()
        for owner in owners:
            self.get(rows[owner], owner, offset)

    @abstractmethod
    def put(self, values: torch.Tensor, owner: int, offset: int) -> None:
        """Overwrite a piece of the owner's part."""

    def put_pieces(self, values: torch.Tensor, pieces: Sequence[tuple[int, int, int, int]]) -> None:
        """For each (first, count, owner, offset), put that many numbers of the flat `values`."""
        for first, count, owner, offset in pieces:
            self.put(values[first : first + count], owner, offset)

    @abstractmethod
    def add(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        """Add `scale * values` to fp32 numbers in the owner's part, safely against other adds.

        The owner may always be this rank, and a peer if `Connection.can_add_to` says so.
        """

    def add_integers(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        """Like `add`, to int64 numbers. Floats are scaled and cut towards zero; int64 ignores `scale`."""
        raise UsageError("This transport has no integer sums, which deterministic training needs.")


class Signals(ABC):
    """A first-in, first-out queue of signals from every rank to every other. See [Note: ordering]."""

    @abstractmethod
    def send(self, peer: int, note: bytes = b"") -> None:
        """Signal `peer`, without waiting. The caller keeps at most `depth` notes unreceived."""

    @abstractmethod
    def receive(self, peer: int, awaited: str) -> bytes:
        """Wait for `peer`'s next signal, and return its note, padded with zeros to NOTE_BYTES.

        Raises CommError at the deadline or if a rank fails. `awaited` completes "waiting for rank 3 to".
        """

    @abstractmethod
    def poll(self, timeout_s: float) -> list[int]:
        """The peers from which `receive` would return at once; sleeps up to `timeout_s` for the first."""

    def send_all(self, peers: Sequence[int], note: bytes = b"") -> None:
        """`send` to each. Like the other methods for several peers, it lets a transport batch its calls."""
        for peer in peers:
            self.send(peer, note)

    def receive_all(self, peers: Sequence[int], awaited: str) -> list[bytes]:
        """`receive` from each."""
        return [self.receive(peer, awaited) for peer in peers]

    def landed(self, peers: Sequence[int]) -> list[int]:
        """Those of `poll`'s peers whose next signal has already run, so that no stream would wait for it.

        It lets the daemon serve several peers with one call. Any may be left out, unless `peek` gives notes.
        """
        return []

    def peek(self, peer: int) -> list[bytes]:
        """The notes of `peer`'s unreceived signals, by which the daemon may leave them until they land.

        It gives none, unless `landed` is sure to name every peer whose signal has run.
        """
        return []


class Counters(ABC):
    """Integers on every rank, zero at first. They are updated at once, whatever a GPU has queued."""

    @abstractmethod
    def fetch_add(self, owner: int, index: int, amount: int) -> int:
        """Add `amount` atomically, and return the value from before."""


class Connection(ABC):
    """One rank's end of an open transport. Making windows, signals and counters is collective."""

    description: str
    """What carries the data, for logs."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.hosts = [0] * group.size
        """Each rank's host, numbered in order of first appearance."""
        self.window_bytes = 0
        """What this rank's windows take up on its device, which PyTorch's memory statistics leave out."""

    @cached_property
    def bytes_moved(self) -> Counter[str]:
        """What this rank has fetched or sent so far, under "weight", "gradient" and "key"."""
        return Counter()

    @abstractmethod
    def window(self, nbytes: int) -> Window:
        """A window to which this rank contributes `nbytes`. Ranks may differ."""

    @abstractmethod
    def signals(self, depth: int = 1) -> Signals:
        """New queues, each with room for the notes of `depth` signals."""

    @abstractmethod
    def counters(self, count: int) -> Counters:
        """`count` new counters on each rank."""

    @abstractmethod
    def can_add_to(self, owner: int) -> bool:
        """Whether `Window.add` reaches `owner`."""

    @abstractmethod
    def barrier(self, awaited: str) -> None:
        """Signal every peer, then receive from each."""

    @abstractmethod
    def check(self) -> None:
        """Raise CommError if any rank is known to have failed. It waits for nothing."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all that was issued has run. Raises CommError if any rank has failed."""

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Make every rank's waits, now and later, raise CommError with `reason`."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. Collective, unless a rank has failed."""

    def exchange(self, value: Any) -> list[Any]:
        """As `Group.exchange`, which a transport replaces if it has a quicker way between the hosts."""
        return self.group.exchange(value)

    def overlapping(self) -> AbstractContextManager[object]:
        """A block whose gets and puts are independent, so that they may cross a network together.

        They take effect in any order, but before any later `send`, and by the end of the block. Until then
        their tensors must be left alone, and the thread may wait for a peer only through `receive`.
        """
        return nullcontext()

    def lane(self, peer: int) -> AbstractContextManager[object]:
        """For serving a peer: this thread's work inside is ordered only with the lane's. A GPU stream.

        The training thread enters lanes too, so leaving one must restore the stream that was current.
        This rank's own lane is for the peers that `Signals.landed` names.
        """
        return nullcontext()


class Transport(ABC):
    """A way to reach the memory of other ranks."""

    @abstractmethod
    def connect(self, group: Group) -> Connection:
        """Collective. Raises UsageError, on every rank, if this transport cannot serve `group`."""


TRANSPORTS: Registry[Transport] = Registry("transport", Transport)


@TRANSPORTS.register("collective")
@dataclass(frozen=True)
class Collective(Transport):
    """Stock FSDP2, whose ranks meet at every layer: the baseline."""

    def connect(self, group: Group) -> Connection:
        raise UsageError("The transport 'collective' is stock FSDP2, and has no one-sided memory.")


def check_span(tensor: torch.Tensor, offset: int, nbytes: int, itemsize: int | None = None) -> None:
    """Refuse an access that would stray outside a part of `nbytes`: nothing else stops a raw copy.

    `itemsize` is that of the numbers in the window, where it differs from the tensor's.
    """
    if not tensor.is_contiguous():
        raise UsageError("A window takes only contiguous tensors.")
    check_range(offset, offset + tensor.numel() * (itemsize or tensor.itemsize), nbytes)


def check_range(offset: int, end: int, nbytes: int) -> None:
    if offset < 0 or end > nbytes:
        raise UsageError(f"Bytes {offset} to {end} are outside a window of {nbytes}.")
