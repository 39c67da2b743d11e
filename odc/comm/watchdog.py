"""Heartbeats, which tell a rank that is frozen or cut off from one that is only slow.

They go through the process group's store, so they work under every transport, and while a rank sits in
a collective. Each rank listens only to the next, and the first to miss it tells all.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from odc.comm.group import Group

_LONGEST_INTERVAL_S = 0.5
_GRACE_S = 1.5  # For a wait to raise, once it has been told.
_ENDING_S = 10.0  # Of `timeout_s`, kept for naming the rank and exiting. At most a third of it.
_CLEANUP_S = 5.0
_END, _CLOSED = "end", "closed"

# An exit ends the whole process, so whether one is still needed cannot be each watchdog's own affair.
_may_give_up: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


def _to_nobody(reason: str) -> None:
    pass


def _exit(reason: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"Error: {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(1)


class Watchdog:
    """Watches the ranks of `group` until any of them closes its own. Collective to make.

    When one falls silent, every rank's `tell` is called, so that its waits can raise. Nothing can interrupt
    a collective, so a rank that has not closed its watchdog soon afterwards calls `give_up`.
    """

    def __init__(self, group: Group, give_up: Callable[[str], object] = _exit) -> None:
        self.tell: Callable[[str], None] = _to_nobody
        self.checks: list[Callable[[dist.Store], str | None]] = []
        """Called at each heartbeat. A reason that one returns fails the job as a silent rank does."""
        self._give_up, self._thread = give_up, threading.get_ident()
        self._rank, self._next = group.members[group.rank], group.members[(group.rank + 1) % group.size]
        self._limit_s = group.timeout_s - min(_ENDING_S, group.timeout_s / 3)
        self._interval_s = min(self._limit_s / 20, _LONGEST_INTERVAL_S)
        self._launcher = os.getppid() if dist.is_torchelastic_launched() else None
        self._answers, self._verdict, self._told = 0, "", ""
        self._size, self._leads = group.size, group.rank == 0
        _may_give_up.add(self)
        self._closed = threading.Event()
        store = _own_connection(group.process_group.get_group_store())
        name = group.exchange(uuid.uuid4().hex)[0]
        self._heart = threading.Thread(
            target=self._beat, args=(dist.PrefixStore(f"odc/{name}", store),), name="odc-heart", daemon=True
        )
        self._heart.start()
        # No daemon, so that it sees a script end without closing, and tells the peers.
        self._watcher = threading.Thread(target=self._watch, name="odc-heart-watch", daemon=False)
        self._watcher.start()

    def close(self) -> None:
        if not self._closed.is_set():
            self.tell = _to_nobody
            self._end()
            self._watcher.join(_GRACE_S)

    def heard(self) -> None:
        """The program has a peer's failure in hand as an exception, and may take its time over it."""
        _may_give_up.clear()
        self.close()

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Gives up if a silent rank holds the block up, as through a collective that a GPU has queued."""
        timer = threading.Timer(_CLEANUP_S, self._give_up_here)
        if self._told:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _end(self) -> None:
        self._closed.set()
        self._heart.join(_GRACE_S)

    def _beat(self, store: dist.Store) -> None:
        """Any call here may block for good, which `_watch` notices."""
        silence = _Silence(self._interval_s)
        while True:
            asked = time.monotonic()
            try:
                store.add(str(self._rank), 1)
                if silence.after(store.add(str(self._next), 0)) > self._limit_s:
                    store.compare_set(_END, "", self._why_silent())
                for check in tuple(self.checks):
                    if reason := check(store):
                        store.compare_set(_END, "", reason)
                if self._closed.is_set():
                    store.compare_set(_END, "", _CLOSED)
                if store.check([_END]):
                    end = store.get(_END).decode()
                    if end == _CLOSED:
                        self._take_leave(store)
                    else:
                        self._verdict = end
                    return
            except dist.DistError:
                # A quick error means that the store's process has ended, as rank 0 may before the others.
                if time.monotonic() - asked > self._limit_s / 4:
                    self._verdict = self._why_unanswered()
                return
            self._answers += 1
            self._closed.wait(self._interval_s)

    def _take_leave(self, store: dist.Store) -> None:
        """Rank 0 may serve the store, and PyTorch prints a stack for every call that finds it gone."""
        deadline, left = time.monotonic() + 2 * self._interval_s, store.add("left", 1)
        while self._leads and left < self._size and time.monotonic() < deadline:
            time.sleep(0.005)
            left = store.add("left", 0)

    def _watch(self) -> None:
        silence = _Silence(self._interval_s)
        while not self._closed.wait(min(self._interval_s, 0.1)):
            if not threading.main_thread().is_alive():
                self._end()
            elif self._launcher not in (None, os.getppid()):
                self._fail(f"The launcher of rank {self._rank} has been killed.")
            elif self._verdict:
                self._fail(self._verdict)
            elif self._heart.is_alive() and silence.after(self._answers) > self._limit_s:
                self._fail(self._why_unanswered())

    def _fail(self, reason: str) -> None:
        self._told = reason
        self.tell(reason)
        if not self._closed.wait(_GRACE_S):
            if self in _may_give_up:
                self._give_up_here()
            self._end()

    def _give_up_here(self) -> None:
        self._give_up(f"{self._told} Rank {self._rank} was {_whereabouts(self._thread)}")

    def _why_silent(self) -> str:
        return f"Rank {self._next} is frozen or cut off: its heartbeat stopped {self._limit_s:.3g} s ago."

    def _why_unanswered(self) -> str:
        return (
            f"The job's store does not answer rank {self._rank}. That rank is cut off, or the store's "
            "server, rank 0 or its launcher, is frozen or cut off."
        )


def _own_connection(store: dist.Store) -> dist.Store:
    """A TCPStore serves one call at a time. A copy of a FileStore would abort the process on a full disk."""
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return store if isinstance(inner, dist.FileStore) else store.clone()  # type: ignore[attr-defined]


class _Silence:
    """How long a count has stood still. Time in which this process was itself suspended is left out."""

    def __init__(self, interval_s: float) -> None:
        self._longest_s = 4 * interval_s
        self._count, self._seconds, self._read = -1, 0.0, time.monotonic()

    def after(self, count: int) -> float:
        before, self._read = self._read, time.monotonic()
        passed = min(self._read - before, self._longest_s)
        self._count, self._seconds = count, self._seconds + passed if count == self._count else 0.0
        return self._seconds


def _whereabouts(thread: int) -> str:
    """The innermost line of `thread` that is neither PyTorch's nor a wait of Python's."""
    frame, library = sys._current_frames().get(thread), Path(torch.__file__).parent
    for each in reversed(traceback.extract_stack(frame) if frame else []):
        if each.filename != threading.__file__ and not Path(each.filename).is_relative_to(library):
            return f"at {each.filename}:{each.lineno}: {each.line}"
    return "waiting."
