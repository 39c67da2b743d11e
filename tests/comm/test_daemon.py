"""When the daemon serves a piece that has been issued and has not landed, as on a GPU that is behind."""

import contextlib
import math
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist

from odc.comm.conformance.harness import connected, meet
from odc.comm.daemon import Daemon
from odc.comm.shm import Shm
from odc.sharding.policy import UnitSize, scatters_of


def served_before_landing(connection, kinds, numel):
    """Rank 1 scatters. Returns rank 0's sum while nothing has landed, and once all has."""
    landing = threading.Event()
    with contextlib.closing(Daemon(slot_bytes=256).open(connection, numel, numel)) as sums:
        sums._filled.landed = lambda peers: list(peers) if landing.is_set() else []
        dist.barrier()
        for kind in kinds if connection.group.rank == 1 else ():
            scatter = (
                partial(sums.scatter_lazily, least_gap_s=3600) if kind == "soon" else getattr(sums, kind)
            )
            scatter(torch.ones(2, numel))
        dist.barrier()
        sums.close()  # So that only this thread serves.
        sums._empty_inboxes(0)
        early = sums.local.min().item()
        landing.set()
        sums._empty_inboxes(0)
        sums.flush()
        meet(connection)
        return early, sums.local.min().item()


@pytest.mark.parametrize(
    ("kinds", "numel", "early"),
    [
        (["scatter"], 64, 1),
        (["scatter_lazily", "scatter_lazily"], 64, 0),
        (["scatter_lazily", "scatter"], 64, 2),
        (["scatter", "scatter_lazily"], 64, 1),
        (["scatter_lazily", "soon"], 64, 2),
        (["scatter_lazily"], 300, 1),  # Five pieces
    ],
)
def test_only_lazy_pieces_are_left_until_they_land(ranks, kinds, numel, early):
    sums = ranks(2).run(connected, Shm(), "cpu", 60, served_before_landing, kinds, numel)[0]
    assert sums == (early, len(kinds))


def test_the_units_that_backward_reaches_last_are_lazy_only_if_those_that_follow_take_long():
    class Sums:
        def scatter_lazily(self, least_gap_s):
            return least_gap_s

    units = [UnitSize(8, numel) for numel in (0, 4, 4, 4, 4, 4)]  # As under LoRA, the root is frozen.
    gaps = [scatter() for scatter in scatters_of(Sums(), units)[1:]]
    assert gaps == pytest.approx([math.inf, 0.03, 0.015, 0, 0])
