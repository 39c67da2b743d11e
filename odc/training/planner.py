"""Plans for a run's batches. Every rank plans by itself, from the same facts."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from odc.balance import CostModel, Measurement, Plan, Policy, Workload, make_plan, predict
from odc.balance.cost import on_gpus
from odc.errors import UsageError
from odc.models import LanguageModel
from odc.objectives import Batch
from odc.registry import option_fields
from odc.training.world import World


def priced(cost: CostModel, model: LanguageModel, world: World) -> CostModel:
    """`cost`, with what the user left open filled in for this model on these devices."""
    flops = model.flops
    if world.device.type != "cuda":
        return cost.for_model(flops.crossover)
    return on_gpus(cost, flops.crossover, len(model.units()), flops.per_token / world.flops_per_s)


class Planned(NamedTuple):
    batch: Batch
    workload: Workload
    plan: Plan
    idle: float
    """The predicted idle share."""

    @property
    def digest(self) -> int:
        """Equal on all ranks if they agree. It fits a counter."""
        return int.from_bytes(hashlib.sha256(repr((self.batch.lengths, self.plan)).encode()).digest()[:7])


def check_agreement(digests: Iterable[int]) -> None:
    if len(set(digests)) > 1:
        raise UsageError(
            "The ranks made different plans. All need the same data, and a balancing policy's result "
            "must depend on its workload alone."
        )


@dataclass(frozen=True)
class _Items(Workload):
    """Attention stays inside a sample, so an item of several costs less than one sample of its length."""

    sample_lengths: tuple[tuple[int, ...], ...] = ()

    @cached_property
    def costs(self) -> tuple[float, ...]:
        samples = self.sample_lengths or [(length,) for length in self.lengths]
        return tuple(sum(map(self.cost, lengths)) for lengths in samples)


class Planner:
    def __init__(
        self, policy: Policy, empty: Workload, speeds: Sequence[float] | None, lockstep: bool
    ) -> None:
        """`empty` is a workload with no samples. `speeds`, if given, replace those that are learnt."""
        self._policy, self._empty, self._speeds, self._lockstep = policy, empty, speeds, lockstep
        self._cost = empty.cost

    def learn(self, measurements: Iterable[Measurement]) -> None:
        self._cost = self._cost.updated(measurements)

    def plan(self, batch: Batch) -> Planned:
        speeds = tuple(self._speeds or self._cost.speeds(self._empty.ranks) or ())
        facts = {field.name: getattr(self._empty, field.name) for field in option_fields(Workload)}
        facts |= {"lengths": batch.lengths, "cost": self._cost, "speeds": speeds}
        workload = _Items(**facts, sample_lengths=batch.sample_lengths)
        plan = make_plan(self._policy, workload)
        if self._lockstep:
            plan = plan.padded()
        return Planned(batch, workload, plan, predict(plan, workload, collective=self._lockstep).idle)
