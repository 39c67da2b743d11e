"""The trainer with and without ODC, on the same steps: `python -m tools.bench_training`."""

import dataclasses
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from odc.balance.prices import GPU_ATTENTION_RATE
from odc.errors import OdcError, UsageError
from tools.bench import command, report
from tools.bench.cases import PAPER_CROSSOVER, Case, Settings, Shape
from tools.bench.fixed_tuning import FixedTuningOption, fixed_fla
from tools.bench.machine import Machine, Mode, start_ranks, write_json
from tools.bench.peer_shapes import HALVED, HALVED_LAYERS

TARGET_CASES = ["longalign-like:4", "longalign-like:8", "equal:4", "longalign-like:8:slow"]
# Variants pack samples differently, and each microbatch's gradient is rounded to the dtype.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


class Size(NamedTuple):
    scale: float
    layers: int
    width: int
    head_size: int


# A slice has a whole host to itself, which hides the host's cost unless the work shrinks to match. These give
# a slice the time for a layer that a whole H100 takes for a 7B model, for a 1.5B one, and half of that.
PACES = {
    "7b": Size(1 / 2, 2, 1536, 128),
    "1.5b": Size(0.333, 8, 1024, 128),
    "fast": Size(1 / 4, 8, 768, 128),
}
# A step of 4 samples a rank takes about a second.
SIZES = {
    Mode.cpu: Size(1 / 24, 3, 192, 48),
    Mode.slices: PACES["1.5b"],
    Mode.gpus: Size(1 / 2, 8, 2048, 128),
}
WARMUP_STEPS = {"cpu": 1, "cuda": 16}  # A GPU meets PyTorch's rarer kernels in the first ten or so.


def _by_mode(text: str) -> Any:
    return typer.Option(min=1, help=text, show_default="by mode")


