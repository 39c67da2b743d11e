"""What the soak adds to each rank: a transport and an objective that are the real ones, with pauses.

The tool and the ranks talk through files in a folder of notes. A rank leaves `connected-RANK`, and at its
end `pauses-RANK.json`. It raises when it finds `raise-RANK`.
"""

import itertools
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from odc.comm import TRANSPORTS, Connection, Counters, Group, Signals, Transport, Window
from odc.models import LanguageModel
from odc.objectives.base import OBJECTIVES, Batch, Feed, Packer, Services, Task
from odc.objectives.sft import Sft, SftBatch, SftFeed

# Signals come in dozens, and a microbatch needs long pauses before anything is stolen.
_CHANCES = {"microbatch": 0.2, "barrier": 0.1, "claim": 0.03, "add": 0.03}
_USUAL_CHANCE = 0.01
_SHORTEST_S, _LONGEST_S = 5e-5, 0.05
_GPU_CYCLES_PER_S = 1.5e9
_SABOTAGED_RANK, _SABOTAGED_ADD = 1, 50


class Pauses:
    """One rank's. The seed fixes each thread's draws at each place, but not how threads interleave."""

    def __init__(self, notes: str, seed: int, rank: int, device: torch.device) -> None:
        self._notes, self._seed, self._rank, self._device = Path(notes), seed, rank, device
        self._cue = self._notes / f"raise-{rank}"
        self._generators: dict[str, random.Random] = {}
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def at(self, place: str) -> None:
        in_daemon = threading.current_thread().name == "odc-daemon"
        name = f"daemon {place}" if in_daemon else place
        with self._lock:
            if self._cue.exists():
                self._cue.unlink()
                raise RuntimeError(f"on cue, at {name}")
            if name not in self._generators:
                self._generators[name] = random.Random(f"{self._seed} {self._rank} {name}")
            rng = self._generators[name]
            if rng.random() >= _CHANCES.get(place, _USUAL_CHANCE):
                return
            self._counts["daemon" if in_daemon else place] += 1
            # Even over the orders of magnitude, since nobody knows how wide a race is.
            seconds = _SHORTEST_S * (_LONGEST_S / _SHORTEST_S) ** rng.random()
            on_stream = self._device.type == "cuda" and rng.random() < 0.5
        if on_stream:
            torch.cuda._sleep(int(seconds * _GPU_CYCLES_PER_S))
        else:
            time.sleep(seconds)

    def note_connected(self) -> None:
        (self._notes / f"connected-{self._rank}").touch()

    def note_counts(self) -> None:
        (self._notes / f"pauses-{self._rank}.json").write_text(json.dumps(self._counts))


# The objective cannot have the transport's options as its own: a resumed run must keep an objective's.
_CURRENT: ContextVar[Pauses] = ContextVar("pauses")


@TRANSPORTS.register("delayed")
@dataclass(frozen=True)
class Delayed(Transport):
    """Another transport, with random pauses before its operations."""

    inner: str | dict[str, Any]
    notes: str
    seed: int = 0
    sabotage: Literal["drop", "double"] | None = None
    """What happens to one add of the run, to show that the soak would notice."""

    def connect(self, group: Group) -> Connection:
        _CURRENT.set(pauses := Pauses(self.notes, self.seed, group.rank, group.device))
        sabotage = self.sabotage if group.rank == _SABOTAGED_RANK else None
        connection = _Connection(TRANSPORTS.create(self.inner).connect(group), pauses, sabotage)
        pauses.note_connected()
        return connection


