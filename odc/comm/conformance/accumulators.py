"""Scatter-accumulate. All values are small integers, so every sum must be exact."""

import contextlib
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import pytest
import torch
import torch.distributed as dist

from odc.comm import ACCUMULATORS, Accumulator, Connection, Sums
from odc.comm.conformance.harness import Suite, dawdle, meet, pattern
from odc.testing import RankPool

_USUAL_NUMEL = 40_000


class AccumulatorSuite(Suite):
    """Set `accumulator`, `transport`, or both, and `device` to "cuda" for GPU memory."""

    accumulator: ClassVar[str | Accumulator] = "daemon"
    steps: ClassVar[int] = 2000
    """Of the many-senders test."""

    def check(
        self,
        pool: RankPool,
        check: Callable[..., Any],
        numel: int,
        *args: Any,
        dtype: torch.dtype = torch.float32,
    ) -> list[Any]:
        return self.run(pool, _opened, ACCUMULATORS.create(self.accumulator), numel, dtype, check, *args)

    @pytest.mark.parametrize("numel", [0, 1, 1001, 25 * _USUAL_NUMEL + 3])
    def test_any_size_and_dtype_is_summed(self, pool: RankPool, numel: int) -> None:
        assert all(self.check(pool, _sums, numel + 5))

    def test_sums_are_fp32_whatever_the_wire_carries(self, pool: RankPool) -> None:
        assert self.check(pool, _adds_ones_to_256, 1)[0] == 320

    def test_integer_sums_keep_every_bit(self, pool: RankPool) -> None:
        assert all(self.check(pool, _sums_integers, 3 * _USUAL_NUMEL + 1, dtype=torch.int64))

    def test_many_senders_to_one_owner_lose_and_double_nothing(self, pool: RankPool) -> None:
        assert self.check(pool, _many_senders, 3 * _USUAL_NUMEL, self.steps)[0] == 0

    def test_lazy_adds_arrive_too(self, pool: RankPool) -> None:
        assert all(self.check(pool, _scatters_lazily, _USUAL_NUMEL // 2))

    def test_an_owner_may_synchronize_and_empty_its_cache_with_full_inboxes(self, pool: RankPool) -> None:
        assert all(self.check(pool, _synchronizes_under_load, 10 * _USUAL_NUMEL))

    def test_an_owner_takes_no_part(self, pool: RankPool) -> None:
        assert self.check(pool, _adds_to_absent_owner, 10 * _USUAL_NUMEL)[0]


def _opened(
    connection: Connection,
    accumulator: Accumulator,
    numel: int,
    dtype: torch.dtype,
    check: Callable[..., Any],
    *args: Any,
) -> Any:
    with contextlib.closing(accumulator.open(connection, numel, _USUAL_NUMEL, dtype)) as sums:
        return check(connection, sums, *args)


def _settle(connection: Connection, sums: Sums) -> None:
    sums.flush()
    meet(connection)


def _sums(connection: Connection, sums: Sums) -> bool:
    group, numel = connection.group, len(sums.local) - 5
    expected = torch.zeros_like(sums.local)
    for start, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16)):
        rows = [pattern(group.rank + 2 * owner, numel, dtype, group.device) for owner in range(group.size)]
        sums.scatter(torch.stack(rows), start, scale=0.5)
        for sender in range(group.size):
            expected[start : start + numel] += (
                pattern(sender + 2 * group.rank, numel, dtype, group.device) / 2
            )
    _settle(connection, sums)
    return torch.equal(sums.local, expected)


def _sums_integers(connection: Connection, sums: Sums) -> bool:
    group, numel, large = connection.group, len(sums.local) - 1, 2**55 + 1
    values = pattern(0, numel, torch.int64, group.device) - 15
    rows = values.expand(group.size, numel).contiguous()
    sums.scatter(rows * large, 1)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        sums.scatter(rows.to(dtype), 1, scale=2.0**40)
    sums.scatter(rows.float(), 1, scale=0.25)
    _settle(connection, sums)
    each = values * (large + 3 * 2**40) + values.div(4, rounding_mode="trunc")
    return int(sums.local[0]) == 0 and torch.equal(sums.local[1:], each * group.size)


def _adds_ones_to_256(connection: Connection, sums: Sums) -> float:
    group = connection.group
    if group.rank == group.size - 1:
        for value in [256] + [1] * 64:
            sums.add({0: torch.full((1,), value, dtype=torch.bfloat16, device=group.device)})
    _settle(connection, sums)
    return float(sums.local)


def _many_senders(connection: Connection, sums: Sums, steps: int) -> int:
    """The number of wrong sums. Every rank draws every rank's adds, so that the owner knows the answer."""
    group, numel = connection.group, len(sums.local)
    script, delays = random.Random(0), random.Random(group.rank)
    source = pattern(0, numel, torch.float32, group.device)
    wrong = torch.zeros((), device=group.device)
    for _ in range(steps):
        expected = torch.zeros_like(source)
        for sender in range(group.size):
            for _ in range(script.randrange(4)):
                start, stop = sorted(script.randrange(numel + 1) for _ in range(2))
                scale = script.randrange(1, 5)
                if sender == group.rank:
                    dawdle(delays, group.device)
                    sums.add({0: source[: stop - start]}, start, scale)
                if group.rank == 0:
                    expected[start:stop].add_(source[: stop - start], alpha=scale)
        sums.flush()
        connection.barrier("settle")
        if group.rank == 0:
            wrong += (sums.local != expected).sum()
            sums.local.zero_()
        connection.barrier("begin the next step")
    connection.synchronize()
    return int(wrong)


def _scatters_lazily(connection: Connection, sums: Sums) -> bool:
    """Some steps end with a lazy add, which nothing but its landing brings on."""
    group, delays, total = connection.group, random.Random(connection.group.rank), 0
    rows = torch.ones(group.size, len(sums.local), device=group.device)
    for step in range(8):
        for number in range(1, 8):
            dawdle(delays, group.device)
            lazily = partial(sums.scatter_lazily, least_gap_s=math.inf if number == step + 1 else 0.0)
            (sums.scatter if number == step else lazily)(rows, scale=number)
            total += number * group.size
        _settle(connection, sums)
    return bool((sums.local == total).all())


def _synchronizes_under_load(connection: Connection, sums: Sums) -> bool:
    """All ranks at once send many inboxes' worth, then make the calls that wait for the whole device."""
    group, numel = connection.group, len(sums.local)
    rows = torch.ones(group.size, numel, device=group.device)
    first_uses = (torch.erfinv, torch.digamma, torch.sinc, torch.i0, torch.lgamma)
    for turn, first_use in enumerate(first_uses):
        if group.device.type == "cuda":
            torch.empty(2**26, device=group.device)  # For `empty_cache` to free.
            torch.cuda._sleep(20_000_000 * (1 + (group.rank + turn) % 2))  # So that the inboxes stay full.
        sums.scatter(rows)
        if turn % 2:
            first_use(rows)  # Loads a kernel.
        torch.cuda.empty_cache()
        if group.device.type == "cuda":
            torch.cuda.synchronize()
    _settle(connection, sums)
    return bool((sums.local == len(first_uses) * group.size).all())


def _adds_to_absent_owner(connection: Connection, sums: Sums) -> bool:
    group = connection.group
    if group.rank != 0:
        sums.add({0: torch.ones_like(sums.local)})
        sums.flush()
        connection.synchronize()
    dist.barrier()  # Rank 0 sits here until all of it has been added.
    _settle(connection, sums)
    return bool((sums.local == group.size - 1).all())
