"""ODC's trainer against transformers with Liger, on one device: `python -m tools.bench_peer`."""

import dataclasses
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from odc.errors import OdcError, UsageError
from tools.bench import command
from tools.bench.fixed_tuning import FixedTuningOption, fixed_fla
from tools.bench.machine import Machine, Mode, start_ranks, write_json
from tools.bench.peer_cases import ACCURACY, FAMILY, FLOAT8_PEER, FP8, PEER, PEERS, TUNED, Settings, is_data
from tools.bench.peer_shapes import DEFAULT_SHAPE, SHAPES

Record = dict[str, Any]

SIDES = ("fused", *PEERS, "plain", FAMILY, FP8)
_PEER_RECORDS = (PEER, TUNED, FLOAT8_PEER)
_REFERENCES = {PEER: "the peer", TUNED: "the tuned peer", FLOAT8_PEER: "torchao", "fused": "bf16"}
_CPU_SHRINKS_BY = 256
_SIDE = "tools.bench.peer_sides:run"


def _repeatable(text: str, default: str) -> Any:
    return typer.Option(help=f"{text} Repeatable.", show_default=default)


def main(
    case: Annotated[
        list[str] | None,
        _repeatable(
            "A length or a file of lengths, with every token trained; a data file; or `accuracy`.",
            "accuracy 16384 32768 65536 1024",
        ),
    ] = None,
    side: Annotated[
        list[str] | None,
        _repeatable(
            "ODC's `fused` or `plain` kernels, `fp8`, its family `transformers`, `peer`, or `torchao-*`.",
            "fused peer",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        _repeatable(
            f"One of {', '.join(SHAPES)}. NAME:SIDE,SIDE:CASE,CASE gives it its own sides and cases.",
            DEFAULT_SHAPE,
        ),
    ] = None,
    attention: Annotated[list[str] | None, _repeatable("The peer's back end to try.", "sdpa varlen")] = None,
    only_best: Annotated[
        bool, typer.Option("--only-best", help="Run the peer only tuned, on its first back end.")
    ] = False,
    fixed_tuning: FixedTuningOption = False,
    tokenizer: Annotated[str | None, typer.Option(help="For data files of text: a hub id or a path.")] = None,
    max_length: Annotated[int | None, typer.Option(min=64, help="Cut samples.", show_default="65536")] = None,
    step_tokens: Annotated[
        int | None, typer.Option(min=2, help="In a step of equal lengths.", show_default="65536")
    ] = None,
    file_tokens: Annotated[
        int | None, typer.Option(min=2, help="About how many in a file's step.", show_default="262144")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed steps, after one to warm up.")] = 2,
    peak_tflops: Annotated[
        float, typer.Option(min=1e-6, help="The GPU's, in bf16. By default an H100's.")
    ] = 989,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Only try the benchmark, even if there is a GPU.")
    ] = False,
    output: command.OutputOption = None,
    profile: Annotated[
        Path | None,
        typer.Option(help="A text file for the top kernels of one more step. `fp8` always prints its own."),
    ] = None,
    timeout: command.TimeoutOption = 300,
) -> None:
    """Time whole steps of each shape of model. Exits with 1 if a side's process fails."""
    started, console = time.monotonic(), command.new_console()
    machine = Machine.choose(Mode.cpu if cpu else None, 1, None, 100, timeout)
    on_gpu = machine.mode is not Mode.cpu
    machine = dataclasses.replace(machine, mode=Mode.gpus) if on_gpu else machine
    shrink, runs = 1 if on_gpu else _CPU_SHRINKS_BY, []
    cases = case or [ACCURACY, *(str(length // shrink) for length in (16_384, 32_768, 65_536, 1024))]
    for text in shape or [DEFAULT_SHAPE]:
        name, own_sides, own_cases = [*text.split(":", 2), "", ""][:3]
        sides = _chosen("--side", own_sides.split(",") if own_sides else side or ["fused", PEER], SIDES)
        _chosen("--shape", [name], tuple(SHAPES))
        runs += [(name, each, own_cases.split(",") if own_cases else cases) for each in sides]
    if on_gpu and any(each in PEERS for _, each, _ in runs) and not importlib.util.find_spec("liger_kernel"):
        raise UsageError("The peer needs Liger: pip install liger-kernel, or name other sides with --side.")
    settings = Settings(
        cases=(),
        preset="",
        max_length=max_length or 65_536 // shrink,
        step_tokens=step_tokens or 65_536 // shrink,
        file_tokens=file_tokens or 262_144 // shrink,
        repeats=repeats,
        tokenizer=tokenizer and _absolute(tokenizer),
        attentions=(),
        profile=profile and profile.absolute(),
        only_best=only_best,
        fixed_tuning=fixed_tuning,
    )
    jobs = [
        dataclasses.replace(
            settings,
            preset=name if on_gpu else SHAPES[name].on_cpu,
            attentions=_chosen(
                "--attention", attention or [*SHAPES[name].attentions], SHAPES[name].attentions
            ),
            side=each,
            cases=tuple(map(_absolute, its_cases)),
        )
        for name, each, its_cases in runs
    ]
    # Mistakes show now, and not after minutes on a GPU.
    for each in dict.fromkeys(each for job in jobs for each in job.cases):
        settings.samples(each, 2) if is_data(each) else settings.lengths(each)
    if profile:
        profile.parent.mkdir(parents=True, exist_ok=True)
        profile.write_text("")
    if not on_gpu:
        console.print("On a CPU this only tries the benchmark: a tiny model, and a peer without Liger.")

    records: list[Record] = []
    failed: list[str] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="odc-turns-")))
        stack.enter_context(fixed_fla(fixed_tuning))
        # A process for each side, so that Liger patches only the peer, and a crash costs only one side's
        # results. All prepare at once, and then take turns on the device.
        jobs = [dataclasses.replace(job, turn=folder / f"turn-{n}") for n, job in enumerate(jobs)]
        processes = [stack.enter_context(start_ranks(machine, _SIDE, job)) for job in jobs]
        ready = []
        for job, results in zip(jobs, processes, strict=True):
            with _noting_failure(job, failed):
                (device,), _ = next(results), next(results)
                ready.append((job, results, device))
        console.print(f"Prepared in {time.monotonic() - started:.0f} s.")
        for job, results, device in ready:
            assert job.turn is not None
            job.turn.touch()
            console.print(f"\n{job.side}: {job.preset} on {device['name']}, torch {device['torch']}")
            with _noting_failure(job, failed):
                for record in results:
                    records.append(
                        with_rates(record | {"preset": job.preset}, peak_tflops if on_gpu else None)
                    )
                    lines = "  ".join(filter(None, _cells(records[-1]))), *record.get("profile", ())
                    console.print("\n".join(lines))
                    if output:
                        write_json(output, {"device": device, "records": records})
    for preset in dict.fromkeys(record["preset"] for record in records):
        console.print(f"\n{preset}", summary([each for each in records if each["preset"] == preset]))
    console.print(f"Took {time.monotonic() - started:.0f} s.")
    if failed:
        raise OdcError(" ".join(failed))


def with_rates(record: Record, peak_tflops: float | None) -> Record:
    if "seconds" not in record:
        return record
    seconds = statistics.median(record["seconds"])
    share = peak_tflops and record["flops"] / seconds / (peak_tflops * 1e12)
    return record | {"tokens_per_s": sum(record["lengths"]) / seconds, "share_of_peak": share}


def summary(records: list[Record]) -> Table:
    """Each case's sides, the peers in their best configurations."""
    table = Table("Case", "Side", "Result", "Of peak", "Memory", "Start-up", "Loss", box=None)
    references = [side for side in _REFERENCES if any(record["side"] == side for record in records)]
    for side in references:
        table.add_column(f"To {_REFERENCES[side]}")
    for case in dict.fromkeys(record["case"] for record in records):
        mine = [record for record in records if record["case"] == case]
        key, best = ("distance", min) if case == ACCURACY else ("tokens_per_s", max)
        tried = ([each for each in mine if each["side"] == side and key in each] for side in references)
        bests = [best(each, key=itemgetter(key)) if each else None for each in tried]
        for record in mine:
            if record in bests or record["side"] not in _PEER_RECORDS:
                ratios = [
                    f"{record[key] / each[key]:.2f}" if each and key in record else "" for each in bests
                ]
                table.add_row(*_cells(record), *ratios)
    return table


@contextmanager
def _noting_failure(job: Settings, failed: list[str]) -> Iterator[None]:
    try:
        yield
    except OdcError as error:
        failed.append(f"{job.side} of {job.preset}: {error}")


def _cells(record: Record) -> list[str]:
    side = record["side"] if record["side"] in _PEER_RECORDS else "ODC"
    cells = [Path(record["case"]).name, f"{side} {record['name']}"]
    if "seconds" not in record:
        return [*cells, record.get("failure") or f"{record['distance']:.2e} from fp32", "", "", "", ""]
    spread = max(record["seconds"]) / min(record["seconds"]) - 1
    return [
        *cells,
        f"{record['tokens_per_s']:,.0f} tokens/s (spread {spread:.1%})",
        f"{record['share_of_peak']:.1%}" if record["share_of_peak"] else "",
        f"{record['peak_memory_gib']:.1f} GiB" if record["peak_memory_gib"] else "",
        f"{record['start_up_s']:.1f} s",
        f"{record['loss']:.4f}",
    ]


def _chosen(option: str, values: list[str], known: tuple[str, ...]) -> tuple[str, ...]:
    for value in values:
        if value not in known:
            raise UsageError(f"{option} {value}: choose from {', '.join(known)}.")
    return tuple(dict.fromkeys(values))


def _absolute(name: str) -> str:
    """A side's process starts in another folder."""
    return (
        str(Path(name).absolute())
        if not name.isdecimal() and name != ACCURACY and Path(name).exists()
        else name
    )


if __name__ == "__main__":
    command.run_command(main)
