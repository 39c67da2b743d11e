"""What each rank of the capped-link benchmark runs. Its arguments are the settings and the results' file."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import odc
from odc.balance import COST_MODELS, DISTRIBUTIONS, POLICIES, Workload, make_plan
from odc.balance.simulate.links import Cluster, Link, Scheme, estimate
from odc.cli.cluster import size_of, work_of
from odc.comm import Connection, Shards
from odc.launch.launchers import find_launcher
from odc.launch.rendezvous import join
from odc.models import ModelSource, pack
from tools.hosts import own_traffic

SOURCE = ModelSource.from_preset("small", vocab_size=1024)
CPU = torch.device("cpu")
_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_PAYLOAD = 1448 / 1514  # Of an Ethernet frame under TCP. The cap counts whole frames.
_MEMORY_BYTES_PER_S = 5e9  # Any figure this far above the cap gives the same prediction.

LAYOUTS = {
    "FSDP2": Scheme(collective=True),
    "FSDP2, once a step": Scheme(collective=True, resident=True),
    "HSDP": Scheme(collective=True, by_host=True),
    "HSDP, once a step": Scheme(collective=True, by_host=True, resident=True),
    "ODC full": Scheme(),
    "ODC full, host cache": Scheme(cache_bytes=2**30),
    "ODC hybrid": Scheme(by_host=True),
}
IN_BF16 = {
    "HSDP, bf16 sums": Scheme(collective=True, by_host=True, sum_itemsize=2),
    "ODC hybrid, bf16 sums": Scheme(by_host=True, sum_itemsize=2),
}


@dataclass(frozen=True)
class Step:
    workload: Workload
    samples: list[np.ndarray]

    def backward(self, model: Any, microbatch: Sequence[int]) -> None:
        batch = pack([(self.samples[index],) * 2 for index in microbatch], CPU)
        (-model(batch).sum() / sum(self.workload.lengths)).backward()


def policy_of(layout: Scheme) -> Any:
    return POLICIES.create("lb-micro" if layout.collective else "lb-mini")


def new_model() -> Any:
    model = SOURCE.build().to_empty(device=CPU)
    model.initialize(0)
    return model


class Variant:
    """The model in one layout, with its optimizer."""

    def __init__(
        self, layout: Scheme, mesh: DeviceMesh, network: str, itemsize: int, cleanup: ExitStack
    ) -> None:
        self.layout, self.model, self.engine = layout, new_model(), None
        wire = _DTYPES[layout.sum_itemsize if layout.collective else itemsize]
        precision = MixedPrecisionPolicy(_DTYPES[itemsize], wire, cast_forward_inputs=False)
        reshard = False if layout.resident else None
        for unit in (*self.model.units(), self.model):
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        if not layout.collective:
            sharding: dict[str, Any] = {"type": "full", "host_cache_gib": layout.cache_bytes / 2**30}
            if layout.by_host:
                sharding = {"type": "hybrid", "gradient_dtype": {2: "bf16", 4: "fp32"}[layout.sum_itemsize]}
            transport = {"type": "auto", "network": network}
            self.engine = cleanup.enter_context(
                odc.attach(self.model, transport=transport, sharding=sharding)
            )

    def backward(self, step: Step) -> None:
        plan = make_plan(policy_of(self.layout), step.workload)
        mine = (plan if self.engine else plan.padded()).ranks[dist.get_rank()]
        self.optimizer.zero_grad()
        with self.engine.step() if self.engine else nullcontext():
            for number, microbatch in enumerate(mine, start=1):
                is_last = number == len(mine)
                if self.layout.resident:
                    self.model.set_requires_gradient_sync(is_last)
                    self.model.set_reshard_after_backward(is_last)
                elif self.layout.collective and self.layout.by_host:
                    self.model.set_requires_all_reduce(is_last)
                step.backward(self.model, microbatch)

    def train(self, step: Step) -> None:
        self.backward(step)
        self.optimizer.step()


def draw_steps(settings: dict[str, Any], crossover: float) -> list[Step]:
    """Lengths are longalign-like, scaled down."""
    ranks, longest, source = dist.get_world_size(), settings["longest"], DISTRIBUTIONS["longalign-like"]
    cost, steps = COST_MODELS.create("flops").for_model(crossover), []
    for seed in range(settings["steps"]):
        drawn = source.sample(ranks * settings["samples_per_rank"], seed)
        lengths = tuple(max(2, length * longest // source.longest) for length in drawn)
        tokens = np.random.default_rng(seed)
        samples = [tokens.integers(SOURCE.config["vocab_size"], size=length) for length in lengths]
        steps.append(Step(Workload(lengths, ranks, longest, cost), samples))
    return steps


def gradient_error(variant: Variant, step: Step, expected: torch.Tensor) -> float:
    """Relative to the gradient of one process in fp32."""
    variant.backward(step)
    got = torch.cat([p.grad.full_tensor().flatten() for p in variant.model.parameters()])
    return float((got * dist.get_world_size() - expected).norm() / expected.norm())


def measure(run: Callable[[Any], object], arguments: Sequence[Any]) -> tuple[float, float]:
    """The seconds, and the bytes into the average host, of the average call on all ranks."""
    dist.barrier()
    received, started = own_traffic().received, time.perf_counter()
    for argument in arguments:
        run(argument)
    dist.barrier()
    figures = torch.tensor([time.perf_counter() - started, own_traffic().received - received]).double()
    dist.all_reduce(figures)
    seconds, nbytes = (figures / dist.get_world_size() / len(arguments)).tolist()
    return seconds, nbytes


def gather_rate(connection: Connection, per_host: int, nbytes: int) -> float:
    """The payload that enters a host each second while all ranks gather."""
    size = connection.group.size
    shards, out = Shards(connection, [nbytes]), torch.empty(size * nbytes, dtype=torch.uint8)
    seconds, _ = measure(partial(shards.gather, 0), [out] * 2)
    return per_host * (size - per_host) * nbytes / seconds


def simulate(layout: Scheme, steps: list[Step], settings: dict[str, Any], size: Any, compute: float) -> Any:
    """The simulator knows only the cap, the model's size and how long a step takes without the link."""
    slowest = [max(map(sum, work_of(policy_of(Scheme()), step.workload, 1.0))) for step in steps]
    work = [work_of(policy_of(layout), s.workload, compute / statistics.fmean(slowest)) for s in steps]
    links = Link(_MEMORY_BYTES_PER_S), Link(_PAYLOAD * settings["bytes_per_s"])
    cluster = Cluster(dist.get_world_size(), settings["ranks_per_host"], *links, overlap=0, gloo=True)
    return estimate(layout, work, size, cluster)


