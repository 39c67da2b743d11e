"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
import torch.distributed as dist

from odc.balance import Timeline, Workload
from odc.balance.plan import checked_speeds
from odc.comm import ACCUMULATORS
from odc.comm.watchdog import Watchdog
from odc.errors import OdcError
from odc.objectives import Batch
from odc.sharding import attach
from odc.training.config import Config
from odc.training.determinism import Seeds, deterministic_kernels
from odc.training.fit import Fit
from odc.training.inputs import Inputs, check_longest
from odc.training.optim import clip, local_gradients
from odc.training.outcome import Outcome
from odc.training.parallel import shard_model
from odc.training.planner import Planned, Planner, priced
from odc.training.runner import Runner
from odc.training.services import TrainerServices
from odc.training.splitting import Splitter
from odc.training.warmup import load_kernels
from odc.training.world import World

MOST_SKIPS_IN_A_ROW = 5
_EVAL_ROWS_PER_RANK = 64  # In one pass. More balance better, but take longer to plan.


@dataclass(frozen=True)
class StepResult:
    step: int
    metrics: dict[str, float]
    timeline: Timeline
    started: float
    """On the clock of `time.perf_counter`."""


@runtime_checkable
class Stateful(Protocol):
    """Something with state of its own, such as an objective's, that a resumed run needs back."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values, with tensors anywhere among them, the same on every rank. Called between steps."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank before the first step, with the tensors in host memory."""


