"""ODC's TRL trainers against TRL's own on FSDP2, on the same steps: `python -m tools.bench_integrations`."""

import statistics
from typing import Annotated, Any

import typer

from odc.errors import OdcError, UsageError, suggest
from tools.bench import command
from tools.bench.integrations import CASES, Settings
from tools.bench.machine import Machine, Mode, start_ranks, write_json
from tools.bench_training import TOLERANCES

HEADER = "| Case | Stock, s a step | ODC, s a step | Speed-up | Idle | Shared |"


def main(
    case: Annotated[
        list[str] | None, typer.Option(help=f"One of {', '.join(CASES)}. Repeatable.", show_default="all")
    ] = None,
    mode: Annotated[Mode, typer.Option(help="cpu, in fp32, or gpus, in bf16.")] = Mode.cpu,
    ranks: Annotated[int | None, typer.Option(min=1, show_default="up to 8 cores, or all GPUs")] = None,
    first_core: command.FirstCoreOption = None,
    scale: Annotated[float, typer.Option(min=0.001, help="What all lengths are multiplied by.")] = 0.125,
    width: Annotated[int, typer.Option(min=16)] = 256,
    layers: Annotated[int, typer.Option(min=1)] = 4,
    vocabulary: Annotated[int, typer.Option(min=16)] = 1024,
    steps: Annotated[
        int, typer.Option(min=1, help="On GPUs they run twice, and the second time counts.")
    ] = 10,
    seed: int = 7,
    output: command.OutputOption = None,
    timeout: command.TimeoutOption = 1200,
) -> None:
    """Time the stock trainers and ODC's. Exits with 1 if their losses or gradient norms differ."""
    if unknown := sorted(set(case or ()) - set(CASES)):
        raise UsageError(f"--case {unknown[0]} is unknown. {suggest(unknown[0], CASES)}")
    if mode is Mode.slices:
        raise UsageError("--mode slices: accelerate gives each rank a whole GPU. Choose cpu or gpus.")
    console, machine = command.new_console(), Machine.choose(mode, ranks, first_core, 100, timeout)
    settings = Settings(
        tuple(case or CASES), scale, width, layers, vocabulary, steps, seed, mode is Mode.gpus
    )
    records = []
    with start_ranks(machine, "tools.bench.integrations:run", settings) as results:
        console.print(machine.describe(devices := next(results)))
        console.print(f"{HEADER}\n|---|{'--:|' * 5}")
        for record in results:
            records.append(record)
            if output:
                write_json(output, {"devices": devices, "settings": vars(settings), "cases": records})
            console.print(row_of(record))
    for record in records:
        check(record)


def row_of(record: dict[str, Any]) -> str:
    stock, ours = record["stock"]["seconds"], record["odc"]["seconds"]
    idle, shared = (
        statistics.fmean(step[name] for step in record["odc"]["steps"][1:])
        for name in ("perf/idle", "perf/shared")
    )
    return f"| {record['name']} | {stock:.3f} | {ours:.3f} | {stock / ours:.2f} | {idle:.0%} | {shared:.0%} |"


def check(record: dict[str, Any]) -> None:
    """A loss may be near 0, as GRPO's is, so its error is taken relative to 1 at least."""
    for stock, ours in zip(record["stock"]["steps"], record["odc"]["steps"], strict=True):
        for name, least in (("loss", 1.0), ("grad_norm", 0.0)):
            if not abs(ours[name] - stock[name]) <= TOLERANCES[record["dtype"]] * max(
                abs(stock[name]), least
            ):
                raise OdcError(
                    f"{record['name']}: {name} is {ours[name]} with ODC, and {stock[name]} without."
                )


if __name__ == "__main__":
    command.run_command(main)
