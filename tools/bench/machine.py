"""Starts a benchmark's ranks: on pinned cores, on a GPU each, or on equal slices of one GPU."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from pathlib import Path
from typing import Any

from odc.errors import OdcError, UsageError

_CHECKOUT = Path(__file__).parents[2]
MPS_CONTROL = "nvidia-cuda-mps-control"
_OWN_STREAMS = 4  # As `odc.comm.cuda.queues_for` counts them, which would import torch here.
_MPS_QUEUES = 96  # Clients draw on one pool. On an H200 it has this many at least, and fewer than 320.


class Mode(StrEnum):
    cpu = "cpu"
    gpus = "gpus"
    slices = "slices"


@dataclass(frozen=True)
class Machine:
    mode: Mode
    ranks: int
    cores: tuple[int, ...]
    """On the CPU, one for each rank. Ranks on GPUs share them."""
    sm_percent: int
    """The share of the GPU's SMs in a slice."""
    timeout_s: float

    @classmethod
    def choose(
        cls, mode: Mode | None, ranks: int | None, first_core: int | None, sm_percent: int, timeout_s: float
    ) -> "Machine":
        """By default a rank on each GPU if there are several, else 8 slices of one, else up to 8 cores."""
        gpus = 0 if mode is Mode.cpu else len(visible_gpus())
        mode = mode or (Mode.cpu, Mode.slices, Mode.gpus)[min(gpus, 2)]
        cores = sorted(os.sched_getaffinity(0))[first_core:]
        ranks = ranks or max(2, {Mode.cpu: min(8, len(cores)), Mode.gpus: gpus, Mode.slices: 8}[mode])
        if gpus < (needed := {Mode.cpu: 0, Mode.gpus: ranks, Mode.slices: 1}[mode]):
            raise UsageError(f"--mode {mode} needs {needed} GPUs, and nvidia-smi shows {gpus}.")
        if mode is not Mode.cpu:
            _warn_of_power_limits()
        if mode is Mode.cpu or first_core is not None:
            if len(cores) < ranks:
                raise UsageError(
                    f"{ranks} ranks need a core each, but there are {len(cores)} from --first-core on."
                )
            cores = cores[:ranks]
        return cls(mode, ranks, tuple(cores), sm_percent, timeout_s)

    @property
    def device_type(self) -> str:
        return "cpu" if self.mode is Mode.cpu else "cuda"

    def describe(self, devices: list[dict[str, Any]]) -> str:
        """`devices` are the ranks' own accounts of where they run."""
        name, sms = devices[0]["name"], [device.get("sms") for device in devices]
        if self.mode is Mode.cpu:
            return f"cpu: {self.ranks} ranks of one thread on cores {list(self.cores)} of {name}"
        if self.mode is Mode.gpus:
            return f"gpus: {self.ranks} ranks, each on its own {name}"
        return f"slices: {self.ranks} ranks on one {name} through MPS, with {sms} SMs"


@contextmanager
def start_ranks(machine: Machine, function: str, settings: object) -> Iterator[Iterator[Any]]:
    """Run the generator `module:name` with (world, settings, scratch folder) on every rank.

    Gives what rank 0 yields, as it comes, after a first item that lists the ranks' devices.
    """
    with ExitStack() as stack:
        # Being terminated must still end the ranks and the MPS daemon.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="odc-bench-")))
        (folder / "job").write_bytes(pickle.dumps((machine, function, settings)))
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        environment["GLOO_SOCKET_IFNAME"] = "lo"
        queues = max(8, machine.ranks + _OWN_STREAMS)
        if machine.mode is Mode.slices:
            queues = max(1, min(queues, _MPS_QUEUES // machine.ranks))
        environment.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(queues))
        if machine.mode is Mode.cpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
            # malloc would hand each large tensor back to the kernel, and page faults would be what is timed.
            environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        elif machine.mode is Mode.slices:
            environment |= stack.enter_context(private_mps(folder))
            environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(machine.sm_percent)
            # One rank cannot take back memory that another has cached.
            environment.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        for rank in range(machine.ranks):
            command = [sys.executable, "-m", "tools.bench.rank", str(folder), str(rank)]
            processes.append(subprocess.Popen(command, cwd=_CHECKOUT, env=environment))
        yield _results(folder, processes, machine.timeout_s)


def write_json(path: Path, value: object) -> None:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def _results(folder: Path, processes: list[subprocess.Popen[bytes]], timeout_s: float) -> Iterator[Any]:
    for number in count():
        path, deadline = folder / f"result-{number}", time.monotonic() + timeout_s
        while True:
            codes = [process.poll() for process in processes]
            if path.exists():
                break
            if any(codes):
                raise OdcError(f"A rank failed. The ranks' exit codes are {codes}.")
            if None not in codes:
                return
            if time.monotonic() > deadline:
                raise OdcError(f"The ranks gave no result in {timeout_s:g} s. Raise --timeout.")
            time.sleep(0.1)
        yield json.loads(path.read_text())


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait(60)


def visible_gpus() -> list[str]:
    """Found without CUDA, which would bind this process to a GPU before MPS has started."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    return [uuid for (uuid,) in _query_gpus("uuid")]


def _warn_of_power_limits() -> None:
    """Nothing else shows one. At 200 W of its 700, an H200 trains at a quarter of its speed."""
    for index, limit, default in _query_gpus("index", "power.limit", "power.default_limit"):
        is_known = "[" not in limit + default  # As in [N/A].
        if is_known and float(limit) < float(default):
            print(f"Warning: GPU {index} is limited to {limit} W of its usual {default}.", file=sys.stderr)


def _query_gpus(*fields: str) -> list[list[str]]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    listing = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return [] if listing.returncode else [line.split(", ") for line in listing.stdout.splitlines()]


@contextmanager
def private_mps(folder: Path) -> Iterator[dict[str, str]]:
    """A private MPS daemon, and the variables that lead a client to it. No setting of the GPU changes."""
    if not shutil.which(MPS_CONTROL):
        raise UsageError(f"--mode slices needs {MPS_CONTROL}, which comes with NVIDIA's driver.")
    client = {"CUDA_MPS_PIPE_DIRECTORY": str(folder / "pipe"), "CUDA_MPS_LOG_DIRECTORY": str(folder / "log")}
    for path in client.values():
        Path(path).mkdir()
    daemon = os.environ | client
    if len(gpus := visible_gpus()) > 1:
        # Clients number only the GPUs that the daemon sees.
        daemon["CUDA_VISIBLE_DEVICES"], client["CUDA_VISIBLE_DEVICES"] = gpus[0], "0"
    try:
        # A file and not a pipe, which the daemon would keep open.
        with (folder / "log" / "start.log").open("w") as log:
            started = subprocess.run([MPS_CONTROL, "-d"], env=daemon, stdout=log, stderr=log, timeout=30)
        if started.returncode:
            raise OdcError(f"{MPS_CONTROL} did not start.")
        yield client
    except OdcError as error:
        logs = [line for log in (folder / "log").iterdir() for line in log.read_text().splitlines()[-8:]]
        raise OdcError("\n".join([f"{error} MPS's logs end with:", *logs])) from None
    finally:
        subprocess.run([MPS_CONTROL], input=b"quit\n", env=daemon, timeout=30)
