"""The process of one side of the benchmark against transformers: ODC's trainer, or the peer."""

import dataclasses
import gc
import json
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch
import transformers

from odc.data import Sample
from odc.data.dataset import count_targets
from odc.errors import UsageError
from odc.launch.world import World
from odc.models import ModelSource
from odc.models.transformers.model import Wrapped
from odc.training import Config
from odc.training.inputs import Inputs, load_inputs
from odc.training.trainer import StepResult, Trainer
from tools.bench.fixed_tuning import narrow_liger
from tools.bench.peer_cases import ACCURACY, FAMILY, FLOAT8_PEER, FP8, PEER, PEERS, TORCHAO, TUNED, Settings
from tools.bench.peer_fp8 import Float8Peer
from tools.bench.peer_shapes import REHEARSAL, SHAPES, as_preset, config_of
from tools.bench.peer_transformers import CHECKPOINTING, Peer, auto_class
from tools.bench.training import Replay

Record = dict[str, Any]
Gradients = dict[str, torch.Tensor]

_CLIP_NORM = 1.0
_PROFILE_ROWS, _PRINTED_ROWS = 25, 12
_LONGEST_WAIT_S = 24 * 3600


def run(world: World, settings: Settings, folder: Path) -> Iterator[Record]:
    """Yields a record for each configuration of each case. With a `turn`, first one that says it is ready."""
    if settings.turn and settings.preset in SHAPES and SHAPES[settings.preset].rehearses:
        rehearse(world, settings, folder)
    bench = _Bench(world, settings, folder, config_of(settings.preset))
    records = bench.speeds()
    gc.freeze()  # Collections between cases then pass over all that was imported.
    if settings.turn:
        yield {}
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while not settings.turn.exists():
            if time.monotonic() > deadline:
                raise TimeoutError("This side's turn never came.")
            time.sleep(0.02)
    if ACCURACY in settings.cases:
        yield from bench.accuracy()
    yield from records


def rehearse(world: World, settings: Settings, folder: Path) -> None:
    """Compile and load the kernels, by steps of a model with one layer and a small vocabulary."""
    cases = tuple(each for each in settings.cases if each != ACCURACY)
    settings = dataclasses.replace(settings, cases=cases, repeats=0, profile=None)
    list(_Bench(world, settings, folder, config_of(settings.preset, **REHEARSAL)).speeds())
    _release(world.device)


