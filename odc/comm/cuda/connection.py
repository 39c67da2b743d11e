"""The `cuda-ipc` transport: every rank of a host maps every other's GPU memory.

A signal has two halves, both in shared host memory. The sender's host raises the first as it
issues the signal, and its stream raises the second on reaching it. See [Note: no wait ahead of
its signal] in transport.py.
"""

import logging
import mmap
import os
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from odc.comm.cuda import DEFAULT_QUEUES, QUEUES_VARIABLE, driver, queues_for
from odc.comm.cuda.kernel import Adder, build_adder
from odc.comm.group import Group
from odc.comm.health import CHECK_INTERVAL_S, Health
from odc.comm.hostmem import share
from odc.comm.shm import ShmConnection, ShmSignals
from odc.comm.transport import Signals, Window, check_range, check_span
from odc.errors import CommError

_RELEASED = 2**62
_SPIN_S = 0.002


class MappedWindow(Window):
    """GPU memory whose every part has an address in this rank's context."""

    def __init__(self, local: torch.Tensor, addresses: list[int], sizes: Sequence[int], adder: Adder) -> None:
        self.local, self._addresses, self._sizes, self._adder = local, addresses, sizes, adder

    def get(self, out: torch.Tensor, owner: int, offset: int) -> None:
        check_span(out, offset, self._sizes[owner])
        driver.copy(out.data_ptr(), self._addresses[owner] + offset, out.nbytes)

    def put(self, values: torch.Tensor, owner: int, offset: int) -> None:
        check_span(values, offset, self._sizes[owner])
        driver.copy(self._addresses[owner] + offset, values.data_ptr(), values.nbytes)

    def get_rows(self, out: torch.Tensor, owners: Sequence[int], offset: int) -> None:
        check_span(out, 0, total := out.nbytes)
        target, nbytes, copies = out.data_ptr(), total // out.shape[0], []
        for owner in owners:
            check_range(offset, offset + nbytes, self._sizes[owner])
            check_range(owner * nbytes, (owner + 1) * nbytes, total)
            copies.append((target + owner * nbytes, self._addresses[owner] + offset, nbytes))
        driver.copy_all(copies)

    def put_pieces(self, values: torch.Tensor, pieces: Sequence[tuple[int, int, int, int]]) -> None:
        check_span(values, 0, total := values.nbytes)
        source, size, copies = values.data_ptr(), values.itemsize, []
        for first, count, owner, offset in pieces:
            check_range(offset, offset + size * count, self._sizes[owner])
            check_range(size * first, size * (first + count), total)
            copies.append((self._addresses[owner] + offset, source + size * first, size * count))
        driver.copy_all(copies)

    def add(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        check_span(values, offset, self._sizes[owner], itemsize=4)
        self._adder(self._addresses[owner] + offset, values, scale)

    def add_integers(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        check_span(values, offset, self._sizes[owner], itemsize=8)
        self._adder.add_integers(self._addresses[owner] + offset, values, scale)

    def unmap(self) -> None:
        self._sizes = (0,) * len(self._sizes)


class CudaWindow(MappedWindow):
    def __init__(self, group: Group, nbytes: int, adder: Adder) -> None:
        rank = group.members[group.rank]
        with group.together():
            try:
                memory = driver.allocate(max(nbytes, 1), group.device).zero_()
            except CommError as error:
                raise CommError(f"Rank {rank} cannot allocate {nbytes:,} bytes: {error}") from None
            exported = driver.export_memory(memory)
            torch.cuda.current_stream().synchronize()
        handles, sizes = zip(*group.exchange([exported, nbytes]), strict=True)
        super().__init__(memory[:nbytes], [memory.data_ptr()] * group.size, sizes, adder)
        self._mapped: list[int] = []
        try:
            with group.together():
                for peer in group.peers:
                    self._addresses[peer] = _map(handles[peer], rank, group.members[peer])
                    self._mapped.append(self._addresses[peer])
        except CommError:
            # The job may go on by another path, and no owner may free memory that a peer still maps.
            self.unmap()
            group.exchange(None)
            raise

    def unmap(self) -> None:
        while self._mapped:
            driver.release_memory(self._mapped.pop())
        super().unmap()


class CudaSignals(ShmSignals):
    def __init__(self, group: Group, health: Health, depth: int) -> None:
        super().__init__(group, health, depth)
        self._patience_s = group.patience_s
        self._pages = share(group, -(-8 * group.size // mmap.PAGESIZE) * mmap.PAGESIZE)
        self._addresses = [driver.register(page) for page in self._pages]
        self._landed = self._pages[group.rank].view(np.int64)[: group.size]
        self._sent = [0] * group.size
        self._senders: dict[int, tuple[int, torch.cuda.Stream]] = {}
        self._awaited = [""] * group.size
        self._stalls: dict[int, tuple[int, float]] = {}

    def send_all(self, peers: Sequence[int], note: bytes = b"") -> None:
        current, sent, words = driver.current_stream(), self._sent, []
        for peer in peers:
            handle, previous = self._senders.get(peer, (None, None))
            if handle != current:
                stream = torch.cuda.current_stream()
                self._senders[peer] = stream.cuda_stream, stream
                if previous is not None:
                    stream.wait_stream(previous)  # Or this count could land before a lower one.
            sent[peer] += 1
            words.append((self._addresses[peer] + 8 * self._rank, sent[peer]))
        driver.write_values(words)
        super().send_all(peers, note)

    def receive_all(self, peers: Sequence[int], awaited: str) -> list[bytes]:
        notes, base, words = super().receive_all(peers, awaited), self._addresses[self._rank], []
        for peer in peers:
            self._awaited[peer] = awaited
            words.append((base + 8 * peer, self._received[peer]))
        driver.wait_values(words)
        return notes

    def landed(self, peers: Sequence[int]) -> list[int]:
        counts = self._landed.tolist()
        return [peer for peer in peers if counts[peer] > self._received[peer]]

    def _await(self, peer: int, awaited: str) -> None:
        """Ranks that meet in every layer are rarely far apart, and waking from a sleep would take longer."""
        counts, until = self._counts[self._rank], time.monotonic() + _SPIN_S
        while counts[peer] <= self._received[peer] and time.monotonic() < until:
            os.sched_yield()
        super()._await(peer, awaited)

    def overdue(self) -> str | None:
        """Why a stream's wait is in vain, if a peer's GPU has not reached a signal by the deadline."""
        stalls, self._stalls = self._stalls, {}
        for peer in (self._landed < self._received).nonzero()[0].tolist():
            landed = int(self._landed[peer])
            seen, deadline = stalls.get(peer, (-1, 0.0))
            if seen != landed:
                deadline = time.monotonic() + self._patience_s
            elif failure := self._health.overdue(peer, self._awaited[peer], deadline):
                return failure
            self._stalls[peer] = (landed, deadline)
        return None

    def release(self) -> None:
        """Let every waiting stream go on. A plain store, since CUDA calls may be blocked by the wait."""
        self._landed[:] = _RELEASED

    def unmap(self) -> None:
        for page in self._pages:
            driver.unregister(page)


class CudaConnection(ShmConnection):
    description = "cuda-ipc"

    def __init__(self, group: Group) -> None:
        self._windows: list[MappedWindow] = []
        self._signals: list[CudaSignals] = []
        self._adder = build_adder(group)
        super().__init__(group)
        self._gpus = group.exchange(_gpu_identity(group.device.index))
        _warn_of_few_queues(group)
        self._lanes = [driver.Lane() for _ in range(group.size)]
        self._closing = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="odc-watchdog", daemon=True)
        self._watchdog.start()

    def window(self, nbytes: int) -> Window:
        self.window_bytes += nbytes
        self._windows.append(CudaWindow(self.group, nbytes, self._adder))
        return self._windows[-1]

    def signals(self, depth: int = 1) -> Signals:
        self._signals.append(CudaSignals(self.group, self.health, depth))
        return self._signals[-1]

    def can_add_to(self, owner: int) -> bool:
        if self._gpus[owner] == self._gpus[self.group.rank]:
            return True
        return any(
            driver.has_native_atomics(self.group.device.index, index)
            for index in range(torch.cuda.device_count())
            if _gpu_identity(index) == self._gpus[owner]
        )

    def lane(self, peer: int) -> AbstractContextManager[object]:
        return self._lanes[peer]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.group.device)
        # A failure is announced before any wait is released, so work that ran early cannot pass this.
        super().synchronize()

    def close(self) -> None:
        if self._closing.is_set():
            return
        try:
            # An owner must not free memory that a peer still maps: leave it, then meet.
            torch.cuda.synchronize(self.group.device)
            while self._windows:
                self._windows.pop().unmap()
            if not self.health.failure():
                self.barrier("close")
        finally:
            torch.cuda.synchronize(self.group.device)
            self._closing.set()
            self._watchdog.join(self.group.timeout_s)
            for signals in self._signals:
                signals.unmap()
            super().close()

    def _watch(self) -> None:
        while not self._closing.wait(CHECK_INTERVAL_S):
            overdue = (signals.overdue() for signals in self._signals)
            if failure := self.health.failure() or next(filter(None, overdue), None):
                self.health.abort(failure)
                for signals in self._signals:
                    signals.release()


def _map(handle: str, rank: int, owner: int) -> int:
    try:
        return driver.import_memory(handle)
    except CommError as error:
        raise CommError(
            f"Rank {rank} cannot map rank {owner}'s GPU memory: {error} Their GPUs need peer access, and "
            "each must be visible to both. Without that, the transport 'auto' goes through host memory."
        ) from None


def _warn_of_few_queues(group: Group) -> None:
    queues, wanted = os.environ.get(QUEUES_VARIABLE, str(DEFAULT_QUEUES)), queues_for(group.size)
    if group.rank == 0 and queues.isdigit() and int(queues) < wanted:
        logging.getLogger("odc").warning(
            f"With {queues} hardware queues, a daemon's wait for a slow rank can hold up compute. "
            f"Set {QUEUES_VARIABLE}={wanted} before CUDA starts."
        )


def _gpu_identity(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
