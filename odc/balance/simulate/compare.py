"""Every policy on the same steps, under collectives and under ODC."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from odc.balance.checks import make_plan
from odc.balance.plan import Plan, Policy, Workload, checked_speeds
from odc.balance.policies import LbMicro
from odc.balance.refine import lower_bound
from odc.balance.simulate.simulator import predict
from odc.balance.simulate.timeline import Timeline


@dataclass(frozen=True)
class Outcome:
    """How one policy fares over all the steps."""

    policy: str
    communication: str
    """`collective`, `odc` or `odc+steal`."""
    idle: float
    speedup: float
    """How many times as fast as collective lb-micro it is."""
    over_bound: float
    """Its time as a multiple of the lower bound for whole samples, which splitting can beat."""
    microbatches: float
    """The mean number that a rank runs in a step."""


@dataclass(frozen=True)
class Comparison:
    outcomes: tuple[Outcome, ...]
    bound_idle: float
    """No plan of whole samples leaves a smaller share of the ranks' capacity unused."""
    bound_speedup: float
    """No plan of whole samples is faster."""
    typical_step: int
    """The step whose gain is nearest to that of all steps, for a picture that neither flatters nor wrongs."""
    timelines: Mapping[str, Timeline]
    """That step, by title: the baseline, then the last policy under ODC."""


def compare(
    steps: Sequence[Workload],
    policies: Mapping[str, Policy],
    *,
    steal: bool = False,
    true_speeds: Sequence[float] | None = None,
) -> Comparison:
    """Simulate `steps`, which share their ranks. Shares and ratios are of total time, not means of steps."""
    ranks = steps[0].ranks
    speeds = checked_speeds(true_speeds or steps[0].speeds, ranks)
    plans: dict[tuple[int, bool], list[Plan]] = {}

    def simulate(policy: Policy, communication: str) -> list[Timeline]:
        stealing, collective = communication == "odc+steal", communication == "collective"
        workloads = [dataclasses.replace(step, stealing=True) for step in steps] if stealing else steps
        key = id(policy), stealing
        if key not in plans:
            plans[key] = [make_plan(policy, workload) for workload in workloads]
        return [
            predict(plan, workload, collective=collective, true_speeds=speeds)
            for plan, workload in zip(plans[key], workloads, strict=True)
        ]

    # The baseline keeps its default options, so that weakening a policy can never raise a speed-up.
    reference = next((policy for policy in policies.values() if policy == LbMicro()), LbMicro())
    baseline = simulate(reference, "collective")
    modes = ["collective", "odc", "odc+steal"] if steal else ["collective", "odc"]
    runs = {
        (name, mode): simulate(policy, mode)
        for mode in modes
        for name, policy in policies.items()
        if not (policy.splits and mode == "collective")
    }
    bound = sum(lower_bound(step.packed_costs, speeds) for step in steps)
    outcomes = tuple(
        Outcome(
            name,
            mode,
            idle=max(0.0, 1 - sum(sum(timeline.busy) for timeline in run) / (ranks * _total(run))),
            speedup=_total(baseline) / _total(run),
            over_bound=_total(run) / bound,
            microbatches=statistics.fmean(len(timeline.spans) / ranks for timeline in run),
        )
        for (name, mode), run in runs.items()
    )

    last = outcomes[-1]
    gains = [a.duration / b.duration for a, b in zip(baseline, runs[last.policy, modes[-1]], strict=True)]
    typical = min(range(len(steps)), key=lambda step: abs(gains[step] - last.speedup))
    shown = {"lb-micro, collective": baseline[typical]}
    shown |= {f"{last.policy}, {mode}": runs[last.policy, mode][typical] for mode in modes[1:]}
    even = sum(sum(step.packed_costs) for step in steps) / sum(speeds)
    return Comparison(outcomes, max(0.0, 1 - even / bound), _total(baseline) / bound, typical, shown)


def _total(run: Sequence[Timeline]) -> float:
    return sum(timeline.duration for timeline in run)
