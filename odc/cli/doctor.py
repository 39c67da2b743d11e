"""`odc doctor`."""

import importlib.util
import os
import subprocess
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from odc.cli.lengths import at_most
from odc.errors import printable
from odc.limits import MAX_BUFFER_BYTES

if TYPE_CHECKING:
    from odc.comm import Transport
    from odc.comm.net.checkup import Finding

_LOCAL_RANKS = 2
_TIMEOUT_S = 120.0


def doctor(
    transports: Annotated[
        list[str] | None,
        typer.Argument(help="Names, or entries such as '{type: auto, network: mpi}'. By default, all."),
    ] = None,
    megabytes: Annotated[
        int,
        typer.Option(
            min=1, callback=at_most(MAX_BUFFER_BYTES // 2**20), help="The size of a timed transfer."
        ),
    ] = 16,
) -> None:
    """Check the transports. Says which carry data correctly here, how fast, and why the others do not.

    Starts 2 local ranks, or joins those of torchrun, mpirun or srun. Exits with 1 if `auto`, or a
    transport that you named, does not work.
    """
    import torch.distributed as dist

    from odc.comm import TRANSPORTS
    from odc.comm.net.inventory import inventory, summarize
    from odc.launch.launchers import find_launcher
    from odc.launch.rendezvous import join
    from odc.launch.world import World

    names = transports or [name for name in TRANSPORTS.entries() if name != "collective"]
    chosen = [_parse(name) for name in names]
    findings: Iterator[Finding]
    if launcher := find_launcher(os.environ):
        join(launcher)
        inventories = World.form("cpu", _TIMEOUT_S).group.exchange(inventory())
        findings = (_examine(transport, megabytes) for transport in chosen)
        ranks, speaks = f"{dist.get_world_size()} ranks of {launcher}", dist.get_rank() == 0
    else:
        inventories = [inventory()]
        findings = _examine_locally(chosen, megabytes)
        ranks, speaks = f"{_LOCAL_RANKS} local ranks", True
    if speaks:
        # First, so that a bug report has it even if a transport then hangs or crashes.
        print(f"Checking {ranks}.", *map(printable, summarize(inventories)), sep="\n  ", flush=True)
    failed = False
    for name, finding in zip(names, findings, strict=True):
        failed |= not finding.figures and (name == "auto" or bool(transports))
        if speaks:
            print(_paragraph(name, finding), flush=True)
    if launcher:
        dist.barrier()  # A launcher ends all ranks when one fails, and rank 0 may still be printing.
        dist.destroy_process_group()
    raise typer.Exit(int(failed))


def _parse(text: str) -> "Transport":
    from odc.comm import TRANSPORTS
    from odc.yaml_text import parse_yaml

    where = f"{text[:200]!r} is neither a name nor an entry such as '{{type: nixl}}'"
    return TRANSPORTS.create(parse_yaml(text, where), "transport")


def _examine(transport: "Transport", megabytes: int) -> "Finding":
    """On every rank, with the memory that training would use."""
    from odc.comm.net.checkup import examine
    from odc.comm.shm import Shm
    from odc.launch.world import World

    world = World.form("cpu" if isinstance(transport, Shm) else "auto", _TIMEOUT_S)
    return examine(transport, world.group, megabytes * 10**6)


def _examine_locally(transports: Sequence["Transport"], megabytes: int) -> Iterator["Finding"]:
    from odc.comm.net import Mpi, mpi
    from odc.comm.net.checkup import Finding
    from odc.testing import RankPool

    with RankPool(_LOCAL_RANKS) as forked:
        for transport in transports:
            try:
                if not isinstance(transport, Mpi):
                    yield forked.run(_examine, transport, megabytes)[0]
                elif importlib.util.find_spec("mpi4py") is None:
                    yield Finding(f"mpi4py is not installed: {mpi.INSTALL}")
                else:
                    with RankPool.under_mpirun(_LOCAL_RANKS) as launched:
                        yield launched.run(_examine, transport, megabytes)[0]
            except FileNotFoundError:
                yield Finding(f"There is no mpirun: {mpi.INSTALL}")
            except (AssertionError, OSError, subprocess.SubprocessError) as error:
                yield Finding(str(error).strip().splitlines()[-1])


def _paragraph(name: str, finding: "Finding") -> str:
    lines = f"{'works' if finding.figures else 'does not work'}: {finding.text}".splitlines()
    lines += [f"{label:<38}{figure:>12}" for label, figure in finding.figures.items()]
    return f"\n{name} " + "\n  ".join(lines)