def run(settings: dict[str, Any], cleanup: ExitStack) -> dict[str, Any]:
    itemsize = 2 if settings["dtype"] == "bf16" else 4
    layouts = LAYOUTS | (IN_BF16 if itemsize == 2 else {})
    ranks, per_host = dist.get_world_size(), settings["ranks_per_host"]
    flat = init_device_mesh("cpu", (ranks,))
    grid = init_device_mesh("cpu", (ranks // per_host, per_host), mesh_dim_names=("hosts", "inside"))
    build = partial(Variant, network=settings["network"], itemsize=itemsize, cleanup=cleanup)
    variants = {
        n: build(each, grid if each.collective and each.by_host else flat) for n, each in layouts.items()
    }
    apart = build(Scheme(), grid["inside"])  # Each host on its own: a step without the link.
    alone = new_model()
    steps, size = draw_steps(settings, alone.flops.crossover), size_of(alone, itemsize, settings["longest"])
    steps[0].backward(alone, range(len(steps[0].samples)))
    expected = torch.cat([p.grad.flatten() for p in alone.parameters()])
    apart.train(steps[0])

    results: dict[str, dict[str, Any]] = {}
    for name, variant in variants.items():  # This is also the warm-up.
        error = gradient_error(variant, steps[0], expected)
        variant.optimizer.step()
        results[name] = {"layout": asdict(variant.layout), "gradient_error": error}
    computing, load = [], []
    for repeat in range(settings["repeats"]):
        for name in list(variants)[:: -1 if repeat % 2 else 1]:
            seconds, nbytes = measure(variants[name].train, steps)
            results[name].setdefault("seconds", []).append(seconds)
            results[name].setdefault("link_bytes", []).append(nbytes)
            computing.append(measure(apart.train, steps)[0])
            load.append(os.getloadavg()[0])
    for name, layout in layouts.items():
        simulated = simulate(layout, steps, settings, size, statistics.median(computing))
        results[name] |= {
            "simulated_seconds": simulated.seconds,
            "simulated_link_bytes": simulated.link_bytes,
        }

    engine = variants["ODC full"].engine
    assert engine is not None
    assert engine.connection is not None
    counts = [len(rank) for step in steps for rank in work_of(policy_of(Scheme()), step.workload, 1.0)]
    shard_bytes = int(2 * settings["bytes_per_s"] / per_host**2)  # A gather of two seconds.
    return {
        "variants": results,
        "parameters": size.parameters,
        "microbatches": statistics.fmean(counts),
        "transport": engine.connection.description,
        "gather_bytes_per_s": gather_rate(engine.connection, per_host, shard_bytes),
        "compute_seconds": computing,
        "load": load,
    }


if __name__ == "__main__":
    join(find_launcher(os.environ) or "torchrun")
    with ExitStack() as stack:
        measured = run(json.loads(sys.argv[1]), stack)
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(measured))
    dist.destroy_process_group()
