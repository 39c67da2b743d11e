"""What each rank of the host benchmark runs: layers so narrow that the GPU is never the limit."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # It registers the back end "fake".
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

import odc
from odc.balance.splitting import CONTEXT_MICROBATCHES
from odc.launch.world import World
from odc.models import LanguageModel, ModelSource, pack
from odc.models.recompute import Fused
from tools.bench.cases import Shape

_WIDTH, _MICROBATCHES = 256, 3


class Variant(NamedTuple):
    model: Any
    seconds: Callable[[], float]
    """Runs some microbatches, and returns the host's time for one."""


def run(world: World, settings: dict[str, int], folder: Path) -> Iterator[dict[str, list[list[float]]]]:
    """Yields each variant's seconds a layer: for two gathers a microbatch and for one, in each repeat.

    All ranks run the same variant at once.
    """
    layers, tokens, ranks = settings["layers"], settings["tokens"], world.group.size
    build = partial(_model, layers, world.device)
    fake = DeviceMesh.from_group(dist.new_group(backend="fake"), world.device.type)
    with ExitStack() as stack:
        daemon, direct = (
            stack.enter_context(odc.attach(build(world.mesh), accumulate=name, reduce="sum"))
            for name in ("daemon", "direct")
        )
        splitting = {"type": "split-all", "group_size": ranks}
        # A microbatch needs room for its parts' contexts too.
        four_parts = 4 * tokens * ranks // CONTEXT_MICROBATCHES
        variants = {
            "Unsharded": _plain(build(None), tokens, world.device),
            "Stock FSDP2 on a fake process group": _plain(build(fake), tokens, world.device),
            "Whole samples, direct": _scheduled(direct, "lb-mini", tokens, [tokens] * ranks),
            "Whole samples, daemon": _scheduled(daemon, "lb-mini", tokens, [tokens] * ranks),
            "1 part, daemon": _scheduled(daemon, splitting, tokens, [tokens * ranks]),
            "4 parts, daemon": _scheduled(daemon, splitting, four_parts, [tokens * ranks] * 4),
        }
        seconds: dict[str, list[list[float]]] = {name: [[], []] for name in variants}
        for variant in variants.values():
            _time(world, variant, reshards=True)  # To warm up.
        gc.collect()  # Or the full collection that setting up brings on would fall in some variant's time.
        for _ in range(settings["repeats"]):
            for name, variant in variants.items():
                for column, reshards in zip(seconds[name], (True, False), strict=True):
                    column.append(_time(world, variant, reshards) / layers)
    yield seconds


def _time(world: World, variant: Variant, reshards: bool) -> float:
    for unit in variant.model.units():
        if isinstance(unit, FSDPModule):
            unit.set_reshard_after_forward(reshards)
    variant.model.zero_grad()
    if world.device.type == "cuda":
        torch.cuda.synchronize()
    world.group.exchange(None)
    return float(np.mean(world.group.exchange(variant.seconds())))


def _model(layers: int, device: torch.device, mesh: DeviceMesh | None) -> LanguageModel:
    overrides = Shape(layers, _WIDTH, _WIDTH // 2, 2 * _WIDTH).overrides
    model = ModelSource.from_preset("small", **overrides, model_type="qwen2").build()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for unit in (*model.units(), model) if mesh else ():
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, dtype, cast_forward_inputs=False))
    model.to_empty(device=device)
    model.initialize(0)
    model.fused = Fused(equal_weights=True)
    return model if mesh else model.to(dtype)


def _plain(model: LanguageModel, tokens: int, device: torch.device) -> Variant:
    ids = np.zeros(tokens, np.int64)

    def seconds() -> float:
        started = time.perf_counter()
        for _ in range(_MICROBATCHES):
            model(pack([(ids, ids)], device)).sum().backward()
        return (time.perf_counter() - started) / _MICROBATCHES

    return Variant(model, seconds)


def _scheduled(engine: odc.Engine, policy: Any, cap: int, lengths: list[int]) -> Variant:
    """`lengths` make one microbatch on each rank. Its time includes any wait for a peer's host."""
    scheduler = odc.Scheduler(engine, cap, policy=policy, share_prefixes=False)
    samples = [{"input_ids": np.zeros(length, np.int64)} for length in lengths] * _MICROBATCHES

    def seconds() -> float:
        with scheduler.step(samples) as step:
            started, count = time.perf_counter(), 0
            for microbatch in step:
                microbatch.log_probs().sum().backward()
                count += 1
            assert count == _MICROBATCHES, f"the plan has {count} microbatches, so it packs other lengths"
            return (time.perf_counter() - started) / count

    return Variant(engine.model, seconds)