def main(
    case: Annotated[
        list[str] | None,
        typer.Option(
            help="LENGTHS:SAMPLES[xSTEPS][:slow], repeatable. LENGTHS is a distribution, `equal` or a file, "
            "SAMPLES is for each rank, and `slow` halves one rank's speed to try stealing.",
            show_default=" ".join(TARGET_CASES),
        ),
    ] = None,
    mode: command.ModeOption = None,
    ranks: Annotated[int | None, typer.Option(min=2, show_default="8, or one a GPU")] = None,
    first_core: command.FirstCoreOption = None,
    sm_percent: command.SmPercentOption = 7,
    steps: Annotated[int, typer.Option(min=1, help="Steps in a repeat, unless the case says.")] = 4,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    warmup_steps: Annotated[
        int | None, _by_mode("Untimed steps of other lengths for each new trainer.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the lengths, as in `odc simulate`.")] = 0,
    pace: Annotated[
        str | None,
        typer.Option(help=f"The scale and shape for slices: {', '.join(PACES)}.", show_default="1.5b"),
    ] = None,
    max_length: Annotated[int, typer.Option(min=2, help="Cut samples to this, before scaling.")] = 65_536,
    scale: Annotated[
        float | None, typer.Option(min=1e-4, help="Multiplies every length.", show_default="by mode")
    ] = None,
    layers: Annotated[int | None, _by_mode("The model's blocks.")] = None,
    width: Annotated[int | None, _by_mode("The model's hidden size.")] = None,
    head_size: Annotated[int | None, _by_mode("The size of an attention head.")] = None,
    mlp_width: Annotated[
        int | None, typer.Option(min=1, show_default="what gives a crossover of 42,000 times the scale")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"In the place of a Llama: {' or '.join(HALVED)}, at half its widths.")
    ] = None,
    fixed_tuning: FixedTuningOption = False,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="ODC's balancing policy, with any options of the cost model, as in lb-split:exchange=0.1. "
            "lb-split@nvshmem names a transport. Repeatable.",
            show_default="lb-mini",
        ),
    ] = None,
    accumulate: Annotated[str, typer.Option(help="daemon or direct.")] = "daemon",
    objective: Annotated[str, typer.Option(help="sft, or grpo on rollouts from a file.")] = "sft",
    output: command.OutputOption = None,
    pictures: Annotated[Path | None, typer.Option(help="A folder for a measured step of each case.")] = None,
    profile: Annotated[
        Path | None, typer.Option(help="A text file for rank 0's profile of one more step of each variant.")
    ] = None,
    timeout: command.TimeoutOption = 600,
) -> None:
    """Time the trainer with and without ODC. Exits with 1 if the variants' gradients differ."""
    started, console = time.monotonic(), command.new_console()
    machine = Machine.choose(mode, ranks, first_core, sm_percent, timeout)
    if pace and pace not in PACES:
        raise UsageError(f"--pace {pace}: choose from {', '.join(PACES)}.")
    policies, size = policy or ["lb-mini"], PACES[pace] if pace else SIZES[machine.mode]
    if objective not in ("sft", "grpo"):
        raise UsageError(f"--objective {objective}: choose sft or grpo.")
    scale, warmup_steps = scale or size.scale, warmup_steps or WARMUP_STEPS[machine.device_type]
    layers = layers or (HALVED_LAYERS if model else size.layers)
    sizes = layers, width or size.width, head_size or size.head_size
    rate = 1 if machine.mode is Mode.cpu else GPU_ATTENTION_RATE
    crossover = PAPER_CROSSOVER * scale / rate
    shape = Shape(*sizes, mlp_width) if mlp_width else Shape.with_crossover(crossover, *sizes)
    cases = tuple(
        dataclasses.replace(
            Case.parse(text, machine.mode, policies, steps, max_length), seed=seed, repeats=repeats
        )
        for text in case or TARGET_CASES
    )
    if profile:
        profile = profile.absolute()
        profile.parent.mkdir(parents=True, exist_ok=True)
        profile.write_text("")
    settings = Settings(
        cases, machine.ranks, shape, scale, accumulate, profile, objective, warmup_steps, model
    )
    if model not in (None, *HALVED):
        raise UsageError(f"--model {model}: choose from {', '.join(HALVED)}.")
    if any(each.slow and each.samples_per_rank < 2 for each in cases):
        raise UsageError("A slow --case needs at least 2 samples a rank, or there is nothing to steal.")

    summaries: list[report.Record] = []
    with fixed_fla(fixed_tuning), start_ranks(machine, "tools.bench.training:run", settings) as results:
        devices = next(results)
        console.print(f"Mode   {machine.describe(devices)}, started in {time.monotonic() - started:.0f} s")
        own = (
            f"{shape.layers} layers, width {shape.width}, MLP {shape.mlp_width}, heads of "
            f"{shape.head_size}: crossover {shape.crossover * rate:,.0f}"
        )
        console.print(
            f"Model  {model or own}\n"
            f"Scale  {scale:g}, at which the paper's crossover is {PAPER_CROSSOVER * scale:,.0f}\n"
            f"Times  median (least to most) of {repeats} repeats of {objective}, "
            f"accumulating by {accumulate}\n"
        )
        record = {
            "machine": dataclasses.asdict(machine),
            "devices": devices,
            "shape": model or vars(shape),
            "seed": seed,
        }
        keys = ("scale", "warmup_steps", "accumulate", "objective")
        record |= {key: getattr(settings, key) for key in keys}
        for each, measured in zip(cases, results, strict=True):
            summaries.append(report.summarize(settings, each, measured))
            if output:
                write_json(output, record | {"cases": summaries})
            report.show(console, summaries[-1])
    console.print(f"Took {time.monotonic() - started:.0f} s.")
    if pictures:
        for summary in summaries:
            report.draw(summary, pictures)
    check_gradients(summaries)


def check_gradients(summaries: list[report.Record]) -> None:
    for summary in summaries:
        tolerance = TOLERANCES[summary["dtype"]]
        for variant in summary["variants"]:
            if not (difference := variant["gradient_difference"]) <= tolerance:
                raise OdcError(
                    f"{summary['name']}: the gradient of {variant['name']} differs from the baseline's by "
                    f"{difference:.1e}, and {summary['dtype']} allows {tolerance:g}."
                )


if __name__ == "__main__":
    command.run_command(main)
