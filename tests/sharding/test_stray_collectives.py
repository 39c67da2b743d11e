"""A collective inside a step that a peer never makes is an error. Those that can finish are left alone."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import odc
from odc.testing import RankPool
from tests.sharding.test_gradients import everyone, work
from tests.sharding.toy import assert_same, twins

WORDS = "Rank 0 called a collective inside engine.step(), but rank 1 ended the step without it"


def straying(folder, how):
    """Rank 0 has one microbatch more, and makes a collective in each. Rank 1 outlives it."""
    rank, value = dist.get_rank(), torch.ones(1)
    os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    model, other_group = twins()[0], dist.new_group()
    try:
        with odc.attach(model) as engine, engine.step():
            for _ in range(2 - rank):
                if how == "blocking":
                    dist.all_reduce(value)
                else:
                    dist.all_reduce(value, group=other_group, async_op=True).wait()
    except odc.CommError as error:
        with pytest.raises(RuntimeError):
            dist.recv(value, 0)  # It fails once rank 0 has ended.
        return str(error)


@pytest.mark.parametrize("how", ["blocking", "asynchronous, on another group"])
def test_a_collective_that_cannot_finish_fails_every_rank(tmp_path, how):
    stuck, waiting = RankPool(2).run_to_the_end(straying, tmp_path, how)
    assert WORDS in waiting
    assert stuck is None
    said = (tmp_path / "0.log").read_text()
    assert WORDS in said
    assert "dist.all_reduce(value" in said


def wait_for_heartbeats(engine, count):
    beats = threading.Semaphore(0)
    engine._exchange._watchdog.checks.append(lambda _: beats.release())
    assert all(beats.acquire(timeout=60) for _ in range(count))


def communicating(how):
    """Rank 2 ends its step at once. Rank 0 stays blocked until rank 1 has let the checks run many times."""
    rank, value = dist.get_rank(), torch.ones(1)
    (model, reference), pair, everybody = twins(), dist.new_group([0, 1]), dist.new_group()
    background = threading.Thread(target=dist.barrier, args=(everybody,))
    with odc.attach(model, timeout_s=12) as engine:
        with engine.step():
            dist.barrier()
            work(model, rank)
            if rank == 1:
                wait_for_heartbeats(engine, 6)
            if how == "point to point" and rank < 2:
                (dist.irecv(value, 1) if rank == 0 else dist.isend(value, 0)).wait()
            if how == "without the idle rank" and rank < 2:
                dist.all_reduce(value, group=pair)
            if how == "on another thread" and rank == 0:
                background.start()
                dist.recv(value, 1)
            if how == "on another thread" and rank == 1:
                dist.send(value, 0)
        if how == "on another thread":
            background.join(60) if rank == 0 else dist.barrier(everybody)
    everyone(reference)
    assert_same(model, reference)


@pytest.mark.parametrize("how", ["point to point", "without the idle rank", "on another thread"])
def test_communication_that_can_finish_is_left_alone(ranks, how):
    ranks(3).run(communicating, how)


def nesting():
    (outer, outer_twin), (inner, inner_twin), counts = twins(), twins(), [1, 1]
    with odc.attach(outer) as first, odc.attach(inner, transport="collective") as second, first.step():
        work(outer, dist.get_rank(), counts=counts)
        with second.step():
            inner(torch.arange(5)).backward()
    everyone(outer_twin, counts=counts)
    inner_twin(torch.arange(5)).backward()
    assert_same(outer, outer_twin)
    assert_same(inner, inner_twin)


def test_the_steps_of_two_engines_nest(ranks):
    ranks(2).run(nesting)
