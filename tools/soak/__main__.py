"""Train under seeded delays and faults, and compare with an undisturbed run.

    python -m tools.soak --steps 2000 --faults 50
    python -m tools.soak --transport cuda-ipc

Link cuts, `nixl` and `mpi` run on test hosts, and need what tools/hosts.py needs.
"""

import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from odc.errors import OdcError, UsageError, suggest
from tools.bench.command import new_console, run_command
from tools.hosts import why_unavailable
from tools.soak import delays, faults, report
from tools.soak.compare import compare, read_metrics
from tools.soak.job import LAUNCHER_OF, run
from tools.soak.recipe import CASES, Recipe

TRANSPORTS = ("shm", "cuda-ipc", *LAUNCHER_OF)
SABOTAGES = ("drop", "double")
_FEWEST_STEPS_TO_SABOTAGE = 20


def main(
    transport: Annotated[str, typer.Option(help=f"One of {', '.join(TRANSPORTS)}.")] = "shm",
    steps: Annotated[int, typer.Option(min=0, help="Steps under delays, in each case.")] = 1000,
    case: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(CASES)}.", show_default="all that apply")
    ] = None,
    fault_count: Annotated[int, typer.Option("--faults", min=0, help="Faults to resume from.")] = 0,
    kind: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(faults.KINDS)}.", show_default="all")
    ] = None,
    sabotage: Annotated[
        str | None, typer.Option(help="drop or double one add under delays. The soak must then fail.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    timeout: Annotated[float, typer.Option(min=1, max=3600, help="The jobs' comm.timeout_s.")] = 30,
    output: Annotated[
        Path | None,
        typer.Option(help="A new folder for the runs.", show_default="temporary, kept on failure"),
    ] = None,
) -> None:
    """Train under seeded delays and faults. The exit code is 1 if a run differs or a promise is broken."""
    cases = case or [name for name in CASES if not (name == "direct" and transport in LAUNCHER_OF)]
    cases, kinds = list(dict.fromkeys(cases)) if steps else [], kind or faults.KINDS
    _check_choice("--transport", [transport], TRANSPORTS)
    _check_choice("--case", case or [], list(CASES))
    _check_choice("--kind", kinds, faults.KINDS)
    _check_choice("--sabotage", [sabotage] if sabotage else [], SABOTAGES)
    planned = list(faults.draw(fault_count, kinds, transport, seed))
    _check_possible(transport, cases, planned)
    if sabotage and steps < _FEWEST_STEPS_TO_SABOTAGE:
        raise UsageError(f"--sabotage needs --steps {_FEWEST_STEPS_TO_SABOTAGE} or more.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the job is ended too.
    recipe = Recipe(_new_folder(output), seed, "cuda" if transport == "cuda-ipc" else "cpu", timeout)
    recipe.write_rows()
    problems = _delays(recipe, transport, cases, steps, sabotage) + _faults(recipe, transport, planned)
    if problems:
        raise OdcError("\n- ".join([f"The soak failed. Its runs are in {recipe.root}.", *problems]))
    if output is None:
        shutil.rmtree(recipe.root)
    print("The soak passed.")


def _delays(recipe: Recipe, transport: str, cases: list[str], steps: int, sabotage: str | None) -> list[str]:
    results, references = {}, {}
    for name in cases:
        case = CASES[name]
        print(f"{name}: {steps} steps on {transport}", flush=True)
        if (key := "reference-exact" if case.deterministic else "reference") not in references:
            references[key] = run(recipe.reference(key, case, steps))
        results[name] = delays.soak(recipe, name, case, transport, references[key], sabotage)
        report.save(recipe.root / "delays.json", results)
    if results:
        report.show_delays(new_console(), results)
    return [f"{name}: {problem}" for name, result in results.items() for problem in result.problems]


def _faults(recipe: Recipe, transport: str, planned: list[faults.Fault]) -> list[str]:
    if not planned:
        return []
    results, problems = {}, []
    for number, fault in enumerate(planned, 1):
        results[number] = struck = faults.strike(recipe, number, fault)
        print(f"Fault {number}: {report.describe(struck)}", flush=True)
        report.save(recipe.root / "faults.json", results)
        problems += [f"Fault {number}: {problem}" for problem in struck.problems]
        if struck.seconds > (limit := faults.promised_s(fault.kind, recipe.timeout_s)):
            problems.append(f"Fault {number}: the job took {struck.seconds:.1f} s to end, not {limit:g}.")
    output, wrong = faults.finish(recipe, transport)
    reference = run(recipe.reference("reference-faults", faults.CASE, len(read_metrics(output))))
    comparison = compare(output, reference, exact=True)
    report.show_faults(new_console(), list(results.values()), comparison)
    return problems + [f"After the faults: {problem}" for problem in wrong + comparison.problems]


def _check_choice(option: str, values: Sequence[str], known: Sequence[str]) -> None:
    for value in values:
        if value not in known:
            raise UsageError(f"{option} {value} is unknown. {suggest(value, known)}")


def _check_possible(transport: str, cases: list[str], planned: list[faults.Fault]) -> None:
    if not cases and not planned:
        raise UsageError("There is nothing to do. Raise --steps or --faults.")
    if transport in LAUNCHER_OF and "direct" in cases:
        raise UsageError(f"--case direct needs mapped memory, which {transport} lacks.")
    if transport == "cuda-ipc":
        from odc.launch.world import resolve_device

        resolve_device("cuda")
    used = {transport, *(fault.transport for fault in planned)}
    if used & LAUNCHER_OF.keys() and (reason := why_unavailable()):
        raise UsageError(f"Link cuts, nixl and mpi cannot run: {reason}. --kind chooses other faults.")


def _new_folder(output: Path | None) -> Path:
    if output is None:
        return Path(tempfile.mkdtemp(prefix="odc-soak-"))
    try:
        output.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"--output {output} must be a new folder: {error.strerror}.") from None
    return output.resolve()


if __name__ == "__main__":
    run_command(main)
