"""The records of each step: metrics.jsonl, trace.json and TensorBoard."""

import contextlib
import json
import math
import os
import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from odc.balance import Timeline, draw_timelines
from odc.errors import printable
from odc.launch.terminal import warn
from odc.training.records.files import sync
from odc.training.trainer import StepResult

_EVENT_FILES = "events.out.tfevents.*"


class Recorder:
    """Continues after step `done`, and drops what an earlier attempt recorded beyond it.

    A log never ends a run. One that cannot be written stops with a warning, and so does one that would grow
    into the room that saving needs: together they stay within `spare_bytes`.
    """

    def __init__(self, folder: Path, steps: int, done: int, spare_bytes: float) -> None:
        self._folder, self._spare_bytes = folder, spare_bytes
        self._logs: dict[str, _Log] = {}
        self._stopped: set[str] = set()
        for kind in (_Metrics, _Trace, _Board):
            with self._stopping_on_error(kind.name):
                self._logs[kind.name] = kind(folder / kind.name, steps, done)
        self._opened = list(self._logs.values())
        self._first_bytes = self._bytes()

    def record(self, result: StepResult) -> None:
        grown = self._bytes() - self._first_bytes
        for name, log in list(self._logs.items()):
            if grown > log.share * self._spare_bytes:
                self._stop(name, "the disk space that is left is needed for saving")
                continue
            with self._stopping_on_error(name):
                log.record(result)

    def flush(self) -> None:
        """Before a checkpoint, whose steps are never recorded again."""
        for name, log in list(self._logs.items()):
            with self._stopping_on_error(name):
                log.flush()

    def close(self) -> None:
        for log in self._opened:
            with self._stopping_on_error(log.name):
                log.close()

    def _bytes(self) -> int:
        total = 0
        for file in (file for log in self._opened for file in log.files):
            with contextlib.suppress(OSError):
                total += file.stat().st_size
        return total

    @contextlib.contextmanager
    def _stopping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorBoard and matplotlib raise errors of many classes.
            self._stop(name, str(error))

    def _stop(self, name: str, reason: str) -> None:
        if name not in self._stopped:
            warn(f"{self._folder / name} is no longer written: {reason}. The run goes on.")
        self._stopped.add(name)
        self._logs.pop(name, None)


class _Log(ABC):
    name: ClassVar[str]
    share: ClassVar[float] = 0.5
    """It stops once all logs together have taken this share of the spare disk space."""
    files: list[Path]

    @abstractmethod
    def record(self, result: StepResult) -> None: ...

    def flush(self) -> None:
        sync(*self.files)

    def close(self) -> None:  # noqa: B027  (most logs keep no file open)
        pass


class _Metrics(_Log):
    """One line a step. It is the smallest log and the most useful, so it is the last to stop."""

    name, share = "metrics.jsonl", 0.9

    def __init__(self, path: Path, steps: int, done: int) -> None:
        self.files = [path]
        _cut_lines(path, lambda line: json.loads(line)["step"] <= done)

    def record(self, result: StepResult) -> None:
        finite = {k: v if math.isfinite(v) else None for k, v in result.metrics.items()}  # JSON has no NaN.
        _append(self.files[0], json.dumps({"step": result.step} | finite) + "\n")


class _Trace(_Log):
    """One JSON list, with a line for each step, that is complete after every step."""

    name = "trace.json"

    def __init__(self, path: Path, steps: int, done: int) -> None:
        self.files = [path]
        last = _cut_lines(path, lambda line: _events(line)[-1]["args"]["step"] <= done)
        self._elapsed, self._is_empty = 0.0, not last
        self._origin: float | None = None
        if last:
            self._elapsed = max(event["ts"] + event["dur"] for event in _events(last) if "ts" in event) / 1e6
            _append(path, "]")

    def record(self, result: StepResult) -> None:
        is_first = self._origin is None
        self._origin = self._origin or result.started - self._elapsed
        events = result.timeline.trace_events(result.started - self._origin, result.step)
        line = ",".join(json.dumps(event) for event in events if is_first or event["ph"] != "M")
        opening, replacing = ("[", b"") if self._is_empty else (",", b"]")
        _append(self.files[0], f"{opening}{line}\n]", replacing)
        self._is_empty = False


class _Board(_Log):
    name = "tensorboard"

    def __init__(self, path: Path, steps: int, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        earlier = set(path.glob(_EVENT_FILES))
        for events in earlier:
            _cut_events(events, done)
        # `purge_step` tells a TensorBoard that has already read the dropped steps.
        self._writer = SummaryWriter(str(path), purge_step=done + 1 if earlier else None, flush_secs=10)
        self.files, self._steps = list(set(path.glob(_EVENT_FILES)) - earlier), steps

    def record(self, result: StepResult) -> None:
        step, timeline = result.step, result.timeline
        for name, value in (result.metrics | _by_rank(timeline)).items():
            self._writer.add_scalar(printable(name), value, step)
        # Every rank waits while this one draws, so only steps 10, 100, ... and the last get a picture.
        if step == self._steps or (step > 1 and math.log10(step).is_integer()):
            self._writer.add_figure("timeline", draw_timelines({f"Step {step}": timeline}), step, close=False)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _append(path: Path, text: str, replacing: bytes = b"") -> None:
    """Write `text` in place of `replacing`, with which the file ends. A failure changes nothing."""
    path.touch()
    with path.open("r+b", buffering=0) as file:
        start, data = file.seek(-len(replacing), os.SEEK_END), text.encode()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(start + len(replacing))
            os.pwrite(file.fileno(), replacing, start)
            raise


def _events(line: bytes) -> list[dict[str, Any]]:
    return json.loads(b"[" + line[1:] + b"]")


def _cut_lines(path: Path, is_kept: Callable[[bytes], bool]) -> bytes:
    """Cut the file before its first line that is torn or not kept, and return the line before that."""
    size, last = 0, b""
    if path.exists():
        with path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
            for line in file:
                if not (line.endswith(b"\n") and is_kept(line)):
                    break
                size, last = size + len(line), line
        os.truncate(path, size)
    return last


def _cut_events(path: Path, done: int) -> None:
    """The same for TensorBoard's records: 8 bytes of length, 4 of checksum, the event, 4 of checksum."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size, whole = 0, path.stat().st_size
    with path.open("rb") as file, contextlib.suppress(struct.error, DecodeError):
        while size + 16 + (length := struct.unpack("<Q4x", file.read(12))[0]) <= whole:
            if Event.FromString(file.read(length + 4)[:length]).step > done:
                break
            size += 16 + length
    os.truncate(path, size)


def _by_rank(timeline: Timeline) -> dict[str, float]:
    counts = Counter(span.rank for span in timeline.spans)
    values: dict[str, float] = {}
    for rank, busy in enumerate(timeline.busy):
        values[f"rank_busy_s/{rank}"] = busy
        values[f"rank_idle/{rank}"] = 1 - busy / timeline.duration
        values[f"rank_microbatches/{rank}"] = counts[rank]
    return values
