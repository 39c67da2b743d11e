"""A cost model fitted to the run's own microbatch times.

Every rank fits by itself and must reach the same bits, on whatever CPU. So this file keeps to what
IEEE 754 pins down: elementwise operations and exact sums, never BLAS, LAPACK or a logarithm.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from odc.balance.cost import COST_MODELS, DEFAULT_CROSSOVER, Flops, Measurement
from odc.errors import UsageError

FEWEST_MEASUREMENTS = 8
FEWEST_FOR_A_SPEED = 3
SPEED_RESOLUTION = 0.05  # Ranks whose speeds differ by less count as equal.
PRIOR_WEIGHT = 0.01  # In measurements: the prior settles only what they leave open.
ROUNDS = 12

_Array = NDArray[np.float64]


class Row(NamedTuple):
    """A microbatch's time, with the sum of its samples' lengths and that of their squares."""

    rank: int
    tokens: float
    squares: float
    seconds: float


class _State(NamedTuple):
    steps: int = 0
    history: tuple[tuple[Row, ...], ...] = ()
    terms: tuple[float, ...] = ()  # Seconds for a microbatch, a token and a squared token.
    speeds: tuple[float, ...] = ()


@COST_MODELS.register("fitted")
@dataclass(frozen=True)
class Fitted(Flops):
    """a + b·n + c·n² seconds and each rank's speed, fitted to measured times. It starts as `flops`."""

    warmup_steps: int = 2
    """The first steps, which compile kernels and grow the allocator, are left out."""
    window_steps: int = 16
    """Older steps are forgotten, so that the fit follows a rank that slows down."""
    state: _State = field(default=_State(), init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("warmup_steps", 0), ("window_steps", 1)):
            if getattr(self, name) < least:
                raise UsageError(f"{name}={getattr(self, name)}: it must be at least {least}.")

    def __call__(self, length: int) -> float:
        if not self.state.terms:
            return super().__call__(length)
        _, linear, quadratic = self.state.terms
        return linear * length + quadratic * length * length

    @property
    def overhead(self) -> float:
        return self.state.terms[0] if self.state.terms else super().overhead

    def speeds(self, ranks: int) -> tuple[float, ...] | None:
        speeds = (self.state.speeds + (1.0,) * ranks)[:ranks]
        return speeds if min(speeds) != max(speeds) else None

    def updated(self, measurements: Iterable[Measurement]) -> "Fitted":
        state = self.state._replace(steps=self.state.steps + 1)
        if state.steps > self.warmup_steps:
            step = sorted(
                Row(rank, float(sum(lengths)), float(sum(int(n) ** 2 for n in lengths)), seconds)
                for rank, lengths, seconds in measurements
                if sum(lengths) and 0 < seconds < math.inf
            )
            state = state._replace(history=(*state.history, tuple(step))[-self.window_steps :])
            rows = [row for step in state.history for row in step]
            if len(rows) >= min(FEWEST_MEASUREMENTS, self.window_steps):
                terms, speeds = fit(rows, self.crossover or DEFAULT_CROSSOVER)
                state = state._replace(terms=terms, speeds=speeds)
        return self._with(state=state)


def fit(
    rows: list[Row],
    crossover: float,
    overhead_tokens: float = 0,
    overhead_weight: float = PRIOR_WEIGHT,
    attention_error: float | None = None,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The seconds for a microbatch, a token and a squared token, and the ranks' speeds.

    It alternates between the speeds, as medians, and the terms, by reweighted least squares. `crossover` and
    `overhead_tokens` settle what the rows leave open. The latter counts as much as `overhead_weight` rows.
    `attention_error` is the share by which attention's price by `crossover` is expected to be off. Rows then
    move that price only as far as their attention stands out from their noise.
    """
    rank_column, tokens, squares, seconds = np.array(rows).T
    ranks = rank_column.astype(int)
    features = [np.ones(len(rows)), tokens, squares]
    per_token = float(np.median(seconds / (overhead_tokens + tokens + squares / crossover)))
    terms = prior = [overhead_tokens * per_token, per_token, per_token / crossover]
    pulls = [overhead_weight, PRIOR_WEIGHT, PRIOR_WEIGHT]
    for _ in range(ROUNDS):
        predicted = terms[0] + terms[1] * tokens + terms[2] * squares
        speeds = _speeds(ranks, predicted / seconds)
        ratio = seconds * speeds[ranks] / predicted
        error = ratio / np.median(ratio) - 1
        noise = max(1.5 * float(np.median(np.abs(error))), 0.005)
        # Cauchy weights on the relative error: a stall counts for next to nothing.
        weights = 1 / (1 + np.square(error / (2.5 * noise)))
        # The prior is one more measurement of attention's price, which is weighed by its error as rows are.
        firmness = noise / (attention_error * prior[2]) if attention_error else 0.0
        relative = [feature / predicted for feature in features]
        terms = _solve(relative, ratio, weights, prior, pulls, [0.0, 0.0, firmness * firmness])
        # Samples must never come out free, or a partitioner has nothing to go by.
        terms[1] = max(terms[1], per_token / 1000)

    doubt = SPEED_RESOLUTION + 3 * noise / np.sqrt(np.maximum(np.bincount(ranks), 1))
    certain = np.maximum(speeds, 1 / speeds) - 1 > doubt
    return tuple(terms), tuple(np.where(certain, speeds, 1.0).tolist())


def _speeds(ranks: NDArray[np.int_], observed: _Array) -> _Array:
    """Each rank's median of `observed`, relative to the median rank's. 1 where too little was seen."""
    counts = np.bincount(ranks)
    known = counts >= FEWEST_FOR_A_SPEED
    speeds = np.ones(len(counts))
    if known.any():
        middles = counts.cumsum() - counts + counts // 2
        medians = observed[np.lexsort((observed, ranks))][middles[known]]
        speeds[known] = medians / np.sort(medians)[len(medians) // 2]
    return speeds


def _solve(
    features: list[_Array],
    target: _Array,
    weights: _Array,
    prior: list[float],
    pulls: list[float],
    penalties: list[float],
) -> list[float]:
    """The non-negative terms of least weighted squared error, pulled towards `prior` as by `pulls` rows.

    A term's squared distance from its prior also counts `penalties` times, however small its feature is.
    """

    def dot(a: _Array, b: _Array) -> float:
        return math.fsum((weights * a * b).tolist())

    gram = [[dot(a, b) for b in features] for a in features]
    moments = [dot(feature, target) for feature in features]
    for i, expected in enumerate(prior):
        pull = pulls[i] * gram[i][i] / len(target) + penalties[i]
        gram[i][i] += pull
        moments[i] += pull * expected

    # With so few terms, the constrained optimum is found by trying each set of them that may be non-zero.
    best, best_gain = list(prior), 0.0
    for size in range(1, len(prior) + 1):
        for free in itertools.combinations(range(len(prior)), size):
            values = _eliminate([[*(gram[i][j] for j in free), moments[i]] for i in free])
            solution = dict(zip(free, values, strict=True))
            gain = math.fsum(value * moments[i] for i, value in solution.items())
            if min(values) >= 0 and gain > best_gain:
                best, best_gain = [solution.get(i, 0.0) for i in range(len(prior))], gain
    return best


def _eliminate(rows: list[list[float]]) -> list[float]:
    """Solve a positive definite system, whose right-hand side is the last column."""
    for i in range(len(rows)):
        pivot = [value / rows[i][i] for value in rows[i]]
        rows = [[value - row[i] * p for value, p in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[-1] for row in rows]