class _Connection(Connection):
    def __init__(self, inner: Connection, pauses: Pauses, sabotage: str | None) -> None:
        super().__init__(inner.group)
        self.description, self.hosts = f"{inner.description}, delayed", inner.hosts
        self._inner, self._pauses, self._sabotage = inner, pauses, sabotage

    def window(self, nbytes: int) -> Window:
        self.window_bytes += nbytes
        return _Window(self._inner.window(nbytes), self._pauses, self._sabotage)

    def signals(self, depth: int = 1) -> Signals:
        return _Signals(self._inner.signals(depth), self._pauses)

    def counters(self, count: int) -> Counters:
        return _Counters(self._inner.counters(count), self._pauses)

    def can_add_to(self, owner: int) -> bool:
        return self._inner.can_add_to(owner)

    def barrier(self, awaited: str) -> None:
        self._pauses.at("barrier")
        self._inner.barrier(awaited)
        self._pauses.at("barrier")

    def check(self) -> None:
        self._inner.check()

    def synchronize(self) -> None:
        self._inner.synchronize()

    def abort(self, reason: str) -> None:
        self._inner.abort(reason)

    def close(self) -> None:
        self._pauses.note_counts()
        self._inner.close()

    def overlapping(self) -> AbstractContextManager[object]:
        return self._inner.overlapping()

    def lane(self, peer: int) -> AbstractContextManager[object]:
        return self._inner.lane(peer)


class _Window(Window):
    def __init__(self, inner: Window, pauses: Pauses, sabotage: str | None) -> None:
        self._inner, self._pauses, self.local = inner, pauses, inner.local
        self._repeats = {_SABOTAGED_ADD: {None: 1, "drop": 0, "double": 2}[sabotage]}
        self._adds = itertools.count()

    def get(self, out: torch.Tensor, owner: int, offset: int) -> None:
        self._pauses.at("get")
        self._inner.get(out, owner, offset)

    def put(self, values: torch.Tensor, owner: int, offset: int) -> None:
        self._pauses.at("put")
        self._inner.put(values, owner, offset)

    def add(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        self._add(self._inner.add, values, owner, offset, scale)

    def add_integers(self, values: torch.Tensor, owner: int, offset: int, scale: float) -> None:
        self._add(self._inner.add_integers, values, owner, offset, scale)

    def _add(self, add: Callable[..., None], *arguments: object) -> None:
        self._pauses.at("add")
        for _ in range(self._repeats.get(next(self._adds), 1)):
            add(*arguments)


class _Signals(Signals):
    def __init__(self, inner: Signals, pauses: Pauses) -> None:
        self._inner, self._pauses = inner, pauses

    def send(self, peer: int, note: bytes = b"") -> None:
        self._pauses.at("signal")
        self._inner.send(peer, note)

    def receive(self, peer: int, awaited: str) -> bytes:
        self._pauses.at("signal")
        return self._inner.receive(peer, awaited)

    def poll(self, timeout_s: float) -> list[int]:
        return self._inner.poll(timeout_s)

    def landed(self, peers: Sequence[int]) -> list[int]:
        return self._inner.landed(peers)

    def peek(self, peer: int) -> list[bytes]:
        return self._inner.peek(peer)


class _Counters(Counters):
    def __init__(self, inner: Counters, pauses: Pauses) -> None:
        self._inner, self._pauses = inner, pauses

    def fetch_add(self, owner: int, index: int, amount: int) -> int:
        self._pauses.at("claim")
        return self._inner.fetch_add(owner, index, amount)


@OBJECTIVES.register("delayed-sft")
@dataclass(frozen=True)
class DelayedSft(Sft):
    """SFT with random pauses before microbatches. It goes with the transport `delayed`."""

    splits_samples = True
    weighs_tokens_equally = True  # As in the undisturbed run, or the fused head would round differently.

    def feed(self, task: Task, services: Services) -> Feed:
        return _Feed(task, _CURRENT.get())


class _Feed(SftFeed):
    def __init__(self, task: Task, pauses: Pauses) -> None:
        super().__init__(task)
        self._pauses = pauses

    def batch(self, step: int) -> Batch:
        batch = _Batch(self._task.train, self._task.batches(step).tolist())
        batch.pauses = self._pauses
        return batch


class _Batch(SftBatch):
    pauses: Pauses

    def terms(self, model: LanguageModel, items: Sequence[int], pack: Packer) -> dict[str, torch.Tensor]:
        self.pauses.at("microbatch")
        return super().terms(model, items, pack)
