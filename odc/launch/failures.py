"""Ending a failed job: one rank says why, and every rank exits, whatever its main thread is stuck in.

Ranks learn of a failure through the rendezvous store, which needs no collective and no working transport.
"""

import contextlib
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from odc.comm import Group
from odc.comm.hostmem import host_identity
from odc.errors import CommError, OdcError, UsageError
from odc.launch.terminal import say

_POLL_S = 0.25
_ROLL_CALL_S = 2.0  # For a rank that knows the cause to speak, and for the others to show that they live.
_STORE_DEADLINE_S = 5.0


class Failures:
    """Collective to make. `announce` is given the job's exit code before any rank exits with it."""

    def __init__(self, store: dist.Store, group: Group, announce: Callable[[int], None]) -> None:
        self._store, self._rank, self._size, self._announce = store, group.rank, group.size, announce
        host = host_identity()
        everyone = enumerate(group.exchange([host, os.getpid()]))
        self._neighbours = {rank: (pid, _start_time(pid)) for rank, (at, pid) in everyone if at == host}
        self._closed, self._answered = threading.Event(), time.monotonic()
        self._watcher = threading.Thread(target=self._watch, name="odc-failures", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join(_STORE_DEADLINE_S)

    def fail(self, error: BaseException) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher sends it once one rank has exited.
        # In a thread, since a store whose process is frozen does not answer. The watcher ends the process.
        reporter = threading.Thread(target=self._report, args=(error,), daemon=True)
        reporter.start()
        # The watchdog may have waited for that store already.
        unanswered_s = time.monotonic() - self._answered
        reporter.join(max(_ROLL_CALL_S + _STORE_DEADLINE_S - unanswered_s, 2 * _POLL_S))
        if not reporter.is_alive():
            self._watcher.join(_STORE_DEADLINE_S)
        # The store is lost. Unless an agent served it, rank 0 did.
        lost = [] if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or self._rank == 0 else [0]
        if not _is_consequence(error) or self._rank == min(self._neighbours.keys() - lost):
            self._say(error, lost, [])
        self._exit(_exit_code(error), lost)

    def _report(self, error: BaseException) -> None:
        """Only one rank speaks: the others' errors repeat its own, or follow from it."""
        with contextlib.suppress(dist.DistError):
            self._store.set(f"failed/{self._rank}", "")
            self._store.set("failed", "")
            if _is_consequence(error):
                time.sleep(_ROLL_CALL_S)
            if self._store.add("speakers", 1) > 1:
                return
            silent: list[int] = []
            elsewhere: list[int] = []
            for rank in range(self._size) if _is_consequence(error) else ():
                if not self._store.check([f"failed/{rank}"]):
                    (elsewhere if self._store.check([f"alive/{rank}"]) else silent).append(rank)
            self._say(error, silent, elsewhere)
            self._announce(_exit_code(error))
            self._store.set("verdict", json.dumps([_exit_code(error), silent]))

    def _watch(self) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._closed.wait(_POLL_S):
                has_failed, self._answered = self._store.check(["failed"]), time.monotonic()
                if has_failed:
                    self._store.set(f"alive/{self._rank}", "")
                    if self._store.check(["verdict"]):
                        verdict = json.loads(self._store.get("verdict"))
                        time.sleep(2 * _POLL_S)  # This rank may serve the store that the others must read.
                        self._exit(*verdict)

    def _say(self, error: BaseException, silent: list[int], elsewhere: list[int]) -> None:
        if isinstance(error, OdcError):
            message = str(error)
        elif _is_consequence(error):
            reason = re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0]  # Without gloo's source file.
            message = f"Rank {self._rank} was waiting in a collective: {reason}"
        else:
            message = f"Rank {self._rank} failed:\n{''.join(traceback.format_exception(error))}"
        if silent and _is_consequence(error):
            message = f"No answer from {_named(silent)}: killed, frozen or cut off. {message}"
        elif elsewhere and not isinstance(error, CommError):
            message = f"Alive, but stuck or slower than comm.patience_s: {_named(elsewhere)}. {message}"
        say(f"Error: {message}", sys.stderr)

    def _exit(self, code: int, silent: list[int]) -> NoReturn:
        # A stopped process ignores the SIGTERM that launchers send, and srun sends none.
        for pid, started in (self._neighbours[rank] for rank in silent if rank in self._neighbours):
            with contextlib.suppress(OSError):
                if _start_time(pid) == started:
                    os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        # Not a normal exit, which would wait in MPI_Finalize or NCCL for ranks that will never come.
        os._exit(code)


def _is_consequence(error: BaseException) -> bool:
    """Whether the error only says that another rank did not do its part. gloo's have no class."""
    is_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return is_gloo or isinstance(error, CommError | dist.DistError)


def _exit_code(error: BaseException) -> int:
    return 2 if isinstance(error, UsageError) else 1


def _named(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def _start_time(pid: int) -> str:
    """With its id, this tells a process from any later one."""
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[19]
