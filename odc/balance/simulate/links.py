"""What communication adds to a simulated step, and the memory that each way of sharding needs.

Sizes are in bytes and times in seconds. Every link carries its bandwidth in both directions at once.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from odc.errors import UsageError

Work = Sequence[Sequence[float]]
"""For each rank, how long each of its microbatches computes."""

_FP32 = 4
_OPTIMIZER_BYTES = 3 * _FP32  # Master weights and AdamW's two moments.
_BACKWARD = 2 / 3  # Its share of a microbatch.
_WORTH_MEMORY = 1.02  # The speed-up for which a scheme is recommended over a smaller one.


@dataclass(frozen=True)
class Link:
    bandwidth: float
    latency: float = 0.0
    """The time that one transfer takes to start."""

    def time(self, nbytes: float, transfers: float) -> float:
        return nbytes / self.bandwidth + transfers * self.latency


@dataclass(frozen=True)
class Cluster:
    """Equal hosts, each with consecutive ranks."""

    ranks: int
    ranks_per_host: int
    inside: Link
    """Each rank's own, to the rest of its host."""
    between: Link
    """Each host's, which its ranks share."""
    memory: float = math.inf
    """The bytes that one rank has."""
    overlap: float = 1.0
    """The share of communication that can run beside computation: 1 on GPUs and 0 on the CPU."""
    gloo: bool = False
    """Whether collectives are gloo's, whose reduce-scatter is a whole all-reduce, rather than NCCL's."""

    def __post_init__(self) -> None:
        if self.ranks % self.ranks_per_host:
            raise UsageError(f"{self.ranks} ranks do not make whole hosts of {self.ranks_per_host}.")

    @property
    def hosts(self) -> int:
        return self.ranks // self.ranks_per_host


@dataclass(frozen=True)
class ModelSize:
    layers: int
    layer_parameters: float
    """The parameters in one layer. Each is gathered for forward, and again for backward."""
    root_parameters: float
    """Those outside the layers, which stay gathered from forward to backward."""
    itemsize: int = 2
    """The compute dtype's size. Weights travel in it, and so do ODC's gradients of single microbatches."""
    activation_bytes: float = 0.0
    """What the largest microbatch keeps for backward."""

    @property
    def parameters(self) -> float:
        return self.layers * self.layer_parameters + self.root_parameters

    @property
    def gathered_bytes(self) -> float:
        """What one microbatch gathers."""
        return self.itemsize * (self.parameters + self.layers * self.layer_parameters)


@dataclass(frozen=True)
class Scheme:
    """A way to shard."""

    collective: bool = False
    """Stock FSDP2, rather than ODC."""
    by_host: bool = False
    """Each host has a whole copy: hybrid sharding, or HSDP with one all-reduce a step."""
    resident: bool = False
    """Stock FSDP2 that keeps whole weights and gradients on each rank, and gathers and reduces once."""
    cache_bytes: float = 0.0
    """The host cache of full sharding."""
    sum_itemsize: int = _FP32
    """The size of a gradient that travels already summed, as under collectives or between hybrid's hosts."""


@dataclass(frozen=True)
class Estimate:
    seconds: float
    link_bytes: float
    """What enters the average host from the others."""
    memory: float


def estimate(scheme: Scheme, steps: Sequence[Work], model: ModelSize, cluster: Cluster) -> Estimate:
    """The mean over `steps`. The optimizer's update is taken to cost nothing."""
    simulate = _collective if scheme.collective else _hybrid if scheme.by_host else _full
    seconds, nbytes = zip(*(simulate(scheme, work, model, cluster) for work in steps), strict=True)
    return Estimate(sum(seconds) / len(steps), sum(nbytes) / len(steps), memory(scheme, model, cluster))


def recommend(estimates: dict[str, Estimate], cluster: Cluster) -> str | None:
    """The smallest of those that fit and are about as fast as any that fits. None if none fits."""
    fitting = {name: each for name, each in estimates.items() if each.memory <= cluster.memory}
    fastest = min((each.seconds for each in fitting.values()), default=0.0)
    good = (name for name, each in fitting.items() if each.seconds <= _WORTH_MEMORY * fastest)
    return min(good, key=lambda name: fitting[name].memory, default=None)


def memory(scheme: Scheme, model: ModelSize, cluster: Cluster) -> float:
    """One rank's peak under AdamW."""
    total, ranks, neighbours = model.parameters, cluster.ranks, cluster.ranks_per_host
    copy = total * (model.itemsize + _FP32)  # Weights to compute with, and gradient sums.
    # The root and two layers are whole at a time: their weights, gradients and a staged copy of each.
    working = 4 * model.itemsize * (model.root_parameters + 2 * model.layer_parameters)
    working += model.activation_bytes
    if scheme.collective:
        state = total * (_OPTIMIZER_BYTES + _FP32) / (neighbours if scheme.by_host else ranks)
        return state + working + copy * scheme.resident
    state = total * _OPTIMIZER_BYTES / ranks + _FP32 * model.layer_parameters  # With the daemon's inboxes.
    if scheme.by_host and cluster.hosts > 1:
        return state + working + copy / neighbours + _FP32 * total / ranks
    return state + working + copy / ranks + _cached(scheme, model, cluster) / neighbours


def _cached(scheme: Scheme, model: ModelSize, cluster: Cluster) -> float:
    return min(scheme.cache_bytes, model.itemsize * model.parameters * (1 - 1 / cluster.hosts))


