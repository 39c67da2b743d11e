"""What each rank of the training benchmark runs: a trainer for each variant, in turns on the same steps."""

import dataclasses
import gc
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from itertools import accumulate, chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from odc.balance.cost import Flops
from odc.balance.prices import GPU_ATTENTION_RATE
from odc.data import Batches
from odc.launch.world import World
from odc.models import ModelSource
from odc.registry import option_fields
from odc.training import Config
from odc.training.inputs import load_inputs
from odc.training.optim import local_gradients
from odc.training.trainer import StepResult, Trainer
from odc.training.update import squared_norm
from tools.bench import lockstep  # noqa: F401  (it registers its entry)
from tools.bench.cases import SLOW_RANK, VOCABULARY, Case, Settings, Step, Variant
from tools.bench.peer_shapes import halved

ROWS: dict[str, Callable[[int, list[int]], dict[str, Any]]] = {
    "sft": lambda _, ids: {"input_ids": ids},
    # Each group has a right and a wrong answer, so no advantage is zero.
    "grpo": lambda number, ids: {"input_ids": ids, "group": number // 2, "reward": number % 2},
}
"""For each objective, the row of a given number that costs as much as these tokens."""

Running = tuple[Trainer, Iterator[StepResult]]


class Replay(Batches):
    """The file's steps, in a given order."""

    def __init__(self, steps: list[Step], order: list[int]) -> None:
        bounds = list(pairwise([0, *accumulate(map(len, steps))]))
        self._rows = [np.arange(*bounds[number]) for number in order]

    def __call__(self, step: int) -> np.ndarray:
        return self._rows[step - 1]


class Script:
    """The steps of consecutive cases that run on the same trainers."""

    def __init__(self, settings: Settings, cases: list[Case]) -> None:
        self.cases = cases
        self.steps: list[Step] = [(settings.token_cap(cases[0]),) * settings.ranks]
        """Those in the file. The first gives every rank the largest microbatch."""
        self.order = [0]
        self.warmups = [settings.warmup_steps, *[1] * (len(cases) - 1)]
        self.pauses: set[int] = set()
        """The numbers of the steps after which the GPU must have nothing left to run."""
        for case, warmup in zip(cases, self.warmups, strict=True):
            first = len(self.steps)
            self.steps += settings.draw(case, warmup)
            measured = range(first, first + case.steps)
            profiled = [[first]] if settings.profile else []
            for turn in (range(measured.stop, len(self.steps)), *[measured] * case.repeats, *profiled):
                self.order += turn
                self.pauses.add(len(self.order))


def run(world: World, settings: Settings, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields each case's measurements."""
    alike = groupby(settings.cases, lambda case: (settings.token_cap(case), case.variants, case.slow))
    jobs = [(Script(settings, list(cases)), folder / f"rows-{n}.jsonl") for n, (_, cases) in enumerate(alike)]
    if settings.model:  # All ranks import its code now, and not after those that write the rows.
        ModelSource.from_preset(_model(world, settings)["preset"]).build()
    with world.group.together():
        for script, file in jobs[world.group.rank :: world.group.size]:
            _write_rows(script, ROWS[settings.objective], file)
            case = script.cases[0]
            load_inputs(_config(world, settings, case, case.variants[0], file))  # To fill the cache.
    for script, file in jobs:
        with ExitStack() as stack:
            runs = [_start(world, settings, script, each, file, stack) for each in script.cases[0].variants]
            for case, warmup in zip(script.cases, script.warmups, strict=True):
                yield from _run_case(world, settings, case, warmup, runs)


def _write_rows(script: Script, row: Callable[[int, list[int]], dict[str, Any]], file: Path) -> None:
    generator = np.random.default_rng(0)
    with file.open("w") as stream:
        for number, length in enumerate(chain(*script.steps)):
            print(json.dumps(row(number, generator.integers(VOCABULARY, size=length).tolist())), file=stream)


def _model(world: World, settings: Settings) -> dict[str, Any]:
    if settings.model:
        return halved(settings.model, settings.shape.layers, world.device.type)
    return {"preset": "small", "overrides": settings.shape.overrides}


def _config(world: World, settings: Settings, case: Case, variant: Variant, file: Path) -> Config:
    cap = settings.token_cap(case)
    return Config.from_dict(
        {
            "model": _model(world, settings),
            "data": {"path": str(file), "max_length": cap, "cache_dir": str(file.parent / "cache")},
            "objective": settings.objective,
            "train": {"microbatch_tokens": cap, "recompute": False, "clip_norm": None},
            # AdamW does all its work, yet every variant keeps the same weights.
            "optim": {"lr": 0.0},
            "balance": {
                "type": variant.policy,
                "cost": {"type": variant.cost, **dict(variant.prices)},
                "steal": variant.steal,
            },
            "sharding": variant.sharding,
            "comm": {
                "transport": variant.transport,
                "accumulate": settings.accumulate,
                "timeout_s": world.group.timeout_s,
            },
        }
    )


def _start(
    world: World, settings: Settings, script: Script, variant: Variant, file: Path, stack: ExitStack
) -> Running:
    case, steps, order = script.cases[0], script.steps, script.order
    config = _config(world, settings, case, variant, file)
    inputs = dataclasses.replace(load_inputs(config), batches=Replay(steps, order), steps=len(order))
    trainer = stack.enter_context(Trainer(config, inputs, world))
    if variant.reduce_once:
        counts = [len(settings.plan(case, variant, step, _prices(trainer))[0].ranks[0]) for step in steps]
        _reduce_once_a_step(trainer.model, [counts[number] for number in order])
    running = trainer.steps(may_run_on=lambda number: number not in script.pauses)
    next(running)
    if case.slow and world.group.rank == SLOW_RANK:
        for unit in trainer.model.units():
            unit.register_forward_pre_hook(_rehearse)
    return trainer, running


def _run_case(
    world: World, settings: Settings, case: Case, warmup: int, runs: list[Running]
) -> Iterator[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    reference: list[torch.Tensor] = []
    for trainer, running in runs:
        for _ in range(warmup):
            next(running)
        gradients = local_gradients(trainer.model)
        reference = reference or [gradient.clone() for gradient in gradients]
        difference = _relative_difference(world, gradients, reference)
        results.append(
            {
                "link": trainer.link,
                "prices": _prices(trainer),
                "gradient_difference": difference,
                "repeats": [],
            }
        )

    gc.collect()  # Or the full collection that so much setting up brings on would fall in some step.
    turns = list(zip(runs, results, strict=True))
    for repeat in range(case.repeats):
        # Back and forth, so that a drift in the machine's speed favours no variant.
        for (_, running), result in turns[:: -1 if repeat % 2 else 1]:
            result["repeats"].append(_time(world, running, case.steps))
    attention_rate = GPU_ATTENTION_RATE if world.device.type == "cuda" else 1
    yield {
        "dtype": str(trainer.settings.dtype).removeprefix("torch."),
        "parameters": sum(parameter.numel() for parameter in trainer.model.parameters()),
        "model_crossover": trainer.model.flops.crossover * attention_rate,
        "variants": results,
    }
    if settings.profile:
        for variant, (_, running) in zip(case.variants, runs, strict=True):
            _profile(world, running, f"{case.name}: {variant.name}", settings.profile)


def _prices(trainer: Trainer) -> dict[str, Any]:
    return {field.name: getattr(trainer.scheduler.cost, field.name) for field in option_fields(Flops)}


def _time(world: World, running: Iterator[StepResult], steps: int) -> dict[str, Any]:
    world.group.exchange(None)
    started = time.perf_counter()
    results = list(islice(running, steps))
    if world.device.type == "cuda":
        torch.cuda.synchronize()  # The last update may still be running.
    return {
        "seconds": max(world.group.exchange(time.perf_counter() - started)),
        "step_seconds": [result.metrics["time/step_s"] for result in results],
        "timelines": [result.timeline.spans for result in results],
        "peak_memory_gib": results[-1].metrics.get("perf/peak_memory_gib"),
    }


def _relative_difference(world: World, gradients: list[torch.Tensor], reference: list[torch.Tensor]) -> float:
    errors = [ours - theirs for ours, theirs in zip(gradients, reference, strict=True)]
    squares = [float(squared_norm(each, world.device)) for each in (errors, reference)]
    error, whole = np.sum(world.group.exchange(squares), axis=0)
    return float(np.sqrt(error / whole))


def _reduce_once_a_step(model: Any, microbatches: list[int]) -> None:
    """Keep whole gradients on each rank until a step's last microbatch. `microbatches` counts each step's."""
    is_last = (number == count - 1 for count in microbatches for number in range(count))
    model.register_forward_pre_hook(lambda *_: model.set_requires_gradient_sync(next(is_last)), prepend=True)


def _rehearse(unit: nn.Module, args: tuple[Any, ...]) -> None:
    """Run the unit's forward and backward once more and drop the result, which halves the rank's speed."""
    hidden = args[0].detach().requires_grad_()
    output = unit.forward(hidden, *args[1:])  # Not `unit(...)`, which would gather again.
    torch.autograd.grad(output, [hidden, *unit.parameters()], output.detach())


def _profile(world: World, running: Iterator[StepResult], title: str, path: Path) -> None:
    profiler = torch.profiler.profile() if world.group.rank == 0 else None
    with profiler or nullcontext():
        world.group.exchange(None)
        next(running)
    if profiler:
        averages = profiler.key_averages()
        with path.open("a") as stream:
            for key in ["self_cpu_time_total"] + ["self_device_time_total"] * (world.device.type == "cuda"):
                print(f"{title}, by {key}", averages.table(sort_by=key, row_limit=30), sep="\n", file=stream)
