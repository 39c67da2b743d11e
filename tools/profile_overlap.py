"""Profile one training step on a GPU, and report how its transfers overlap with compute.

    torchrun --standalone --nproc-per-node 4 -m tools.profile_overlap model.preset=qwen2.5-1.5b data.path=...

It takes the arguments of `odc train`, and profiles the last step on rank 0.
"""

import bisect
import json
import os
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import torch.distributed as dist
import typer
from torch.profiler import ProfilerActivity, profile

from odc.launch.launchers import find_launcher
from odc.launch.rendezvous import join
from odc.launch.world import World
from odc.training import Config
from odc.training.config.text import read_arguments
from odc.training.inputs import load_inputs
from odc.training.trainer import Trainer

Event = dict[str, Any]


def main(
    settings: list[str],
    trace: Annotated[Path | None, typer.Option(help="Keep the trace here, for Perfetto.")] = None,
) -> None:
    if (launcher := find_launcher(os.environ)) is None:
        raise typer.BadParameter("Start this with torchrun, mpirun or srun.")
    join(launcher)
    config = Config.from_dict(read_arguments(settings))
    inputs, world = load_inputs(config), World.form("cuda", config.comm.patience_s)
    with Trainer(config, inputs, world) as trainer, tempfile.TemporaryDirectory() as folder:
        steps = trainer.steps()
        for _ in range(inputs.steps - 1):
            next(steps)
        if world.group.rank == 0:
            with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
                next(steps)
            trace = trace or Path(folder, "trace.json")
            profiler.export_chrome_trace(str(trace))
            report([event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"])
        else:
            next(steps)
    dist.destroy_process_group()


def report(events: list[Event]) -> None:
    work = sorted((e for e in events if e.get("cat") in ("kernel", "gpu_memcpy")), key=lambda e: e["ts"])
    streams: dict[int, list[Event]] = defaultdict(list)
    for event in work:
        streams[event["args"]["stream"]].append(event)
    compute = max(streams, key=lambda stream: sum(event["dur"] for event in streams[stream]))
    for stream, queued in sorted(streams.items()):
        common = Counter(event["name"][:40] for event in queued).most_common(2)
        busy_ms = sum(event["dur"] for event in queued) / 1000
        print(f"stream {stream}{' (compute)' * (stream == compute)}: {busy_ms:.1f} ms, mostly {common}")

    # The k-th gather is consumed by the k-th copy-out, which runs on the compute stream.
    gathers = _launched_in(events, work, "FSDP::all_gather")
    uses = _launched_in(events, work, "FSDP::all_gather_copy_out")
    ends = [event["ts"] + event["dur"] for event in streams[compute]]
    leads = []
    for gather, use in zip(gathers, uses, strict=True):
        if gather and use and gather[-1]["args"]["stream"] != compute:
            wanted = ends[bisect.bisect_right(ends, use[0]["ts"]) - 1]
            leads.append((wanted - gather[-1]["ts"] - gather[-1]["dur"]) / 1000)
    print(
        f"{sum(lead > 0 for lead in leads)} of {len(leads)} gathers were complete before compute reached "
        f"their unit; the median lead was {statistics.median(leads):.1f} ms"
    )
    waits = Counter(
        e["name"] for e in events if "Synchronize" in e["name"] and e.get("cat") == "cuda_runtime"
    )
    print(f"host synchronisations in the step: {dict(waits)}")


def _launched_in(events: list[Event], work: list[Event], label: str) -> list[list[Event]]:
    """For each of FSDP2's ranges called `label`, in order, the device work that it launched."""
    ranges = [e for e in events if e.get("cat") == "user_annotation" and e["name"].split(" ")[0] == label]
    ranges.sort(key=lambda event: event["ts"])
    starts = [event["ts"] for event in ranges]
    launches = {
        e["args"]["correlation"]: e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    launched: list[list[Event]] = [[] for _ in ranges]
    for event in work:
        launch = launches.get(event["args"]["correlation"])
        if launch and (index := bisect.bisect_right(starts, launch["ts"]) - 1) >= 0:
            around = ranges[index]
            if launch["ts"] <= around["ts"] + around["dur"] and launch["tid"] == around["tid"]:
                launched[index].append(event)
    return launched


if __name__ == "__main__":
    typer.run(main)