def _beside(compute: float, transfers: float, model: ModelSize, cluster: Cluster) -> float:
    """Both together. Nothing hides the first unit's gather or the last one's reduce."""
    hidden = cluster.overlap * model.layers / (model.layers + 1)
    return compute + transfers - hidden * min(compute, transfers)


def _by_host(work: Work, size: int) -> list[Work]:
    return [work[first : first + size] for first in range(0, len(work), size)]


def _full(scheme: Scheme, work: Work, model: ModelSize, cluster: Cluster) -> tuple[float, float]:
    """Each rank moves every remote shard itself, in every microbatch.

    A transfer between hosts holds the thread that would issue more computation. Only in forward is
    there any already queued to hide it.
    """
    ranks, neighbours, far = cluster.ranks, cluster.ranks_per_host, 1 - 1 / cluster.hosts
    weights, layers = (
        model.itemsize * model.parameters,
        model.itemsize * model.layers * model.layer_parameters,
    )
    cached = _cached(scheme, model, cluster)
    forward = far * weights - cached
    backward = max(0.0, far * layers - cached) + far * weights  # The cache takes layers before the root.
    remote = forward + backward
    inside = (model.gathered_bytes + weights) * (1 - 1 / ranks) - remote
    near = cluster.inside.time(inside, (3 * model.layers + 2) * (neighbours - 1))
    shard = weights / (model.layers + 1) / ranks

    def across(nbytes: float, busy: int) -> float:
        return cluster.between.time(busy * nbytes, nbytes / shard)

    def duration(compute: float, is_first: bool, busy: int) -> float:
        gathers = across(forward + is_first * cached / busy, busy)
        ahead = _beside((1 - _BACKWARD) * compute, gathers + (1 - _BACKWARD) * near, model, cluster)
        back = _beside(_BACKWARD * compute, _BACKWARD * near, model, cluster)
        return ahead + back + across(backward, busy)

    hosts = _by_host(work, neighbours)
    nbytes = sum(remote * sum(map(len, host)) + cached * any(host) for host in hosts) / len(hosts)
    return max(_sharing_a_link(host, duration) for host in hosts), nbytes


def _sharing_a_link(host: Work, duration: Callable[[float, bool, int], float]) -> float:
    """When a host's last rank ends, if a microbatch's `duration` depends on how many ranks still work."""
    queues = [deque((compute, n == 0) for n, compute in enumerate(rank)) for rank in host if rank]
    left, now = [1.0] * len(queues), 0.0
    while busy := [rank for rank, queue in enumerate(queues) if queue]:
        durations = {rank: duration(*queues[rank][0], len(busy)) for rank in busy}
        first = min(busy, key=lambda rank: left[rank] * durations[rank])
        elapsed = left[first] * durations[first]
        for rank in busy:
            left[rank] -= elapsed / durations[rank] if elapsed else 0.0
        queues[first].popleft()
        left[first], now = 1.0, now + elapsed
    return now


def _hybrid(scheme: Scheme, work: Work, model: ModelSize, cluster: Cluster) -> tuple[float, float]:
    """Full sharding inside each host, between a publish and a settle that nothing hides."""
    peers = cluster.ranks_per_host - 1
    moved = model.gathered_bytes + model.itemsize * model.parameters
    near = cluster.inside.time(moved * peers / (peers + 1), (3 * model.layers + 2) * peers)
    slowest = max(sum(_beside(compute, near, model, cluster) for compute in rank) for rank in work)
    nbytes = (model.itemsize + scheme.sum_itemsize) * model.parameters * (1 - 1 / cluster.hosts)
    return slowest + cluster.between.time(nbytes, 2 * (model.layers + 1) * (cluster.hosts - 1)), nbytes


def _collective(scheme: Scheme, work: Work, model: ModelSize, cluster: Cluster) -> tuple[float, float]:
    """Rings, which enter each host once."""
    size = cluster.ranks_per_host if scheme.by_host else cluster.ranks
    units, passes = model.layers + 1, 2 if cluster.gloo else 1
    gathered = model.itemsize * model.parameters if scheme.resident else model.gathered_bytes
    ring = (gathered + passes * scheme.sum_itemsize * model.parameters) * (1 - 1 / size)
    rings = (1 + passes) * units + (0 if scheme.resident else model.layers)
    spanned = size // cluster.ranks_per_host
    crosses = spanned > 1
    bandwidth = min(cluster.inside.bandwidth, cluster.between.bandwidth if crosses else math.inf)
    hops = (size - spanned) * cluster.inside.latency + (spanned - 1) * cluster.between.latency
    each = ring / bandwidth + rings * hops

    count = max(map(len, work))  # Every rank is padded to as many microbatches.
    last = max((rank[-1] for rank in work if rank), default=0.0)
    if scheme.resident:  # Only the first forward and the last backward have anything to hide.
        seconds = max(map(sum, work)) + _beside(last, each, model, cluster) - last
    else:
        rows = (zip_longest(*group, [0.0] * count, fillvalue=0.0) for group in _by_host(work, size))
        seconds = max(sum(_beside(max(row), each, model, cluster) for row in group) for group in rows)
    if not scheme.by_host:
        return seconds, crosses * ring * (1 if scheme.resident else count)
    nbytes = 2 * scheme.sum_itemsize * model.parameters * (1 - 1 / cluster.hosts)
    all_reduce = cluster.between.time(nbytes, 2 * units * (cluster.hosts - 1))
    return seconds + _beside(_BACKWARD * last, all_reduce, model, cluster) - _BACKWARD * last, nbytes
