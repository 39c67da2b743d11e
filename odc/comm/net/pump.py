"""The thread that moves data. It sleeps while there is none to move."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress

import torch

from odc.comm.net.backend import Job

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 20e-6, 1e-3


class Pump:
    """Steps jobs in turn, inside `context`. The first to raise stops them all, and is passed to `fail`."""

    def __init__(
        self,
        progress: Callable[[], None],
        fail: Callable[[Exception], None],
        context: AbstractContextManager[object],
    ) -> None:
        self._progress = progress
        self._fail = fail
        self._new: queue.SimpleQueue[tuple[Job, Future[bytes]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(context,), name="odc-pump", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> Future[bytes]:
        """The future completes, with no bytes, if the job does."""
        self._new.put((job, done := Future[bytes]()))
        return done

    def stop(self, timeout_s: float) -> bool:
        """Drop unfinished jobs. Returns whether the thread has ended, which it cannot inside a stuck call."""
        self._new.put(None)
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self, context: AbstractContextManager[object]) -> None:
        try:
            # Jobs fill tensors that their callers may have made in inference mode.
            with context, torch.inference_mode():
                self._step_jobs()
        except Exception as error:
            self._fail(error)

    def _step_jobs(self) -> None:
        jobs: dict[Job, Future[bytes]] = {}
        last_news = 0.0
        while True:
            # The engines can only be polled. Pausing for a tenth of the wait so far bounds both costs.
            pause = min(max((time.monotonic() - last_news) / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
            with suppress(queue.Empty):
                while entry := self._new.get(timeout=pause if jobs else None):
                    jobs[entry[0]] = entry[1]
                    last_news, pause = time.monotonic(), 0
                return
            self._progress()
            for job in list(jobs):
                try:
                    next(job)
                except StopIteration:
                    jobs.pop(job).set_result(b"")
                    last_news = time.monotonic()
