"""How long each policy takes to plan and check one step: `python tools/bench_planning.py`.

Times are the process's CPU time, so other work on the machine matters little. It exits with 1 if a median is
over its budget.
"""

import statistics
import time
from typing import Annotated

import typer

from odc.balance import COST_MODELS, DISTRIBUTIONS, POLICIES, Policy, Workload, make_plan
from odc.registry import load_plugins

# Ranks, samples per rank, steps timed, then budgets in milliseconds: for whole samples, and with splitting.
# Few samples a rank call for the most splitting.
SIZES = [
    (8, 1, 200, 5, 20),
    (8, 4, 200, 5, 20),
    (64, 1, 20, 100, 500),
    (64, 16, 20, 100, 500),
    (1024, 1, 3, 2000, 2000),
    (1024, 8, 3, 2000, 2000),
]
RANKS_PER_HOST = 8


def time_plans(
    policy: Policy, distribution: str, ranks: int, samples: int, steps: int, steal: bool
) -> list[float]:
    source, cost = DISTRIBUTIONS[distribution], COST_MODELS.create("flops")
    milliseconds, hosts = [], tuple(rank // RANKS_PER_HOST for rank in range(ranks))
    for seed in range(steps):
        lengths = tuple(source.sample(ranks * samples, seed))
        start = time.process_time()
        make_plan(policy, Workload(lengths, ranks, source.longest, cost, stealing=steal, hosts=hosts))
        milliseconds.append((time.process_time() - start) * 1e3)
    return milliseconds


def main(
    distribution: Annotated[str, typer.Option(help=", ".join(DISTRIBUTIONS))] = "longalign-like",
    partitioner: Annotated[str | None, typer.Option(help="For every policy, in place of its own.")] = None,
    steal: bool = False,
    plugin: list[str] | None = None,
) -> None:
    if distribution not in DISTRIBUTIONS:
        raise typer.BadParameter(f"choose from {', '.join(DISTRIBUTIONS)}", param_hint="--distribution")
    load_plugins(plugin or [])
    options = {"partitioner": partitioner} if partitioner else {}
    print(f"Milliseconds to plan a step of {distribution} lengths: median (slowest)\n")
    print("| Ranks x samples per rank |", *(f"{ranks:,} x {samples} |" for ranks, samples, *_ in SIZES))
    print("|---|" + "--:|" * len(SIZES))
    print("| Budget |", *(f"{budget:,} |" for *_, budget, _ in SIZES))
    print("| Budget with splitting |", *(f"{budget:,} |" for *_, budget in SIZES))
    over = False
    for name in (name for name in POLICIES.entries() if name != "auto"):
        policy, cells = POLICIES.create({"type": name, **options}), []
        for ranks, samples, steps, whole, splitting in SIZES:
            times = time_plans(policy, distribution, ranks, samples, steps, steal)
            over |= statistics.median(times) > (splitting if policy.splits else whole)
            cells.append(f"{statistics.median(times):,.1f} ({max(times):,.1f}) |")
        print(f"| `{name}` |", *cells)
    raise typer.Exit(int(over))


if __name__ == "__main__":
    typer.run(main)
