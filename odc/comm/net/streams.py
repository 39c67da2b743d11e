"""All that the network side needs to know about GPUs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from odc.comm.net.backend import Job


class Streams:
    """On the CPU there are none: all work has run once it has been issued."""

    def drain(self) -> None:
        """Wait for all that this thread has issued."""

    def lane(self) -> AbstractContextManager[object]:
        """Where work for other hosts runs. It never waits for a signal, so they can all share one."""
        return nullcontext()

    def pinned(self, memory: torch.Tensor) -> AbstractContextManager[object]:
        return nullcontext()

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Job:
        target.copy_(source)
        yield from ()


class CudaStreams(Streams):
    def __init__(self) -> None:
        from odc.comm.cuda import driver

        self._driver = driver
        self._lane = driver.Lane()
        self._stream = self._lane.stream

    def drain(self) -> None:
        torch.cuda.current_stream().synchronize()

    def lane(self) -> AbstractContextManager[object]:
        return self._lane

    @contextmanager
    def pinned(self, memory: torch.Tensor) -> Iterator[None]:
        with ExitStack() as stack:
            if not memory.is_pinned():  # UCX pins what is registered with it.
                self._driver.register(memory.numpy())
                stack.callback(self._driver.unregister, memory.numpy())
            stack.callback(self._stream.synchronize)
            yield

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Job:
        self._driver.copy(target.data_ptr(), source.data_ptr(), source.nbytes)
        copied = self._stream.record_event()
        while not copied.query():
            yield
