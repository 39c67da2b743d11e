"""Saving in the background, one checkpoint at a time."""

import dataclasses
import json
import os
import re
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from odc.comm import Group
from odc.comm.hostmem import host_identity
from odc.data import Tokenizer
from odc.errors import CommError, OdcError, UsageError
from odc.training.checkpoints import folder as folders
from odc.training.checkpoints.contents import Snapshot
from odc.training.checkpoints.writing import write_index, write_tensors
from odc.training.config.sections import CheckpointOptions

_GRACE_S = 3.0  # How long a failing run lets a save finish.


class SaveFailed(OdcError):
    """A checkpoint could not be written. Every rank raises it, and can still communicate."""


def check_shared(folder: Path, group: Group) -> None:
    """Every rank writes its part of a checkpoint, so all must see rank 0's `folder`. Collective."""
    probe = folder / f".probe-{group.exchange(uuid.uuid4().hex)[0]}"
    with group.together():
        try:
            if group.rank == 0:
                probe.touch()
        except OSError as error:
            raise UsageError(f"output={folder} cannot be written: {error.strerror}.") from None
    usable = group.exchange(os.path.exists(probe) and os.access(folder, os.W_OK))
    if group.rank == 0:
        probe.unlink()
    if not all(usable):
        raise UsageError(
            f"Rank {usable.index(False)} cannot write to rank 0's output={folder}, so no checkpoint could be "
            "saved. Name a folder that all hosts share."
        )


class Saver:
    """Writes to `root`. Every method is collective, and raises on all ranks if a save has failed on one."""

    def __init__(
        self, root: Path, options: CheckpointOptions, tokenizer: Tokenizer | None, group: Group
    ) -> None:
        self._root, self._options, self._tokenizer, self._group = root, options, tokenizer, group
        # Collectives of two threads on one group would pair up in different orders on different ranks.
        own = dist.new_group(backend="gloo", timeout=timedelta(seconds=group.patience_s))
        self._writers = Group(own, torch.device("cpu"), group.patience_s)
        self._neighbours = group.exchange(host := host_identity()).count(host)
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._abandoned = False

    @property
    def has_failed(self) -> bool:
        """As far as this rank knows yet. Not collective."""
        return self._error is not None

    def save(self, snapshot: Snapshot) -> None:
        """Returns once training may change the snapshot's tensors."""
        self.wait()
        background = self._options.background
        if background == "auto":
            needed = self._neighbours * sum(shard.local.nbytes for shard in snapshot.shards.values())
            background = all(self._group.exchange(2 * needed < _available_bytes()))
        if background:
            for name, shard in snapshot.shards.items():
                snapshot.shards[name] = dataclasses.replace(shard, local=shard.local.to("cpu", copy=True))
        self._thread = threading.Thread(
            target=self._run, args=(snapshot, not background), name="odc-saver", daemon=True
        )
        self._thread.start()
        if not background:
            self.wait()

    def wait(self) -> None:
        """Until the save under way, if there is one, is whole."""
        if self._thread:
            self._thread.join(self._group.patience_s)
            if self._thread.is_alive():
                raise CommError(
                    f"Rank {self._group.rank} waited {self._group.patience_s:g} s for a checkpoint to be "
                    f"written to {self._root}. If the disk is only slow, raise comm.patience_s."
                )
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *exception: Any) -> None:
        if kind is None:
            self.wait()
        elif self._thread:
            self._thread.join(_GRACE_S)
        self._abandoned = True
        if not (self._thread and self._thread.is_alive()):
            dist.destroy_process_group(self._writers.process_group)

    def _run(self, snapshot: Snapshot, frugal: bool) -> None:
        folder = folders.path_of(self._root, snapshot.state["step"])
        try:
            self._write(folder, snapshot, frugal)
        except (OSError, OdcError) as error:
            if self._group.rank == 0 and not self._abandoned:
                folders.remove_partial(self._root)
            whole = folders.newest_first(self._root)
            advice = f"{whole[0]} is whole: make room and resume." if whole else "There is no earlier one."
            self._error = SaveFailed(f"Cannot write the checkpoint {folder} ({error}). {advice}")
        except Exception as error:
            self._error = error

    def _write(self, folder: Path, snapshot: Snapshot, frugal: bool) -> None:
        writers, partial = self._writers, folders.partial_of(folder)
        with writers.together(), _reported(writers.rank):
            mine = write_tensors(partial, snapshot.shards, writers.rank, frugal)
        with writers.together(), _reported(writers.rank):
            if writers.rank == 0:
                write_index(partial, writers.size)
                mine += [partial / folders.INDEX, *self._write_documents(partial, snapshot)]
            described = folders.describe(partial, mine)
        files = {name: entry for part in writers.exchange(described) for name, entry in part.items()}
        with writers.together(), _reported(writers.rank):
            # A run that has ended no longer holds the output's lock.
            if writers.rank == 0 and not self._abandoned:
                folders.commit(folder, files)
                folders.prune(self._root, self._options.keep)

    def _write_documents(self, partial: Path, snapshot: Snapshot) -> list[Path]:
        (partial / folders.STATE).write_text(json.dumps(snapshot.state) + "\n")
        if self._tokenizer is not None:
            self._tokenizer.save(partial / folders.TOKENIZER)
        return [partial / folders.STATE, *filter(Path.is_file, (partial / folders.TOKENIZER).rglob("*"))]


@contextmanager
def _reported(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # For a full disk, `tokenizers` raises a plain Exception.
        raise OdcError(f"rank {rank}: {error}") from error


def _available_bytes() -> float:
    """The host's free memory, or what a container's limit leaves if that is less."""
    available = _figure(Path("/proc/meminfo"), r"MemAvailable: *(\d+)") * 1024
    limit = _figure(Path("/sys/fs/cgroup/memory.max"), r"(\d+)")
    used = _figure(Path("/sys/fs/cgroup/memory.stat"), r"anon (\d+)")
    return min(available, limit - used) if used < limit else available


def _figure(file: Path, pattern: str) -> float:
    match = re.search(pattern, file.read_text()) if file.exists() else None
    return float(match[1] if match else "inf")
