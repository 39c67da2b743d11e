"""What microbatches cost on GPUs: a guess to begin with, and then what the run's own steps have taken.

Every rank measures from the same timings, and reaches the same bits. See fitted.py.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from odc.balance.cost import CostModel
from odc.balance.fitted import FEWEST_MEASUREMENTS, Row, fit
from odc.limits import MAX_FACTOR

# docs/balancing.md says where the guesses come from.
GPU_ATTENTION_RATE = 0.72
"""Attention's FLOPs a second on a GPU, as a share of the rest's. It lowers a model's crossover."""
_OVERHEAD_TOKENS = 1280
_QUEUEING_S = 0.014
"""What a host takes to queue a layer of a shared microbatch, forward and backward, beyond that overhead."""

_SHARING_FACTOR = 2.0
"""A shared microbatch beside one of whole samples: a host has more to queue, and waits for the slowest."""
_USUAL_OVER_QUICKEST = 1.2
"""What a microbatch at a host's pace usually takes, beside the estimate from the quickest step."""
_COLD_STEPS = 2  # They load kernels and grow the allocator.
_MOST_ROWS = 512
_CLEARLY_SLOWER = 1.25
_OVERHEAD_WEIGHT = 1
"""The ranks of a balanced step all take the same time, so a few steps say little about the overhead."""
_ATTENTION_ERROR = 0.25
"""Short samples spend so little on attention that noise would pass for several times its price."""
_CROSSOVER_RANGE = 16


class Timing(NamedTuple):
    """What a microbatch took on one rank."""

    on_device: Row
    host_seconds: float
    is_shared: bool


class GpuPrices(NamedTuple):
    crossover: float
    seconds_per_token: float
    overhead_tokens: float
    """A microbatch copies every weight and gradient a few times, whatever its size."""
    queueing_seconds: float
    """What a shared microbatch adds to a step at the pace of its hosts."""
    weights_per_used: float = 1.0
    repeated_share: float = 0.0

    @classmethod
    def guessed(
        cls,
        crossover: float,
        layers: int,
        seconds_per_token: float,
        weights_per_used: float = 1.0,
        repeated_share: float = 0.0,
    ) -> "GpuPrices":
        """All but `layers` are by the model's `FlopCounts`."""
        queueing = _QUEUEING_S * layers + _OVERHEAD_TOKENS * seconds_per_token
        overhead = _OVERHEAD_TOKENS * weights_per_used
        kinds = weights_per_used, repeated_share
        return cls(crossover * GPU_ATTENTION_RATE, seconds_per_token, overhead, queueing, *kinds)

    def tokens_for(self, row: Row) -> float:
        return self.overhead_tokens + row.tokens + row.squares / self.crossover

    def applied_to(self, cost: CostModel) -> CostModel:
        """`cost`, with what the user left open filled in, and what recurrent layers add to a part."""
        least = self.queueing_seconds / self.seconds_per_token - self.overhead_tokens
        # A cost model takes the overhead for a sample's length, and would add attention for unused experts.
        price = self.overhead_tokens + (self.overhead_tokens / self.weights_per_used) ** 2 / self.crossover
        length = 2 * price / (1 + math.sqrt(1 + 4 * price / self.crossover))
        overhead, least = (round(min(max(each, 0), MAX_FACTOR)) for each in (length, least))
        cost = cost.with_dearer_parts(self.repeated_share)
        return cost.for_model(self.crossover).for_device(overhead_tokens=overhead, least_part_tokens=least)


class PriceMeter:
    """Prices change after steps 4, 8, 16 and so on, so that a long run spends next to nothing on them."""

    def __init__(self, guess: GpuPrices) -> None:
        self._guess = self._prices = guess
        self._steps, self._queueing_seconds = 0, math.inf
        self._rows: deque[Row] = deque(maxlen=_MOST_ROWS)

    def updated(self, timings: Sequence[Timing]) -> GpuPrices:
        """The prices after one more step, given all ranks' timings of it."""
        if not timings:
            return self._prices
        self._steps += 1
        # A host's time counts its waits too, so the quickest step is nearest to the truth.
        hosts = (each.host_seconds * (1 if each.is_shared else _SHARING_FACTOR) for each in timings)
        self._queueing_seconds = min(self._queueing_seconds, statistics.median_low(hosts))
        if self._steps > _COLD_STEPS:
            self._rows.extend(each.on_device for each in timings[:: 1 + 4 * len(timings) // _MOST_ROWS])
            if self._steps.bit_count() == 1:
                self._prices = self._measured()
        return self._prices

    def _measured(self) -> GpuPrices:
        guess = self._guess
        prices = self._prices._replace(queueing_seconds=_USUAL_OVER_QUICKEST * self._queueing_seconds)
        # Quick microbatches show the pace of the host, and not that of the GPU. They are told by their size
        # as well as by their time, or those of them that happened to be slow would flatten the fit.
        least = _CLEARLY_SLOWER * self._queueing_seconds
        rows = {row: guess.tokens_for(row) for row in self._rows if row.seconds > least}
        per_token = statistics.median_low(row.seconds / n for row, n in rows.items()) if rows else 0.0
        large = [row for row, tokens in rows.items() if tokens * per_token > least]
        if len(large) < FEWEST_MEASUREMENTS:
            return prices
        (fixed, linear, quadratic), _ = fit(
            large, guess.crossover, guess.overhead_tokens, _OVERHEAD_WEIGHT, _ATTENTION_ERROR
        )
        crossover = linear / max(quadratic, linear / (_CROSSOVER_RANGE * guess.crossover))
        if crossover < guess.crossover / _CROSSOVER_RANGE:  # The timings have not settled the linear term.
            return prices
        return prices._replace(crossover=crossover, seconds_per_token=linear, overhead_tokens=fixed / linear)
