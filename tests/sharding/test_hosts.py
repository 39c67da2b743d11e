"""Hybrid sharding and the host cache on two test hosts, by the counters of the link between them."""

import copy
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import odc
from odc.launch.rendezvous import join
from tests.sharding.toy import assert_same
from tools.hosts import Hosts, own_traffic, why_unavailable

WIDTH, LAYERS = 384, 3
HALF_THE_MODEL = 4 * LAYERS * WIDTH * (WIDTH + 1) / 2
NETWORKS = ("nixl", "mpi")
SHARDINGS = {"hybrid": {"type": "hybrid"}, "cache": {"type": "full", "host_cache_gib": 1}}
STEPS = [[1, 0, 0, 1], [3, 1, 2, 2]]
"""Each rank's microbatches. Both hosts run 1, and then 4."""


def work(model, rank, count, scale=1.0):
    for index in range(count):
        rows = torch.randn(2 + rank, WIDTH, generator=torch.Generator().manual_seed(10 * rank + index))
        (model(rows).square().sum() * scale).backward()


def train(sharding, network):
    """The bytes that enter this rank's host in each of STEPS, whose gradients must be one process's."""
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model, received = copy.deepcopy(reference), []
    for unit in (*model, model):
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (4,)))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
    with odc.attach(model, transport={"type": "auto", "network": network}, sharding=sharding) as engine:
        for counts in STEPS:
            before = own_traffic().received
            dist.barrier()
            with engine.step():
                work(model, dist.get_rank(), counts[dist.get_rank()])
            dist.barrier()
            received.append(own_traffic().received - before)
            for rank, count in enumerate(counts):
                work(reference, rank, count, 1 / 4)
            assert_same(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return received


@pytest.fixture(scope="module")
def received(tmp_path_factory):
    if missing := [name for name in ("nixl", "mpi4py") if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    if reason := why_unavailable():
        pytest.skip(reason)
    results = tmp_path_factory.mktemp("hosts") / "received.json"
    with Hosts(2) as hosts:
        done = hosts.launch("mpirun", [2, 2], ["-m", __name__, str(results)], timeout_s=240)
    assert done.returncode == 0, done.stdout
    return json.loads(results.read_text())


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.slow
def test_under_hybrid_weights_and_gradients_cross_once(received, network):
    for nbytes in received["hybrid"][network]:
        assert 1 <= nbytes / (2 * HALF_THE_MODEL) <= 1.1


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.slow
def test_with_the_cache_weights_cross_once_and_gradients_for_each_microbatch(received, network):
    for nbytes, microbatches in zip(received["cache"][network], (1, 4), strict=True):
        assert 0 <= nbytes / HALF_THE_MODEL - (1 + microbatches) <= 0.25


if __name__ == "__main__":
    join("mpirun")
    figures = {name: {net: train(sharding, net) for net in NETWORKS} for name, sharding in SHARDINGS.items()}
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(figures))
    dist.destroy_process_group()
