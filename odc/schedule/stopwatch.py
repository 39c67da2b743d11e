"""When a rank was computing, read from the GPU's own clock where there is one."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.profiler import record_function
from torch.utils.hooks import RemovableHandle

_TIMED_BLOCKS = 3
_MOST_FORWARDS = 3
"""A layer's backward takes the host about twice its forward, and at most this many times."""


class Mark(NamedTuple):
    """A point in the host's work, and on a GPU the same point in the current stream."""

    host: float
    """On the clock of `time.perf_counter`."""
    event: torch.cuda.Event | None

    @classmethod
    def now(cls, device: torch.device) -> "Mark":
        return cls.on(_current_stream(device))

    @classmethod
    def on(cls, stream: torch.cuda.Stream | None) -> "Mark":
        if event := torch.cuda.Event(enable_timing=True) if stream is not None else None:
            event.record(stream)
        return cls(time.perf_counter(), event)

    def since(self, origin: "Mark") -> float:
        """The device's seconds from `origin` to here. It waits until the device has come here."""
        if self.event is None or origin.event is None:
            return self.host - origin.host
        self.event.synchronize()
        return origin.event.elapsed_time(self.event) / 1000


class Stopwatch:
    """Times stretches of work without making the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stretches: list[list[Mark]] = []  # Each is start, pause, start, pause, ...
        self._open: list[Mark] | None = None
        self._stream: torch.cuda.Stream | None = None  # Looking it up takes longer than a mark does.

    def restart(self) -> Callable[[], list[tuple[float, float]]]:
        """Returns a function that waits for the stretches between now and the next restart.

        It gives the start and end of each in seconds from now, as if its pauses had all come first.
        """
        origin = Mark.now(self._device)
        self._stretches = []
        stretches = self._stretches

        def read() -> list[tuple[float, float]]:
            times = ([mark.since(origin) for mark in marks] for marks in stretches)
            return [(each[-1] - sum(each[1::2]) + sum(each[::2]), each[-1]) for each in times]

        return read

    @contextmanager
    def stretch(self) -> Iterator[None]:
        self._stream = _current_stream(self._device)
        self._open = [Mark.on(self._stream)]
        yield
        self._pause()
        self._stretches.append(self._open)
        self._open = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside is spent waiting for a peer's keys. On a GPU, that is the current stream's time."""
        self._pause()
        with record_function("odc::wait_for_keys"):
            yield
        self._resume()

    def leave_out_collectives(self, unit: nn.Module) -> list[RemovableHandle]:
        """Pause while FSDP2 gathers and reduces, which is where ranks in lockstep wait for each other.

        FSDP2's hooks run on entering a unit in forward, and on entering and leaving it in backward.
        Hooks fire in the order of their registration, so ours can stand on both sides of those.
        """
        return [
            unit.register_forward_pre_hook(self._pause, prepend=True),
            unit.register_forward_pre_hook(self._enter),
            unit.register_forward_hook(lambda _, __, output: on_gradient(output, self._pause), prepend=True),
            unit.register_forward_hook(lambda _, __, output: on_gradient(output, self._resume)),
        ]

    def _enter(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        self._resume()
        on_gradient(args, self._pause)

    def _pause(self, *_: object) -> None:
        if self._open is not None and len(self._open) % 2 == 1:
            self._open.append(Mark.on(self._stream))

    def _resume(self, *_: object) -> None:
        if self._open is not None and len(self._open) % 2 == 0:
            self._open.append(Mark.on(self._stream))


class WeightTimer(Stopwatch):
    """How long FSDP2's gathers and reduces hold up one step's microbatches, on a GPU its compute stream.

    Under ODC they wait for no peer, and count as work. So this is apart from the step's own stopwatch.
    """

    def hooks(self, units: list[nn.Module]) -> ExitStack:
        stack = ExitStack()
        for handle in (handle for unit in units for handle in self.leave_out_collectives(unit)):
            stack.enter_context(handle)
        return stack

    @contextmanager
    def microbatch(self) -> Iterator[None]:
        with self.stretch():
            yield
            self._resume()  # No unit follows the last reduce, to end its pause.

    def read(self) -> float:
        """It waits for the device."""
        pauses = (pair for marks in self._stretches for pair in zip(marks[1::2], marks[2::2], strict=False))
        return sum(resumed.since(paused) for paused, resumed in pauses)


class QueueingTimer:
    """What the host takes to queue a microbatch, or more if it was kept waiting.

    A host that is ahead of its GPU waits: in launches once the GPU's queue is full, and for its gradients to
    land. A step's first layers are free of that, and backward's first ones too unless the model is deep.
    """

    def __init__(self, blocks: list[nn.Module]) -> None:
        self._blocks = blocks
        self.start()

    def hooks(self) -> list[RemovableHandle]:
        if len(self._blocks) < _TIMED_BLOCKS:
            return []
        return [block.register_forward_pre_hook(self._in_forward) for block in self._blocks[1:3]] + [
            block.register_forward_hook(self._watch_backward) for block in self._blocks[-3:-1]
        ]

    def start(self) -> None:
        self._started = time.perf_counter()
        self._entries: tuple[dict[nn.Module, float], ...] = {}, {}  # In forward, and in backward.

    def read(self) -> float:
        passes = [list(each.values()) for each in self._entries]
        forward, backward = (times[1] - times[0] if len(times) > 1 else math.inf for times in passes)
        layer = forward + min(backward, _MOST_FORWARDS * forward)
        # What lies outside the blocks counts as one more.
        return min(time.perf_counter() - self._started, (len(self._blocks) + 1) * layer)

    def _in_forward(self, block: nn.Module, _: object) -> None:
        self._entries[0].setdefault(block, time.perf_counter())

    def _watch_backward(self, block: nn.Module, _: object, output: object) -> None:
        def note(_: torch.Tensor) -> None:
            self._entries[1].setdefault(block, time.perf_counter())

        on_gradient(output, note)


def _current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def on_gradient(value: object, hook: Any) -> None:
    """Call `hook` when backward reaches any tensor in `value`, a module's inputs or its output."""
    for tensor in differentiable(value):
        tensor.register_hook(hook)


def differentiable(value: object) -> list[torch.Tensor]:
    if isinstance(value, tuple | list | dict):
        return [
            t for each in (value.values() if isinstance(value, dict) else value) for t in differentiable(each)
        ]
    return [value] if isinstance(value, torch.Tensor) and value.requires_grad else []
