"""Proof that a connection carries data: patterned gets, puts and adds, each checked by the rank it reaches.

Success from a driver is not enough. Copies between GPUs over PCIe can be corrupted without an error, and
copies can work on a link that loses a kernel's stores.

The proof runs in rounds, in which a rank accesses at most one owner and is accessed by at most one rank.
So one small window serves any number of ranks, and a rank signals only those two.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from odc.comm.transport import Connection
from odc.errors import CommError, OdcError

PROOF_BYTES = 2**20
"""The size of each get, put and add. Twice as much stays allocated until the connection closes."""

_MOST_NEIGHBOURS = 16
_WORD = 4
_GET, _PUT, _ADD = range(3)
_SCRAMBLE = np.uint32(2654435761)  # It is odd, so different numbers have different products.

Round = dict[int, int]
"""The owner that each rank accesses. No owner appears twice."""


def every_kind_of_path(hosts: Sequence[int]) -> list[Round]:
    """Each rank with itself, with up to 15 others of its host, and with one on the next host.

    Neighbours are tried one by one because the GPUs of a host are not all linked in the same way.
    """
    by_host: dict[int, list[int]] = defaultdict(list)
    for rank, host in enumerate(hosts):
        by_host[host].append(rank)
    groups = list(by_host.values())
    near: dict[int, Round] = defaultdict(dict)
    far: dict[int, Round] = defaultdict(dict)
    for here, there in zip(groups, groups[1:] + groups[:1], strict=True):
        for index, rank in enumerate(here):
            for shift in range(min(len(here), _MOST_NEIGHBOURS)):
                near[shift][rank] = here[(index + shift) % len(here)]
            if there is not here:
                far[index // len(there)][rank] = there[index % len(there)]
    return [*near.values(), *far.values()]


def every_pair(ranks: int) -> Iterator[Round]:
    return ({rank: (rank + shift) % ranks for rank in range(ranks)} for shift in range(ranks))


def prove(connection: Connection, rounds: Iterable[Round] | None = None, nbytes: int = PROOF_BYTES) -> None:
    """Collective. If any data goes wrong, every rank raises CommError."""
    group, proof = connection.group, _Proof(connection, nbytes)
    try:
        for pairs in every_kind_of_path(connection.hosts) if rounds is None else rounds:
            visitor = next((rank for rank, owner in pairs.items() if owner == group.rank), None)
            proof.run_round(pairs.get(group.rank), visitor)
        connection.synchronize()
    except Exception as error:  # Whatever it is, the peers must hear of it, or they would wait on.
        rank = group.members[group.rank]
        proof.faults.append(str(error) if isinstance(error, OdcError) else f"Rank {rank} raised {error!r}.")
        connection.abort(proof.faults[-1])
    with group.together():
        if proof.faults:
            raise CommError(f"The link check failed for {connection.description}. {proof.faults[0]}")


class _Proof:
    """The window's first half is read and then overwritten, and its second half is added to.

    Patterns are made and compared on the host. Each copy between host and GPU is on the current stream,
    so it is ordered with the accesses and signals around it, and nothing else is waited for.
    """

    def __init__(self, connection: Connection, nbytes: int) -> None:
        self._connection, self._group = connection, connection.group
        self._places = np.arange(nbytes // _WORD, dtype=np.uint32) * _SCRAMBLE
        self._window = connection.window(2 * self._places.nbytes)
        self._copied, self._summed = self._window.local.chunk(2)
        self._signals = connection.signals(2)
        self.faults: list[str] = []

    def run_round(self, owner: int | None, visitor: int | None) -> None:
        """Access `owner`'s memory while `visitor` accesses this rank's."""
        rank = self._group.rank
        if visitor is not None:
            self._copied.copy_(torch.from_numpy(self._pattern(_GET, visitor, rank).view(np.uint8)))
            self._summed.zero_()
            self._send(visitor)
        if owner is not None:
            self._receive(owner, "prepare its memory for the link check")
            fetched, adds = self._access(owner)
            self._send(owner, bytes([adds]))
            self._compare("get from", rank, owner, fetched, self._pattern(_GET, rank, owner))
        if visitor is not None:
            note = self._receive(visitor, "finish its part of the link check")
            self._compare("put to", visitor, rank, self._copied, self._pattern(_PUT, visitor, rank))
            if visitor == rank or note[0]:
                self._compare("add to", visitor, rank, self._summed, 1.5 * self._addends(visitor, rank))

    def _access(self, owner: int) -> tuple[torch.Tensor, bool]:
        """Returns what the get fetched, and whether the link has adds."""
        rank, device, nbytes = self._group.rank, self._group.device, self._places.nbytes
        fetched = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        values = torch.from_numpy(self._pattern(_PUT, rank, owner).view(np.uint8)).to(device)
        # The first bytes go by the calls for several owners, for which a transport may have other code.
        head = nbytes // (2 * _WORD * self._group.size) * _WORD
        rows = fetched.new_zeros(self._group.size, head)
        self._window.get_rows(rows, [owner], 0)
        fetched[:head] = rows[owner]
        for access, tensor in ((self._window.get, fetched), (self._window.put, values)):
            # The last word goes alone, since libraries send short messages by other means than long ones.
            access(tensor[head:-_WORD], owner, head)
            access(tensor[-_WORD:], owner, nbytes - _WORD)
        with self._connection.overlapping():
            self._window.put_pieces(values, [(0, _WORD, owner, 0), (_WORD, head - _WORD, owner, _WORD)])
        if adds := owner == rank or self._connection.can_add_to(owner):
            addends = torch.from_numpy(self._addends(rank, owner))
            # Twice, so that a store cannot pass for an add.
            self._window.add(addends.to(device), owner, nbytes, 1.0)
            self._window.add(addends.bfloat16().to(device), owner, nbytes, 0.5)
        return fetched, adds

    def _send(self, peer: int, note: bytes = b"") -> None:
        if peer != self._group.rank:
            self._signals.send(peer, note)

    def _receive(self, peer: int, awaited: str) -> bytes:
        return b"" if peer == self._group.rank else self._signals.receive(peer, awaited)

    def _pattern(self, operation: int, origin: int, owner: int) -> np.ndarray:
        """Words that differ from place to place, and at each place from those of any other access."""
        number = 1 + operation + 3 * (origin + self._group.size * owner)
        return self._places ^ np.uint32(number * int(_SCRAMBLE) % 2**32)

    def _addends(self, origin: int, owner: int) -> np.ndarray:
        """Whole numbers from 1 to 128, which bf16 holds exactly."""
        return (self._pattern(_ADD, origin, owner) >> 25).astype(np.float32) + 1

    def _compare(self, access: str, origin: int, owner: int, found: torch.Tensor, right: np.ndarray) -> None:
        if wrong := np.count_nonzero(found.cpu().numpy().view(np.uint32) != right.view(np.uint32)):
            self._connection.check()  # Once a rank has failed, streams no longer wait for their signals.
            members = self._group.members
            self.faults.append(
                f"Rank {members[origin]}'s {access} rank {members[owner]} left {wrong:,} of {len(right):,} "
                f"numbers wrong. {self._advice(origin, owner)}"
            )

    def _advice(self, origin: int, owner: int) -> str:
        if self._connection.hosts[origin] != self._connection.hosts[owner]:
            return "Try the transport's `staging: true`, or another transport, and run `odc doctor`."
        if origin != owner and self._group.device.type == "cuda":
            return (
                "Between GPUs the usual cause is the IOMMU or PCIe ACS. Turn those off, or go through host "
                "memory with the transport 'auto' and NCCL_P2P_DISABLE=1."
            )
        return "Try another transport, and run `odc doctor`."
