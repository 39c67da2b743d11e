"""The training loop."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler
from torch.profiler import record_function

from odc.balance.plan import checked_speeds
from odc.comm import ACCUMULATORS
from odc.comm.transport import Collective
from odc.comm.watchdog import Watchdog
from odc.errors import OdcError, Unavailable
from odc.launch.world import World
from odc.models.base import TokenLimits
from odc.objectives import Batch
from odc.schedule import Scheduler, Step
from odc.sharding import Engine, attach
from odc.sharding.staleness import StaleEngine
from odc.training.config.tree import Config
from odc.training.determinism import Seeds, deterministic_kernels
from odc.training.fp8 import enable_fp8
from odc.training.gathered_weights import GatheredWeights
from odc.training.inputs import Inputs, check_longest, may_share
from odc.training.memory_budget import DeviceSettings
from odc.training.metrics import FlopMeter, StepResult, mean_times, split_time
from odc.training.optim import first_non_finite
from odc.training.passes import Passes, Terms, Totals
from odc.training.services import TrainerServices
from odc.training.sharded_model import shard_model
from odc.training.staleness import StaleTraining
from odc.training.step_clock import StepClock
from odc.training.update import Updater

MOST_SKIPS_IN_A_ROW = 5
_EVAL_ROWS_PER_RANK = 64  # In one pass. More balance better, but take longer to plan.
_MOVED = ("weight", "gradient", "key")


class _Queued(NamedTuple):
    batch: Batch
    step: Step
    terms: Terms
    fetch_norm: Callable[[], torch.Tensor]
    peak_bytes: int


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
        self.rank = world.group.rank
        self.stateful: dict[str, Stateful] = {}
        """What checkpoints hold besides the model and the optimizer, under names that must never change."""
        checked_speeds(config.balance.speeds, world.group.size)
        self.settings = settings = DeviceSettings.of(config, inputs, world)
        check_longest(
            inputs, settings.microbatch_tokens, settings.max_split_ranks, may_share(config, inputs.model)
        )
        if config.train.fp8:
            enable_fp8(inputs.model, settings.dtype, world.group)
        self._seeds = Seeds(config.train.seed if config.train.deterministic else None, world.device)
        with settings.explain_out_of_memory(), ExitStack() as stack:
            self.model = shard_model(inputs, world, settings, isinstance(config.transport, Collective))
            self.optimizer = config.optim.build(self.model.parameters(), self.model)
            if config.train.deterministic:
                stack.enter_context(deterministic_kernels(world.group))
            self._engine = stack.enter_context(self._attach(watchdog))
            self.scheduler = self._schedule()
            connection = self._engine.connection
            self.ranks = connection if connection and not any(connection.hosts) else world.group
            """The quickest way for the ranks' hosts to `exchange` values."""
            may_keep_weights = settings.fused and not settings.recompute and world.group.size > 1
            self._passes = Passes(
                self.model,
                self._engine,
                self.scheduler,
                self._engine if isinstance(self._engine, StaleEngine) else self.ranks,
                self._seeds,
                config.objective.shares_prefixes,
                config.model.router_loss,
                GatheredWeights(self.model, settings.dtype, world.device) if may_keep_weights else None,
            )
            self._flops = FlopMeter(self.model, world.group, config.metrics.peak_tflops)
            self._updater = Updater(
                self.optimizer, config.optimizer, config.train.clip_norm, connection, world.mesh.get_group()
            )
            services = TrainerServices(
                config.model,
                inputs,
                config.objective.needs_reference,
                world.group,
                self._engine,
                self._passes,
                settings,
            )
            with self.synchronous():
                self._feed = config.objective.feed(inputs, services)
            stack.callback(self._feed.close)
            self._cleanup = stack.pop_all()
        self._stale = None
        if isinstance(engine := self._engine, StaleEngine):
            parts = self._feed, self._passes, self.optimizer, self._updater, self._seeds
            self._stale = StaleTraining(engine, *parts, self._is_detailed, self._report)
        if isinstance(self._feed, Stateful):
            self.stateful["objective"] = self._feed
        self.skips = 0
        """How many steps in a row have had a non-finite gradient."""
        self.short_step_s = 2.0 if world.device.type == "cuda" else 0.0
        """Longer steps never overlap: it would gain under 1%, and delay their results and any stop."""

    def _attach(self, watchdog: Watchdog | None) -> Engine:
        comm = self._config.comm
        return attach(
            self.model,
            transport=comm.transport,
            sharding=self._config.sharding,
            accumulate=comm.accumulate,
            reduce="sum",  # The loss has one denominator over all ranks.
            constant_frozen=True,
            deterministic=self._config.train.deterministic,
            staleness=self._config.train.staleness,
            timeout_s=comm.timeout_s,
            patience_s=comm.patience_s,
            watchdog=watchdog or True,
        )

    def _schedule(self) -> Scheduler:
        balance, settings = self._config.balance, self.settings
        splits, shares = settings.max_split_ranks > 1, may_share(self._config, self.model)
        if self._engine.connection and self._world.device.type == "cuda":
            limits = TokenLimits(settings.microbatch_tokens, self._inputs.longest if splits else 0)
            self.model.preload_kernels(settings.dtype, limits)
        return Scheduler(
            self._engine,
            settings.microbatch_tokens,
            policy=balance.type,
            cost=balance.cost,
            speeds=balance.speeds,
            steal=balance.steal,
            share_prefixes=shares and balance.share_prefixes,
            split=splits,
            packing_tokens=settings.packing_tokens,
        )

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

    def steps(self, first: int = 1, may_run_on: Callable[[int], bool] | None = None) -> Iterator[StepResult]:
        """Train from `first` on, yielding each step. Its clipped gradients stay in `.grad` until the next.

        `may_run_on(number)` says, alike on all ranks, that nothing will need the state after that step. If
        steps are short, the next is then queued first, so that the GPU is not idle between the two.
        """
        last = self._inputs.steps
        rates = self._config.optim.lr_scheduler(self.optimizer, first, last)
        if self._stale:
            yield from self._stale_steps(self._stale, first, rates, may_run_on)
            return
        clock, planned, ahead, is_short = StepClock(self._world.device), None, None, False
        outage: Unavailable | None = None
        for number in range(first, last + 1):
            evaluates = self._evaluates(number)
            with self.settings.explain_out_of_memory():
                queued, planned, ahead = ahead or self._queue(number, planned, clock, rates), None, None
                if number < last and self._can_make_early(number + 1):
                    try:
                        planned = self._plan(number + 1)
                    except Unavailable as error:
                        outage = error
                if planned and is_short and not evaluates and may_run_on and may_run_on(number):
                    ahead, planned = self._queue(number + 1, planned, clock, rates), None
                result = self._finish(number, queued, clock)
                outage = (self._add_evaluation(result) if evaluates else None) or outage
            is_short = number > first and result.timeline.duration < self.short_step_s
            yield result
            if outage:  # Only now, since the weights are this step's, and a checkpoint must say so.
                raise outage

    def _stale_steps(
        self, stale: StaleTraining, first: int, rates: LRScheduler, may_run_on: Callable[[int], bool] | None
    ) -> Iterator[StepResult]:
        def pauses_after(number: int) -> bool:
            return self._evaluates(number) or not (may_run_on and may_run_on(number))

        with self.settings.explain_out_of_memory():
            for result in stale.steps(first, self._inputs.steps, rates, pauses_after):
                with nullcontext() if result.is_passed else self.synchronous():
                    outage = self._add_evaluation(result) if self._evaluates(result.step) else None
                yield result
                if outage:
                    raise outage

    def synchronous(self) -> AbstractContextManager[None]:
        """Inside, no update is under way, and a pass runs on the newest weights. Only staleness needs it."""
        return self._engine.synchronous() if isinstance(self._engine, StaleEngine) else nullcontext()

    def poll(self, value: Any) -> list[Any]:
        """Every rank's `value`, after a step. Under staleness, a passed step may give older ones, or none."""
        return self._stale.poll(value) if self._stale else self.ranks.exchange(value)

    def _evaluates(self, number: int) -> bool:
        every = self._config.train.eval_every
        return number == self._inputs.steps or (every > 0 and number % every == 0)

    def _add_evaluation(self, result: StepResult) -> Unavailable | None:
        try:
            result.metrics.update(self.evaluate())
        except Unavailable as error:
            if self.rank == 0:
                logging.getLogger("odc").warning(f"Step {result.step} has no evaluation. {error}")
            return error
        return None

    def _can_make_early(self, number: int) -> bool:
        feed = self._feed
        return (feed.ready_batches_keep_state or not isinstance(feed, Stateful)) and feed.is_ready(number)

    @record_function("odc::plan")
    def _plan(self, number: int) -> tuple[Batch, Step]:
        self._seeds.begin(number, "batch")
        batch = self._feed.batch(number)
        return batch, self._passes.plan(batch)

    def _queue(
        self, number: int, planned: tuple[Batch, Step] | None, clock: StepClock, rates: LRScheduler
    ) -> _Queued:
        """Hand a whole step to the device. With the built-in AdamW, the host never waits for it."""
        device = self._world.device
        clock.mark()
        batch, step = planned or self._plan(number)
        clock.mark()
        self._seeds.begin(number, f"rank {self._world.group.rank}")
        self.optimizer.zero_grad()
        terms = self._passes.queue(batch, step, backward=True, detailed=self._is_detailed(number))
        with record_function("odc::update"):
            fetch_norm = self._updater.queue(self.model, device)
        rates.step()
        clock.mark()
        peak_bytes = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
        return _Queued(batch, step, terms, fetch_norm, peak_bytes)

    def _is_detailed(self, number: int) -> bool:
        return self._config.metrics.is_detailed(number, self._inputs.steps)

    @record_function("odc::results")
    def _finish(self, number: int, queued: _Queued, clock: StepClock) -> StepResult:
        batch, step, connection = queued.batch, queued.step, self._engine.connection
        totals = self._passes.add_up(batch, step, queued.terms, queued.peak_bytes)
        norm = float(queued.fetch_norm())
        if connection:
            connection.check()  # The norm is of all ranks, so it too is ruined if one has failed since.
        return self._report(number, batch, step, totals, norm, clock.read(), clock.is_ahead)

    def _report(
        self,
        number: int,
        batch: Batch,
        step: Step,
        totals: Totals,
        norm: float,
        clock: tuple[float, float, float],
        is_passed: bool,
    ) -> StepResult:
        (started, work_started, ended), connection = clock, self._engine.connection
        self._count_skips(norm)
        assert step.timeline is not None
        metrics = _means("train", _sums(batch, totals)) | {
            **totals.router_metrics,
            "train/grad_norm": norm,
            "train/lr": self._config.optim.lr_at(number, self._inputs.steps),
            "train/tokens": batch.trained_tokens,
            "time/step_s": ended - started,
            "time/train_s": ended - work_started,
            **{f"time/{phase}_s": seconds for phase, seconds in batch.seconds.items()},
            "perf/tokens_per_s": sum(batch.lengths) / (ended - started),
            "perf/shared": step.shared,
            "perf/idle": step.timeline.idle,
            "perf/idle_predicted": step.predicted.idle,
            **self._flops.metrics(batch, step.shared, ended - started),
            **{f"comm/{kind}_bytes": totals.counts[kind] for kind in _MOVED if connection},
        }
        times = {}
        if self._is_detailed(number):
            times = split_time(step.timeline, totals.weight_waits, self._engine.lockstep)
            metrics |= mean_times(times)
        if totals.peak_bytes:
            windows = connection.window_bytes if connection else 0
            metrics["perf/peak_memory_gib"] = (totals.peak_bytes + windows) / 2**30
        if self.skips:
            metrics["train/skipped"] = 1
        return StepResult(number, metrics, step.timeline, work_started, is_passed, times, dict(batch.texts))

    def _count_skips(self, norm: float) -> None:
        self.skips = 0 if math.isfinite(norm) else self.skips + 1
        if self.skips == MOST_SKIPS_IN_A_ROW:
            raise OdcError(f"{self.skips} steps in a row had a non-finite gradient. Try a lower optim.lr.")

    def check_weights(self, step: int) -> None:
        """Raise unless the weights are fit to be saved. A finite gradient can give an infinite update."""
        names = self._world.group.exchange(first_non_finite(self.model, self.settings.dtype))
        if name := next(filter(None, names), None):
            raise OdcError(
                f"After step {step}, the weights of {name} are non-finite, so they are not saved. Earlier "
                "checkpoints and models are untouched. Try a lower optim.lr."
            )

    @record_function("odc::evaluate")
    def evaluate(self) -> dict[str, float]:
        """The objective's terms over the held-out rows, each row counted once."""
        if self._inputs.eval is None:
            return {}
        totals: defaultdict[str, Any] = defaultdict(lambda: np.zeros(2))
        detailed = self._config.metrics.detail_every > 0
        self.model.eval()
        with self.synchronous():
            for rows, prefixes in self._inputs.eval_batches(_EVAL_ROWS_PER_RANK * self._world.group.size):
                batch = self._feed.held_out(rows)
                for name, total in _sums(batch, self._passes.forward(batch, detailed=detailed)).items():
                    for prefix in prefixes:
                        totals[prefix + name] += total
        self.model.train()
        return _means("eval", totals)


def _sums(batch: Batch, totals: Totals) -> dict[str, tuple[float, float]]:
    """Each metric's sum and denominator."""
    terms = {name: (values.sum(), batch.denominators[name]) for name, values in totals.terms.items()}
    if totals.counts["targets"]:
        terms["token_accuracy"] = totals.counts["hits"], totals.counts["targets"]
    return {**terms, **batch.facts}


def _means(section: str, totals: dict[str, Any]) -> dict[str, float]:
    return {f"{section}/{name}": float(total / (count or 1)) for name, (total, count) in totals.items()}
