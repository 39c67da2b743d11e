"""Sets a case's measurements beside the simulator's prediction for the same steps."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from odc.balance import Span, Timeline, draw_timelines, lower_bound, predict
from tools.bench.cases import Case, Prices, Settings, Step, Variant

Record = dict[str, Any]


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": statistics.median(ordered), "min": ordered[0], "max": ordered[-1]}


def show_spread(values: dict[str, float], spec: str) -> str:
    return f"{values['median']:{spec}} ({values['min']:{spec}} to {values['max']:{spec}})"


def new_table(*columns: str) -> Table:
    table = Table(*columns, box=box.MARKDOWN)
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def summarize(settings: Settings, case: Case, measured: Record) -> Record:
    """`measured`, with all that follows from it. Ratios are of total time, and pair repeat with repeat.

    The prediction takes the trainer's own prices, and the ideal the simulator's defaults for the model.
    """
    steps, results = settings.draw(case), measured["variants"]
    summary = {
        "name": case.name,
        "source": "equal lengths" if case.source.name == "equal" else case.source.describe(),
        "ranks": settings.ranks,
        "samples_per_rank": case.samples_per_rank,
        "token_cap": settings.token_cap(case),
        "steps": steps,
        **measured,
    }
    speeds, best = None, None
    if case.slow:
        speeds = _speeds(settings, case, results[0])
        workloads = (settings.plan(case, case.variants[0], step, results[0]["prices"])[1] for step in steps)
        best = sum(lower_bound(workload.packed_costs, speeds) for workload in workloads)
        summary |= {"speeds": [speed / max(speeds) for speed in speeds], "best_seconds": best}
    pairs = list(zip(case.variants, results, strict=True))
    simulated = [_simulate(settings, case, variant, result["prices"], speeds) for variant, result in pairs]
    defaults = {"crossover": measured["model_crossover"]}
    ideals = [_duration(_simulate(settings, case, variant, defaults, speeds)) for variant in case.variants]
    for (variant, result), predicted, ideal in zip(pairs, simulated, ideals, strict=True):
        seconds = [repeat["seconds"] for repeat in result["repeats"]]
        speedup = spread(r["seconds"] / ours for r, ours in zip(results[0]["repeats"], seconds, strict=True))
        # Each trainer measures prices of its own, and durations at different prices do not compare.
        baseline = _simulate(settings, case, case.variants[0], result["prices"], speeds)
        expected = _duration(baseline) / _duration(predicted)
        timelines = _timelines(result, settings.ranks)
        result |= {
            "name": variant.name,
            "seconds": spread(seconds),
            "speedup": speedup,
            "predicted_speedup": expected,
            "ideal_speedup": ideals[0] / ideal,
            "share_of_predicted": speedup["median"] / expected,
            "idle": _idle(timelines),
            "predicted_idle": _idle(predicted),
            "outside_microbatches": 1 - _duration(timelines) / sum(seconds),
        }
        if best:
            result["over_best"] = spread(each / best for each in seconds)
            result["predicted_over_best"] = _duration(predicted) / best
    if not case.slow:
        summary["measured_crossover"] = _measured_crossover(settings, case, steps, results[-1])
    return summary


def show(console: Console, summary: Record) -> None:
    console.print(
        f"{summary['source']}, {summary['samples_per_rank']} samples a rank, {len(summary['steps'])} steps, "
        f"microbatches of up to {summary['token_cap']:,} tokens, {summary['dtype']}"
    )
    table = new_table(
        *("Variant", "Seconds", "Speed-up", "Predicted (ideal)", "Of predicted"),
        *("Idle (predicted)", "Outside microbatches", "Gradient difference"),
    )
    for each in summary["variants"]:
        table.add_row(
            each["name"],
            show_spread(each["seconds"], ".2f"),
            show_spread(each["speedup"], ".3f"),
            f"{each['predicted_speedup']:.3f} ({each['ideal_speedup']:.3f})",
            f"{each['share_of_predicted']:.1%}",
            f"{each['idle']:.1%} ({each['predicted_idle']:.1%})",
            f"{each['outside_microbatches']:.1%}",
            f"{each['gradient_difference']:.1e}",
        )
    console.print(table)
    if "speeds" in summary:
        speeds = ", ".join(f"{speed:.2f}" for speed in summary["speeds"])
        console.print(f"Measured speeds: {speeds}. The best possible is {summary['best_seconds']:.2f} s.")
        for each in summary["variants"]:
            over, predicted = show_spread(each["over_best"], ".3f"), each["predicted_over_best"]
            console.print(f"{each['name']}: {over} times the best possible, predicted {predicted:.3f}")
    elif summary["measured_crossover"]:
        console.print(f"The microbatches' times fit a crossover of {summary['measured_crossover']:,.0f}.")
    console.print()


def draw(summary: Record, folder: Path) -> None:
    """The first and last variants in the last repeat, on the step whose gain is nearest to that of all."""
    before, after = summary["variants"][0], summary["variants"][-1]
    gains = np.divide(before["repeats"][-1]["step_seconds"], after["repeats"][-1]["step_seconds"])
    step = int(np.abs(gains - after["speedup"]["median"]).argmin()) - len(gains)
    shown = {each["name"]: _timelines(each, summary["ranks"])[step] for each in (before, after)}
    folder.mkdir(parents=True, exist_ok=True)
    draw_timelines(shown).savefig(folder / f"{summary['name']}.png", dpi=150)


def _simulate(
    settings: Settings, case: Case, variant: Variant, prices: Prices, speeds: Sequence[float] | None
) -> list[Timeline]:
    plans = (settings.plan(case, variant, step, prices) for step in settings.draw(case))
    return [predict(*planned, collective=variant.lockstep, true_speeds=speeds) for planned in plans]


def _timelines(result: Record, ranks: int) -> list[Timeline]:
    """Of every step of every repeat."""
    steps = (spans for repeat in result["repeats"] for spans in repeat["timelines"])
    return [Timeline(ranks, tuple(Span(*span) for span in spans)) for spans in steps]


def _speeds(settings: Settings, case: Case, result: Record) -> list[float]:
    """The cost that each rank gets through in a second of work, in the first variant, which steals none."""
    planned = _simulate(settings, case, case.variants[0], result["prices"], None)
    costs = case.repeats * np.sum([timeline.busy for timeline in planned], axis=0)
    seconds = np.sum([timeline.busy for timeline in _timelines(result, settings.ranks)], axis=0)
    return (costs / seconds).tolist()


def _measured_crossover(settings: Settings, case: Case, steps: list[Step], result: Record) -> float | None:
    """The C for which n + n²/C best fits the last variant's microbatches, if their times settle it."""
    sums = [
        (sum(step[sample] for sample in microbatch), sum(step[sample] ** 2 for sample in microbatch))
        for step in steps
        for rank in settings.plan(case, case.variants[-1], step, result["prices"])[0].ranks
        for microbatch in filter(None, rank)
    ]
    spans = [span for each in _timelines(result, settings.ranks) for span in each.spans]
    if any(span.split for span in spans):
        return None
    times = [span.end - span.start for span in spans]
    (linear, square), _, rank, _ = np.linalg.lstsq(np.array(sums * case.repeats, float), times)
    return float(linear / square) if rank == 2 and linear > 0 and square > 0 else None


def _duration(timelines: list[Timeline]) -> float:
    return sum(timeline.duration for timeline in timelines)


def _idle(timelines: list[Timeline]) -> float:
    return sum(timeline.idle * timeline.duration for timeline in timelines) / _duration(timelines)
