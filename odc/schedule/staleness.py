"""The scheduler's steps on a stale engine.

A synchronous step meets the other ranks twice: to compare plans before it, and to pool times after it.
Here the engine's background thread does both, so that the training thread waits for neither.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from odc.balance import Plan, Workload, predict
from odc.balance.lag import Lag
from odc.comm import Connection
from odc.errors import UsageError
from odc.schedule.exchange import KeyExchange
from odc.schedule.planner import Planner
from odc.schedule.runner import Runner
from odc.schedule.stealing import Claims
from odc.schedule.step import Planned, Step
from odc.schedule.stopwatch import Stopwatch
from odc.schedule.timing import Ran, put_together
from odc.sharding.staleness import StaleEngine


class StaleRunner(Runner):
    """Its ranks may be in different steps."""

    engine: StaleEngine

    def _open_exchange(self, connection: Connection) -> KeyExchange:
        return _QuietlyGrowing(connection, self._stopwatch, self.engine)

    def _open_claims(self, connection: Connection) -> Claims:
        return _RotatingClaims(connection, self.engine.staleness)


class StaleSteps:
    """Makes a scheduler's steps, and carries each rank's predicted lag from one to the next. Collective."""

    def __init__(self, engine: StaleEngine, planner: Planner, runner: Runner) -> None:
        self.engine, self._planner, self._runner = engine, planner, runner
        self.lag = Lag.none(runner.group.size, engine.staleness)
        """It follows from the plans alone. Neither real times nor a pause change it, so plans can repeat."""
        self._unlearnt: deque[StaleStep] = deque()

    def step(self, planned: Planned, waits: bool) -> Step:
        if self.engine.is_synchronous:
            return Step(planned, self._planner, self._runner, waits)
        if planned.refusal is None:
            planned = replace(planned, plan=self.lag.rebalanced(planned.plan, planned.workload))
            starts = self.lag.starts
            self.lag = self.lag.after(
                predict(planned.plan, planned.workload, collective=False, starts=starts)
            )
        return StaleStep(planned, self._planner, self._runner, self)

    def ended(self, step: "StaleStep") -> None:
        """The planner learns from a step when all ranks must have ended it, so it is the same step on all."""
        self._unlearnt.append(step)
        if len(self._unlearnt) > self.engine.staleness + 1:
            self._unlearnt.popleft().teach()


class StaleStep(Step):
    """Leaving its block waits for no rank. `wait` does, and gives each rank's times from its own start."""

    def __init__(self, planned: Planned, planner: Planner, runner: Runner, steps: StaleSteps) -> None:
        super().__init__(planned, planner, runner)
        self._steps, self._engine = steps, steps.engine
        self.predicted_idle = steps.lag.idle
        """The share of their time that the ranks are expected to wait, given the steps before this one."""
        self._pooled: Callable[[], list[Any]] | None = None

    def wait(self) -> None:
        if self._pooled is None:
            raise UsageError("wait() is called between steps, once this step's `with` block has ended.")
        if self.timeline is None:
            self.timeline = put_together(self.plan, self._planned.workload, self._by_rank())[0]

    def teach(self) -> None:
        by_rank = self._by_rank()
        self.timeline, measurements = put_together(self.plan, self._planned.workload, by_rank)
        self._learn(by_rank, measurements)

    def _by_rank(self) -> list[list[Ran]]:
        assert self._pooled is not None
        return [[Ran(*each) for each in ran] for ran in self._pooled()]

    def _agree(self) -> None:
        if self._engine.is_synchronous:
            raise UsageError("A step that runs inside engine.synchronous() must be planned inside it too.")
        self._engine.submit(self._compare)
        if self._planned.refusal:
            raise UsageError(self._planned.refusal)

    def _compare(self) -> None:
        digest = self._digest().hex()
        digests, refusals = zip(*self._engine.exchange([digest, self._planned.refusal]), strict=True)
        if other := next((rank for rank, each in enumerate(digests) if each != digests[0]), None):
            refused = next((f"On rank {rank}: {each}" for rank, each in enumerate(refusals) if each), None)
            raise UsageError(
                refused
                or f"Ranks 0 and {other} were given different samples, or made different plans for them. "
                "Every rank needs the same list and the same settings."
            )

    def _ended(self, outcome: Callable[[], list[Ran]]) -> None:
        self._pooled = self._engine.submit(lambda: self._engine.exchange(outcome()))
        self._steps.ended(self)


class _QuietlyGrowing(KeyExchange):
    """A transport makes windows only while no data moves, so larger inboxes wait for the earlier steps."""

    def __init__(self, connection: Connection, stopwatch: Stopwatch, engine: StaleEngine) -> None:
        super().__init__(connection, stopwatch)
        self._engine = engine

    def reserve(self, nbytes: int) -> None:
        if nbytes > self._slot_bytes:
            self._engine.submit(bool)()
            self.group.exchange(None)
        super().reserve(nbytes)


class _RotatingClaims(Claims):
    """Each step has counters of its own, since ranks may be claiming in several.

    A rank that comes to step t knows only that all have ended step t - s - 2, so it resets that one's. They
    must not be used before step t + s + 1, the first that nobody begins until this rank has ended step t.
    """

    def __init__(self, connection: Connection, staleness: int) -> None:
        self._ring, self._behind = deque(Claims(connection) for _ in range(2 * staleness + 3)), staleness + 2

    def reset(self) -> None:
        self._ring.rotate(-1)
        self._ring[-self._behind].reset()

    def claim(self, plan: Plan, workload: Workload) -> Iterator[tuple[int, int]]:
        return self._ring[0].claim(plan, workload)