class _Bench:
    def __init__(self, world: World, settings: Settings, folder: Path, config: Any) -> None:
        self._world, self._settings, self._folder, self._config = world, settings, folder, config
        self._on_gpu = world.device.type == "cuda"
        self._profiles = bool(settings.repeats and (settings.profile or settings.side == FP8))
        self._flops = ModelSource(self._config.to_dict(), None).build().flops
        self._weights = folder / "model" if ACCURACY in settings.cases else None
        """Where all sides must have the same weights, they load them. Otherwise each draws its own."""
        if self._weights:
            _save_random_weights(self._config, world.device, self._weights)

    def speeds(self) -> Iterator[Record]:
        """It does the host's part at once, and uses the device only as the records are read."""
        cases = [each for each in self._settings.cases if each != ACCURACY]
        return (self._peer_speeds if self._settings.side in PEERS else self._odc_speeds)(cases)

    def _odc_speeds(self, cases: list[str]) -> Iterator[Record]:
        """One trainer takes the steps of all cases."""
        settings = self._settings
        steps = [settings.samples(case, self._config.vocab_size) for case in cases]
        inputs = self._inputs(steps, 1 + settings.repeats + self._profiles) if cases else None

        def records() -> Iterator[Record]:
            if inputs is None:
                return
            _release(self._world.device)
            started = time.perf_counter()
            with Trainer(*inputs, self._world) as trainer:
                step, loading = partial(self._step, trainer.steps()), time.perf_counter() - started
                for case, samples in zip(cases, steps, strict=True):
                    title = f"{settings.preset}, {case}: {settings.side}"
                    measure = partial(self._time, step, time.perf_counter() - loading, title)
                    yield (record := self._facts(case, samples) | self._attempt(settings.side, measure))
                    if "failure" in record:  # That has ended the trainer's steps.
                        return

        return records()

    def _peer_speeds(self, cases: list[str]) -> Iterator[Record]:
        auto_class(self._world.device)  # Importing Liger takes seconds.
        if self._on_gpu and self._settings.fixed_tuning:
            narrow_liger()
        return chain.from_iterable(map(self._peer_speed, cases))

    def _peer_speed(self, case: str) -> Iterator[Record]:
        samples = self._settings.samples(case, self._config.vocab_size)
        facts = self._facts(case, samples)
        lengths = set(facts["lengths"])
        # With nothing to pack, only the first back end can be the best.
        is_one_long_length = len(lengths) == 1 and min(lengths) >= self._settings.max_length // 8
        seconds = dict.fromkeys(self._settings.attentions[: 1 if is_one_long_length else None], math.inf)
        for attention in () if self._settings.only_best or self._settings.side in TORCHAO else seconds:
            for record in self._time_peer(samples, case, attention, tuned=False):
                seconds[attention] = min(record.get("seconds", ()), default=math.inf)
                yield facts | record
        for record in self._time_peer(samples, case, min(seconds, key=seconds.__getitem__), tuned=True):
            yield facts | record | {"side": FLOAT8_PEER if self._settings.side in TORCHAO else TUNED}

    def accuracy(self) -> Iterator[Record]:
        """Against ODC's plain path in fp32, which the tests hold to transformers."""
        samples, side = self._settings.samples(ACCURACY, self._config.vocab_size), self._settings.side
        exact = self._odc_gradients(samples, kernels="plain", dtype="fp32", fp8=False)

        def compare(name: str, tuned: bool) -> Record:
            ours = (
                self._peer_gradients(samples, name, tuned) if side in PEERS else self._odc_gradients(samples)
            )
            error = sum(float((ours[key] - exact[key]).square().sum()) for key in exact)
            return {"distance": (error / sum(float(each.square().sum()) for each in exact.values())) ** 0.5}

        kinds = [FLOAT8_PEER] if side in TORCHAO else [PEER, TUNED]
        for each, name in product(kinds, self._settings.attentions) if side in PEERS else [(side, side)]:
            yield {"case": ACCURACY, "side": each} | self._attempt(name, partial(compare, name, each != PEER))

    def _facts(self, case: str, samples: list[Sample]) -> Record:
        """FLOPs count neither recomputation nor the head's rows for untrained tokens."""
        lengths, flops = [len(each.input_ids) for each in samples], self._flops
        targets = sum(count_targets(each.labels) for each in samples)
        skipped = 6 * self._config.hidden_size * self._config.vocab_size * (sum(lengths) - targets)
        total = sum(flops.per_token * n + flops.per_token_squared * n * n for n in lengths) - skipped
        return {
            "case": case,
            "side": self._settings.side,
            "lengths": lengths,
            "targets": targets,
            "flops": total,
        }

    def _step(self, steps: Iterator[StepResult]) -> float:
        loss = next(steps).metrics["train/loss"]
        if self._on_gpu:
            torch.cuda.synchronize()  # The update may still be running.
        return loss

    def _time_peer(self, samples: list[Sample], case: str, attention: str, tuned: bool) -> Iterator[Record]:
        """Down to the first configuration that fits, since those after it only recompute more."""
        peer, loading = self._peer
        for every in CHECKPOINTING[tuned]:
            name = f"{attention}, checkpointing {f'1 layer in {every}' if every else 'off'}"
            peer.configure(attention, tuned, every)
            step, title = (
                partial(peer.step, peer.collate(samples), _CLIP_NORM),
                f"{self._settings.preset}, {case}: {'tuned ' * tuned}{self._settings.side}, {name}",
            )
            name = f"{TORCHAO[self._settings.side]}, {name}" if self._settings.side in TORCHAO else name
            record = self._attempt(name, partial(self._time, step, time.perf_counter() - loading, title))
            yield record
            if "failure" not in record:
                return

    def _time(self, step: Callable[[], float], started: float, title: str) -> Record:
        """Every step ends by waiting for the device."""
        loss, ready, seconds = step(), time.perf_counter(), []
        for _ in range(self._settings.repeats):
            before = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - before)
        peak = torch.cuda.max_memory_allocated() / 2**30 if self._on_gpu else None
        start_up = ready - started - statistics.median(seconds or [0])
        record = {"loss": loss, "seconds": seconds, "start_up_s": start_up, "peak_memory_gib": peak}
        if not self._profiles:
            return record
        lines = _profile(step, title, self._on_gpu)
        if path := self._settings.profile:
            with path.open("a") as stream:
                print("", *lines, sep="\n", file=stream)
        return record | {"profile": lines[: 1 + _PRINTED_ROWS]}

    def _odc_gradients(self, samples: list[Sample], **train: Any) -> Gradients:
        _release(self._world.device)
        with Trainer(*self._inputs([samples], 1, clip_norm=None, **train), self._world) as trainer:
            next(trainer.steps())
            parameters: Any = trainer.model.named_parameters()
            gradients = {name: each.grad.to_local() for name, each in parameters}
            if isinstance(trainer.model, Wrapped):  # Its parameters are the peer's, which a folder's are not.
                return {name.removeprefix("network."): each for name, each in gradients.items()}
            return trainer.model.stored_tensors(gradients, torch.float32)

    def _peer_gradients(self, samples: list[Sample], attention: str, tuned: bool) -> Gradients:
        peer, _ = self._peer
        peer.configure(attention, tuned, 1)
        peer.step(peer.collate(samples), None)
        return peer.gradients()

    @cached_property
    def _peer(self) -> tuple[Peer, float]:
        """With the seconds that it took to load."""
        started = time.perf_counter()
        setting = TORCHAO.get(self._settings.side)
        make = partial(Float8Peer, setting=setting) if setting else Peer
        peer, shape = make(self._config, self._weights, self._world.device), SHAPES.get(self._settings.preset)
        if shape and shape.peer_tokens:
            peer.microbatch_tokens = shape.peer_tokens
        return peer, time.perf_counter() - started

    def _inputs(self, steps: list[list[Sample]], times: int, **train: Any) -> tuple[Config, Inputs]:
        """For a trainer that takes each of `steps` that many times in a row."""
        path = self._folder / f"rows-{time.monotonic_ns()}.jsonl"
        rows = ({"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in chain(*steps))
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        family, kernels = (
            (FAMILY, "fused") if self._settings.side == FAMILY else ("auto", self._settings.side)
        )
        defaults = {"kernels": kernels, "dtype": "bf16", "clip_norm": _CLIP_NORM}
        defaults |= {"kernels": "fused", "fp8": True} if self._settings.side == FP8 else {}
        # The last step of a run takes more metrics, so one more follows those that are timed.
        order = [*(number for number in range(len(steps)) for _ in range(times)), 0]
        model = {"path": str(self._weights)} if self._weights else {"preset": as_preset(self._config)}
        data = {"max_length": self._settings.max_length, "cache_dir": str(self._folder / "cache")}
        config = Config.from_dict(
            {
                "model": model | {"type": family},
                "data": data | {"path": str(path)},
                "train": defaults | {"global_batch_size": max(map(len, steps)), "steps": len(order)} | train,
                "optim": {"lr": 0.0},  # AdamW does all its work, yet both sides keep the same weights.
            }
        )
        batches = Replay([tuple(len(ids) for ids, _ in step) for step in steps], order)
        return config, dataclasses.replace(load_inputs(config), batches=batches)

    def _attempt(self, name: str, measure: Callable[[], Record]) -> Record:
        _release(self._world.device)
        try:
            return {"name": name} | measure()
        except (torch.OutOfMemoryError, UsageError) as error:
            # The trainer may have turned it into advice.
            if not any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__)):
                raise
            return {"name": name, "failure": "out of memory"}


def _release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _save_random_weights(config: Any, device: torch.device, folder: Path) -> None:
    """Every side draws the same, on the device. bf16 holds them exactly."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _profile(step: Callable[[], float], title: str, on_gpu: bool) -> list[str]:
    """A line on the device's idle time, and one for each of the kernels that take longest."""
    kind = "CUDA" if on_gpu else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
        started = time.perf_counter()
        step()
        whole = (time.perf_counter() - started) * 1e9
    raw: Any = profiler.profiler  # `key_averages` would take seconds to build its tree.
    events = [each for each in raw.kineto_results.events() if each.device_type().name == kind]
    taken: Counter[str] = Counter()
    counts, busy, reached = Counter(each.name() for each in events), 0, 0
    for start, length, name in sorted((each.start_ns(), each.duration_ns(), each.name()) for each in events):
        taken[name] += length
        busy += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return [
        f"{title}: {len(events):,} kernels in {whole / 1e6:,.0f} ms, {1 - busy / whole:.1%} of it idle",
        *(
            f"{length / whole:6.1%} {length / 1e6:9.1f} ms {counts[name]:6}x  {name[:110]}"
            for name, length in taken.most_common(_PROFILE_ROWS)
        ),
    ]
