"""The records of each step: metrics.jsonl, trace.json and TensorBoard."""

import contextlib
import json
import math
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from odc.balance import Timeline, draw_timelines
from odc.errors import OdcError
from odc.training.records.files import sync
from odc.training.trainer import StepResult


class Recorder:
    """Continues after step `done`, and drops what an earlier attempt recorded beyond it.

    metrics.jsonl and trace.json are complete after every step, with one line for each.
    """

    def __init__(self, folder: Path, steps: int, done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder, self._steps = folder, steps
        self._metrics, self._trace = folder / "metrics.jsonl", folder / "trace.json"
        _cut_lines(self._metrics, lambda line: json.loads(line)["step"] <= done)
        last = _cut_lines(self._trace, lambda line: _events(line)[-1]["args"]["step"] <= done)
        self._elapsed = 0.0
        if last:
            self._elapsed = max(event["ts"] + event["dur"] for event in _events(last) if "ts" in event) / 1e6
            with self._trace.open("ab") as file:
                file.write(b"]")
        earlier = list(folder.glob("tensorboard/events.out.tfevents.*"))
        for events in earlier:
            _cut_events(events, done)
        # `purge_step` tells a TensorBoard that has already read the dropped steps.
        purge_step = done + 1 if earlier else None
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step, flush_secs=10)
        self._origin: float | None = None

    def record(self, result: StepResult) -> None:
        with self._writing():
            self._record(result)

    def flush(self) -> None:
        """Before a checkpoint, whose steps are never recorded again."""
        with self._writing():
            self._board.flush()
            sync(self._metrics, self._trace)

    def close(self) -> None:
        with self._writing():
            self._board.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OdcError(f"Cannot write the metrics in {self._folder}: {error.strerror}.") from None

    def _record(self, result: StepResult) -> None:
        step, timeline = result.step, result.timeline
        # JSON has no NaN.
        line = {"step": step} | {k: v if math.isfinite(v) else None for k, v in result.metrics.items()}
        with self._metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")
        for name, value in (result.metrics | _by_rank(timeline)).items():
            self._board.add_scalar(name, value, step)
        is_first = self._origin is None
        self._origin = self._origin or result.started - self._elapsed
        events = timeline.trace_events(result.started - self._origin, step)
        self._append_trace([event for event in events if is_first or event["ph"] != "M"])
        # Every rank waits while this one draws, so only steps 10, 100, ... and the last get a picture.
        if step == self._steps or (step > 1 and math.log10(step).is_integer()):
            self._board.add_figure("timeline", draw_timelines({f"Step {step}": timeline}), step, close=False)

    def _append_trace(self, events: list[dict[str, Any]]) -> None:
        with self._trace.open("ab") as file:
            if size := file.tell():
                file.truncate(size - 1)  # The closing bracket.
            file.write((("," if size else "[") + ",".join(map(json.dumps, events)) + "\n]").encode())


def _events(line: bytes) -> list[dict[str, Any]]:
    return json.loads(b"[" + line[1:] + b"]")


def _cut_lines(path: Path, is_kept: Callable[[bytes], bool]) -> bytes:
    """Cut the file before its first line that is torn or not kept, and return the line before that."""
    size, last = 0, b""
    if path.exists():
        with path.open("rb") as file, contextlib.suppress(ValueError, LookupError):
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
