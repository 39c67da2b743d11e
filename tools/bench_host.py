"""What a host takes to queue a layer's forward and backward: `python -m tools.bench_host`."""

import dataclasses
from typing import Annotated

import typer

from tools.bench import command
from tools.bench.machine import Machine, start_ranks, write_json
from tools.bench.report import new_table, show_spread, spread


def main(
    mode: command.ModeOption = None,
    ranks: Annotated[int | None, typer.Option(min=2, show_default="8, or one a GPU")] = None,
    first_core: command.FirstCoreOption = None,
    sm_percent: command.SmPercentOption = 7,
    layers: Annotated[int, typer.Option(min=1)] = 28,
    tokens: Annotated[int, typer.Option(min=2, help="Of each whole sample, and of each part.")] = 256,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    output: command.OutputOption = None,
    timeout: command.TimeoutOption = 300,
) -> None:
    """Time ODC's layers beside stock FSDP2's, whose collectives do nothing."""
    machine, console = Machine.choose(mode, ranks, first_core, sm_percent, timeout), command.new_console()
    settings = {"layers": layers, "tokens": tokens, "repeats": repeats}
    with start_ranks(machine, "tools.bench.host:run", settings) as results:
        devices, seconds = results
    table = new_table("Variant", "ms a layer", "Of stock FSDP2", "Gathered once: ms", "Of the same")
    [stock] = (twice for name, (twice, _) in seconds.items() if name.startswith("Stock"))
    for name, columns in seconds.items():
        cells = []
        for each in columns:
            cells += [spread(1000 * n for n in each), spread(a / b for a, b in zip(each, stock, strict=True))]
        table.add_row(name, *(show_spread(cell, ".2f") for cell in cells))
    console.print(f"Mode  {machine.describe(devices)}", table)
    if output:
        write_json(
            output,
            {"machine": dataclasses.asdict(machine), "devices": devices, **settings, "seconds": seconds},
        )


if __name__ == "__main__":
    command.run_command(main)
