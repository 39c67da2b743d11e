"""What the two ranks of the primitives' benchmark run. One reads from and adds to the other's memory."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from odc.comm import ACCUMULATORS, TRANSPORTS, Connection, Shards, Sums
from odc.launch.world import World

OWNER, SENDER = 0, 1
BUFFERS = 4  # Used in turn, so that none is still in a cache when its turn comes again.
_HEAD_START_CYCLES = 10_000_000  # About 5 ms.

Operation = Callable[[range], None]
"""Moves each of the buffers with these numbers, and orders that before whatever is issued next."""


def run(world: World, settings: dict[str, Any], _: Path) -> Iterator[dict[str, Any]]:
    """Yields the times of the operations for each dtype, then the owner's speed under traffic."""
    group = world.group
    dtypes = [torch.float32, torch.bfloat16] if world.device.type == "cuda" else [torch.float32]
    with closing(TRANSPORTS.create("auto").connect(group)) as connection:
        for dtype in dtypes:
            with ExitStack() as stack:
                operations = _operations(connection, settings["nbytes"], dtype, stack)
                seconds: dict[str, list[float]] = {name: [] for name in operations}
                if group.rank == SENDER:
                    for _repeat in range(1 + settings["repeats"]):
                        for name, operation in operations.items():
                            seconds[name].append(_time(operation, world.device))
                warm = {name: times[1:] for name, times in group.exchange(seconds)[SENDER].items()}
                yield {"dtype": str(dtype).removeprefix("torch."), "seconds": warm}
                if dtype is dtypes[-1]:  # The one that training sends.
                    yield {"serving": _serve(world, operations, dtype, settings)}


def _operations(
    connection: Connection, nbytes: int, dtype: torch.dtype, stack: ExitStack
) -> dict[str, Operation]:
    group, numel = connection.group, nbytes // dtype.itemsize
    values = torch.ones(BUFFERS, numel, dtype=dtype, device=group.device).unbind()
    gathered = torch.zeros(BUFFERS, group.size, numel, dtype=dtype, device=group.device).unbind()
    totals = torch.zeros(BUFFERS, numel, device=group.device).unbind()
    shards = Shards(connection, [nbytes] * BUFFERS)
    for number, shard in enumerate(values):
        shards.publish(number, shard)

    def copy(numbers: range) -> None:
        for number in numbers:
            gathered[number][OWNER].copy_(values[number])

    def gather(numbers: range) -> None:
        for number in numbers:
            shards.gather(number, gathered[number], own=False)

    def add(numbers: range) -> None:
        for number in numbers:
            totals[number].add_(values[number])

    def accumulate(sums: Sums, numbers: range) -> None:
        for number in numbers:
            sums.add({OWNER: values[number]}, number * numel)
        sums.flush()

    operations: dict[str, Operation] = {"copy": copy, "gather": gather, "add": add}
    can_add = all(group.exchange(connection.can_add_to(group.peers[0])))
    for name in ["direct", "daemon"] if can_add else ["daemon"]:
        sums = ACCUMULATORS.create(name).open(connection, BUFFERS * numel, numel)
        operations[name] = partial(accumulate, stack.enter_context(closing(sums)))
    connection.barrier("publish")
    connection.synchronize()
    return operations


def _time(operation: Operation, device: torch.device) -> float:
    """Seconds for one buffer."""
    if device.type == "cpu":
        started = time.perf_counter()
        operation(range(BUFFERS))
        return (time.perf_counter() - started) / BUFFERS
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The host runs ahead, as in training: a launch takes it about as long as the copy takes the GPU.
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    operation(range(BUFFERS))
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / BUFFERS


def _serve(
    world: World, operations: dict[str, Operation], dtype: torch.dtype, settings: dict[str, Any]
) -> dict[str, list[list[float]]]:
    """For each kind of traffic and each round: the owner's products and the sender's bytes in a second."""
    on_gpu, seconds, nbytes = world.device.type == "cuda", settings["seconds"], settings["nbytes"]
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    side = 4096 if on_gpu else 512
    matrix = torch.randn(side, side, dtype=dtype, device=world.device)
    product = torch.empty_like(matrix)

    def compute(seconds: float) -> float:
        started, products = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(8 if on_gpu else 1):
                torch.mm(matrix, matrix, out=product)
                products += 1
            synchronize()
        return products / (time.perf_counter() - started)

    def send(operation: Operation) -> float:
        started, sent = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            operation(range(sent % BUFFERS, sent % BUFFERS + 1))
            synchronize()
            sent += 1
            due = min(sent * nbytes / settings["bytes_per_s"], seconds)
            time.sleep(max(0.0, started + due - time.perf_counter()))
        return sent * nbytes / (time.perf_counter() - started)

    if world.group.rank == OWNER:
        compute(seconds)  # Until its clock has settled.
    kinds = ["none", *(name for name in operations if name not in ("copy", "add"))]
    rates: dict[str, list[list[float]]] = {kind: [] for kind in kinds}
    world.group.exchange(None)
    for _ in range(settings["rounds"]):
        for kind in kinds:
            if world.group.rank == OWNER:
                rate = compute(seconds)
            else:
                rate = 0.0 if kind == "none" else send(operations[kind])
            rates[kind].append(world.group.exchange(rate))
    return rates
