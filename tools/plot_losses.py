"""Overlay the loss curves of finished runs: `python -m tools.plot_losses ODC=runs/001 FSDP2=runs/002`."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure

from odc.errors import UsageError
from tools.bench.command import run_command


def main(
    runs: Annotated[
        list[str],
        typer.Argument(help="LABEL=FOLDER, or FOLDER,FOLDER for several seeds. The first is the reference."),
    ],
    output: Path = Path("losses.png"),
    held_out: Annotated[bool, typer.Option("--held-out", help="Plot `eval/loss`.")] = False,
) -> None:
    curves = dict(_read(run, "eval/loss" if held_out else "train/loss") for run in runs)
    forms = {(len(seeds), tuple(curve)) for seeds in curves.values() for curve in seeds}
    if len(curves) < 2 or len(forms) > 1:
        raise UsageError("Give two or more runs with different labels, and as many steps and seeds.")
    ((_, steps),) = forms
    (first, reference), *others = (
        (label, np.array([[*curve.values()] for curve in seeds], dtype=float).T)
        for label, seeds in curves.items()
    )
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    top.plot(steps, reference, linewidth=3, color="silver")[0].set_label(first)
    for number, (label, losses) in enumerate(others):
        difference = losses / reference - 1
        top.plot(steps, losses, linewidth=1, color=f"C{number}")[0].set_label(label)
        bottom.plot(steps, np.abs(difference), linewidth=1, color=f"C{number}")
        last = ", ".join(f"{each:+.1e}" for each in difference[-1])
        print(
            f"{label} over {first}: off by at most {np.abs(difference).max():.1e}, and at the end by {last}."
        )
    top.set_ylabel("Held-out loss" if held_out else "Training loss")
    top.legend()
    bottom.set(xlabel="Step", ylabel="Relative\ndifference", ylim=(0, None))
    figure.savefig(output, dpi=110)


def _read(run: str, metric: str) -> tuple[str, list[dict[int, float]]]:
    """The label, and for each seed the metric by step."""
    label, _, folders = run.partition("=")
    seeds = []
    for folder in folders.split(","):
        if not (metrics := Path(folder, "metrics.jsonl")).is_file():
            raise UsageError(f"{run}: expected LABEL=FOLDER, for a folder that holds metrics.jsonl.")
        lines = map(json.loads, metrics.read_text().splitlines())
        seeds.append({line["step"]: line[metric] for line in lines if metric in line})
        if not seeds[-1]:
            raise UsageError(f"{metrics} has no {metric}.")
    return label, seeds


if __name__ == "__main__":
    run_command(main)
