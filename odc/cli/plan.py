"""`odc plan`: which rank would run which samples."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from odc.cli import lengths as options
from odc.errors import printable
from odc.registry import load_plugins

if TYPE_CHECKING:
    from odc.balance import Plan, Workload


def plan(
    source: options.SourceArgument,
    ranks: options.RanksOption = 8,
    global_batch_size: options.BatchOption = None,
    microbatch_tokens: options.CapOption = None,
    policy: Annotated[
        str, typer.Option(help="auto, which is lb-split, or a balance.type that `odc list` shows.")
    ] = "auto",
    partitioner: options.PartitionerOption = None,
    refine: options.RefineOption = None,
    cost: options.CostOption = "flops",
    crossover: options.CrossoverOption = None,
    speeds: options.SpeedsOption = None,
    ranks_per_host: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Splitting costs more across hosts.", show_default="all"),
    ] = None,
    steal: Annotated[bool, typer.Option("--steal", help="Plan for work stealing.")] = False,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Most steps to plan.", show_default="all of a file, 1 of a distribution"
        ),
    ] = None,
    max_length: options.MaxLengthOption = None,
    tokenizer: options.TokenizerOption = None,
    seed: options.SeedOption = 0,
    plugin: options.PluginOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON for each step.")] = False,
) -> None:
    """Show each rank's microbatches. Each run of consecutive lengths makes a step."""
    from odc.balance import Workload, make_plan

    load_plugins(plugin or [])
    [(policy, planner)] = options.create_policies([policy], partitioner, refine).items()
    cost_model = options.create_cost(cost, crossover)
    rank_speeds = options.for_all_ranks(options.parse_speeds(speeds, "--speeds", ranks), ranks)
    samples = options.open_source(source, tokenizer, max_length)
    cap = samples.token_cap(microbatch_tokens, ranks if planner.splits else 1)
    hosts = tuple(rank // (ranks_per_host or ranks) for rank in range(ranks))
    batch = global_batch_size or 4 * ranks
    lengths = samples.lengths or tuple(samples.draw((steps or 1) * batch, seed, shuffle=False))

    if samples.cut or not as_json:
        typer.echo(
            f"{samples.describe()}, {printable(policy)}, at most {cap:,} tokens a microbatch", err=as_json
        )
    for step, start in enumerate(range(0, len(lengths), batch)[:steps], start=1):
        step_lengths = lengths[start : start + batch]
        workload = Workload(step_lengths, ranks, cap, cost_model, rank_speeds, steal, hosts=hosts)
        made = make_plan(planner, workload)
        typer.echo(_as_json(made, workload) if as_json else _as_text(step, made, workload))


def _as_json(plan: "Plan", workload: "Workload") -> str:
    ranks: list[list[list[dict[str, Any]]]] = [[] for _ in plan.ranks]
    for shared in plan.shared:
        pieces: dict[int, list[dict[str, Any]]] = {rank: [] for rank in shared.parts}
        for split in shared.splits:
            costs = workload.costs_of_parts(split)
            for rank, cost, spans in zip(split.ranks, costs, split.spans, strict=True):
                pieces[rank].append({"sample": split.sample, "share": cost / sum(costs), "spans": spans})
        for rank, parts in pieces.items():
            ranks[rank].append(parts + [{"sample": sample, "share": 1.0} for sample in shared.filler[rank]])
    for rank, microbatches in enumerate(plan.solo):
        ranks[rank] += [[{"sample": sample, "share": 1.0} for sample in each] for each in microbatches]
    return json.dumps({"ranks": ranks})


def _as_text(step: int, plan: "Plan", workload: "Workload") -> str:
    from odc.balance import predict

    timeline = predict(plan, workload, collective=False)
    lines = [
        f"\nStep {step}: {timeline.idle:.0%} idle under ODC",
        "rank  busy  microbatches, as [sample:tokens]"
        + (", with <sample:its part of tokens> if split" if plan.splits else ""),
    ]

    def whole(samples: Iterable[int]) -> list[str]:
        return [f"{sample}:{workload.lengths[sample]}" for sample in samples]

    rows: list[list[list[str]]] = [[] for _ in plan.ranks]
    for shared in plan.shared:
        for rank, parts in shared.parts.items():
            sizes = {sample: sum(stop - start for start, stop in part) for sample, part in parts.items()}
            pieces = [f"<{sample}:{size} of {workload.lengths[sample]}>" for sample, size in sizes.items()]
            rows[rank].append(pieces + whole(shared.filler[rank]))
    for rank, microbatches in enumerate(plan.solo):
        work = " ".join(f"[{' '.join(each)}]" for each in (*rows[rank], *map(whole, microbatches)))
        lines.append(f"{rank:4}  {timeline.busy[rank] / timeline.duration:4.0%}  {work}".rstrip())
    return "\n".join(lines)
