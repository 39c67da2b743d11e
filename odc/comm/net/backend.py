"""What a network backend provides: reads and writes of registered memory, and nothing else."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch

OVER_TCP = "over TCP, not RDMA"

Job = Iterator[None]
"""Work that yields whenever it would wait. One thread steps all of a connection's jobs."""


class Region(ABC):
    """Memory of each rank that the others can reach. The tensors passed lie in a region of this rank."""

    local: torch.Tensor

    @abstractmethod
    def read(self, out: torch.Tensor, owner: int, offset: int) -> Job:
        """Fill `out` from the owner's part."""

    @abstractmethod
    def write(self, values: torch.Tensor, owner: int, offset: int) -> Job:
        """Overwrite a piece of the owner's part. The job ends once the bytes are there."""


class Backend(ABC):
    """One rank's end of a network library. Opening it, `allocate` and `expose` are collective."""

    description: str
    direct: bool = False
    """Whether to `expose` windows. If not, their owners relay them through allocated memory."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Region:
        """New host memory."""

    def expose(self, memory: torch.Tensor) -> Region:
        """Existing bytes, which peers then reach with no help from Python on this side."""
        raise NotImplementedError

    def progress(self) -> None:  # noqa: B027
        """Serve peers. Called all the while that this rank has a job under way."""

    def leave(self) -> Job:
        """The collective part of closing, which is skipped if a rank has failed."""
        yield from ()

    def close(self) -> None:  # noqa: B027
        """Release what this rank can release alone."""


@contextlib.contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that the user has not, while a library that takes its settings only so starts."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
