"""SIGTERM and Ctrl-C: the first asks a run to save and stop, and a second ends the process."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from odc.errors import OdcError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
ECHO_S = 1.0
"""Signals this close are one request: a scheduler signals launcher and ranks, and the launcher echoes."""


class Stopped(OdcError):
    """A signal ended the run early, in good order."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.signal = number


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that the signals are added to. Off the main thread, Python lets none be caught."""
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Python's handlers wait for the main thread, which may be stuck in a collective.
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            threading.Thread(target=_end_on_second, args=(reader,), name="odc-signals", daemon=True).start()
            stack.callback(os.close, writer)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            for number in STOP_SIGNALS:
                before = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        yield received


def _end_on_second(reader: int) -> None:
    first = None
    with open(reader, "rb", buffering=0) as numbers:
        while number := numbers.read(1):
            if number[0] in STOP_SIGNALS:
                first = first or time.monotonic()
                if time.monotonic() > first + ECHO_S:
                    os._exit(128 + number[0])
