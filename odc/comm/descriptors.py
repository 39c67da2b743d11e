"""One nameless file that all ranks of a host hold open.

The first rank makes it and passes its descriptor over a Unix socket, which works between user namespaces,
as when each rank has a rootless container of its own. The socket is abstract, so it needs no common folder,
and like the file it cannot outlive a killed job. Any process may call such a socket, hence the handshake.

Abstract sockets do not cross network namespaces. A rank in another one opens the file through /proc, which
only the same user in the same user namespace may do.
"""

import ctypes
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from odc.comm.group import Group
from odc.comm.handshake import accept, greet, new_token
from odc.errors import CommError

_MFD_CLOEXEC = 1


def network_namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def _nameless_file() -> int:
    """conda's Python is built against a C library that is too old to give it `os.memfd_create`."""
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(b"odc", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


@contextmanager
def common_file(group: Group, nbytes: int = 0) -> Iterator[tuple[int, Sequence[int]]]:
    """The descriptor of a new, empty file, which is closed after the block, and each rank's `nbytes`.

    Collective. The block runs as in `Group.together`.
    """
    with ExitStack() as cleanup:
        link = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        offer = None
        if group.rank == 0:
            cleanup.callback(os.close, file := _nameless_file())
            link.bind(f"\0odc-{new_token()}")
            link.listen(socket.SOMAXCONN)
            offer = [link.getsockname().decode(), new_token(), f"/proc/{os.getpid()}/fd/{file}"]
        sizes, namespaces, offers = zip(*group.exchange([nbytes, network_namespace(), offer]), strict=True)
        address, token, path = offers[0]
        callers = {rank for rank in range(1, group.size) if namespaces[rank] == namespaces[0]}
        with group.together():
            with _explained(group):
                if group.rank == 0:
                    cleanup.enter_context(_handing_out(file, link, token, len(callers)))
                elif group.rank in callers:
                    link.settimeout(group.timeout_s)
                    link.connect(address)
                    greet(link, token, group.rank)
                    cleanup.callback(os.close, file := _receive(link))
                else:
                    cleanup.callback(os.close, file := os.open(path, os.O_RDWR))
            yield file, sizes


@contextmanager
def _handing_out(file: int, listener: socket.socket, token: str, callers: int) -> Iterator[None]:
    """Answers on a thread, so that this rank can meanwhile hear of a peer that will never call."""
    ended = threading.Event()

    def answer() -> None:
        left = callers
        while left and not ended.is_set():
            if caller := accept(listener, token):
                with caller[1] as link, suppress(OSError):  # The caller reports that nothing came.
                    socket.send_fds(link, [b"\0"], [file])
                left -= 1

    thread = threading.Thread(target=answer, name="odc-descriptors", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()  # Every wait in `accept` is short.


def _receive(link: socket.socket) -> int:
    _, files, _, _ = socket.recv_fds(link, 1, 1)
    if not files:
        raise ConnectionError("no descriptor came, as when too many files are open")
    os.set_inheritable(files[0], False)
    return files[0]


@contextmanager
def _explained(group: Group) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommError(
            f"Rank {group.members[group.rank]} cannot share rank {group.members[0]}'s memory: {error}. Ranks "
            "of one host need the same network namespace, or else the same user and user namespace."
        ) from None