class Trainer:
    """A sharded model and its optimizer. Every method is collective."""

    def __init__(
        self, config: Config, inputs: Inputs, world: World, watchdog: Watchdog | None = None
    ) -> None:
        """Without a `watchdog` of the job's, the engine keeps its own."""
        self._config, self._inputs, self._world = config, inputs, world
        self.stateful: dict[str, Stateful] = {}
        """What checkpoints hold besides the model and the optimizer, under names that must never change."""
        checked_speeds(config.balance.speeds, world.group.size)
        self.fit = Fit.of(config, inputs, world)
        check_longest(inputs, self.fit.microbatch_tokens, self.fit.sharers)
        with self.fit.naming_what_to_change():
            self.model = shard_model(config, inputs, world, self.fit)
        self.cost = priced(config.cost, self.model, world)
        self.optimizer = config.optimizer.build(
            config.schedule.groups(self.model.parameters()), config.schedule.lr
        )
        self._seeds = Seeds(config.train.seed if config.train.deterministic else None, world.device)
        with self.fit.naming_what_to_change(), ExitStack() as stack:
            if config.train.deterministic:
                stack.enter_context(deterministic_kernels(world.group))
            self._engine = attach(
                self.model,
                transport=config.transport,
                sharding=config.sharding,
                accumulate=config.accumulator,
                reduce="sum",  # The loss has one denominator over all ranks.
                constant_frozen=True,
                deterministic=config.train.deterministic,
                timeout_s=config.comm.timeout_s,
                patience_s=config.comm.patience_s,
                watchdog=watchdog or True,
            )
            stack.enter_context(self._engine)
            connection, tokens, splitter = self._engine.connection, self.fit.microbatch_tokens, None
            if connection and world.device.type == "cuda":
                load_kernels(self.model, self.fit, inputs.longest if self.fit.sharers > 1 else 0)
            if connection and self.fit.sharers > 1:
                splitter = Splitter(config, connection, self.model, inputs.longest, tokens, self.fit.dtype)
                stack.callback(splitter.close)
            self._runner = Runner(
                self.model, self._engine, world, config.balance.steal, splitter, self._seeds
            )
            empty = Workload(
                lengths=(),
                ranks=world.group.size,
                microbatch_tokens=tokens,
                packing_tokens=self.fit.packing_tokens,
                cost=self.cost,
                stealing=config.balance.steal and connection is not None,
                splittable=splitter is not None,
                hosts=tuple(connection.hosts) if connection else (),
            )
            self._planner = Planner(config.policy, empty, config.balance.speeds, self._engine.lockstep)
            services = TrainerServices(config, inputs, world.group, self._engine, self._planner, self._runner)
            self._feed = config.objective.feed(inputs, services)
            self._cleanup = stack.pop_all()
        if isinstance(self._feed, Stateful):
            self.stateful["objective"] = self._feed
        self._has_updated = False
        self.skips = 0
        """How many steps in a row have had a non-finite gradient."""

    @property
    def link(self) -> str:
        """How the ranks communicate, for logs."""
        if connection := self._engine.connection:
            accumulator = ACCUMULATORS.describe(self._config.accumulator)["type"]
            return f"{connection.description} with {accumulator} accumulation"
        backend = dist.get_backend(self._world.mesh.get_group())
        return f"collectives over {backend}" if self._world.group.size > 1 else "no communication"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def steps(self, first: int = 1) -> Iterator[StepResult]:
        """Train from `first` on, yielding each step. Its clipped gradients stay in `.grad` until the next."""
        last, every = self._inputs.steps, self._config.train.eval_every
        upcoming = None
        for step in range(first, last + 1):
            started = time.perf_counter()
            with self.fit.naming_what_to_change():
                planned = upcoming() if upcoming else self._planner.plan(self._batch(step))
                is_ready = step < last and self._feed.is_ready(step + 1)
                upcoming = cache(partial(self._planner.plan, self._batch(step + 1))) if is_ready else None
                result = self._step(step, planned, started, upcoming)
                if step == last or (every and step % every == 0):
                    result.metrics.update(self.evaluate())
            yield result

    def _batch(self, step: int) -> Batch:
        self._seeds.begin(step, "batch")
        return self._feed.batch(step)

    def _step(
        self, step: int, planned: Planned, started: float, plan_next: Callable[[], object] | None
    ) -> StepResult:
        work_started = time.perf_counter()
        self._seeds.begin(step, f"rank {self._world.group.rank}")
        self.optimizer.zero_grad()
        outcome = self._runner.run(planned, backward=True, meanwhile=plan_next)
        lr = self._config.schedule.lr_at(step, self._inputs.steps)
        updated = self._update(outcome.gradient_norm, lr)
        self._planner.learn(outcome.measurements)
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()
        ended, batch = time.perf_counter(), planned.batch

        metrics = _means("train", _totals(batch, outcome)) | {
            "train/grad_norm": outcome.gradient_norm,
            "train/lr": lr,
            "train/tokens": batch.trained_tokens,
            "time/step_s": ended - started,
            "time/train_s": ended - work_started,
            **{f"time/{phase}_s": seconds for phase, seconds in batch.seconds.items()},
            "perf/tokens_per_s": sum(batch.lengths) / (ended - started),
            "perf/idle": outcome.timeline.idle,
            "perf/idle_predicted": planned.idle,
        }
        if outcome.peak_bytes:
            metrics["perf/peak_memory_gib"] = outcome.peak_bytes / 2**30
        if not updated:
            metrics["train/skipped"] = 1
        return StepResult(step, metrics, outcome.timeline, work_started)

    def _update(self, norm: float, lr: float) -> bool:
        """Every rank has the same `norm`, so all update or all skip."""
        if not math.isfinite(norm):
            self.skips += 1
            if self.skips == MOST_SKIPS_IN_A_ROW:
                raise OdcError(
                    f"{self.skips} steps in a row had a non-finite gradient. Try a lower optim.lr."
                )
            return False
        self.skips = 0
        clip(local_gradients(self.model), norm, self._config.train.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self._has_updated:
            self.optimizer.step()
        else:
            self._config.optimizer.first_step(self.optimizer)
        self._has_updated = True
        return True

    def evaluate(self) -> dict[str, float]:
        """The objective's terms over the held-out rows, each row counted once."""
        if (dataset := self._inputs.eval) is None:
            return {}
        totals: defaultdict[str, Any] = defaultdict(lambda: np.zeros(2))
        rows, size = range(len(dataset)), _EVAL_ROWS_PER_RANK * self._world.group.size
        self.model.eval()
        for start in rows[::size]:
            batch = self._feed.held_out(rows[start : start + size])
            outcome = self._runner.run(self._planner.plan(batch), backward=False)
            for name, total in _totals(batch, outcome).items():
                totals[name] += total
        self.model.train()
        return _means("eval", totals)


def _totals(batch: Batch, outcome: Outcome) -> dict[str, tuple[float, float]]:
    """Each metric's sum and denominator."""
    terms = {name: (values.sum(), batch.denominators[name]) for name, values in outcome.terms.items()}
    return {**terms, **batch.facts}


def _means(section: str, totals: dict[str, Any]) -> dict[str, float]:
    return {f"{section}/{name}": float(total / (count or 1)) for name, (total, count) in totals.items()}
