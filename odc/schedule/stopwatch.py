"""When a rank was computing, read from the GPU's own clock where there is one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Mark = float | torch.cuda.Event


class Stopwatch:
    """Times stretches of work without making the host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._origin: Mark = 0.0
        self._stretches: list[list[Mark]] = []  # Each is start, pause, start, pause, ...
        self._open: list[Mark] | None = None

    def reset(self) -> None:
        self._origin, self._stretches = self._mark(), []

    @contextmanager
    def stretch(self) -> Iterator[None]:
        self._open = [self._mark()]
        yield
        self._pause()
        self._stretches.append(self._open)
        self._open = None

    def read(self) -> list[tuple[float, float]]:
        """Each stretch's start and end in seconds since `reset`, as if its pauses had all come first."""
        if self._stretches and isinstance(last := self._stretches[-1][-1], torch.cuda.Event):
            last.synchronize()
        stretches = [[self._seconds(mark) for mark in marks] for marks in self._stretches]
        return [(times[-1] - (sum(times[1::2]) - sum(times[::2])), times[-1]) for times in stretches]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside is spent waiting for a peer. On a GPU, that is the current stream's time."""
        self._pause()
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
            self._open.append(self._mark())

    def _resume(self, *_: object) -> None:
        if self._open is not None and len(self._open) % 2 == 0:
            self._open.append(self._mark())

    def _mark(self) -> Mark:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Any) -> float:
        origin: Any = self._origin
        return origin.elapsed_time(mark) / 1000 if self._on_gpu else mark - origin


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
