"""Cost models: how long a sample takes, in any unit, from its length."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from odc.errors import UsageError
from odc.limits import MAX_FACTOR, check_limit
from odc.registry import Registry

DEFAULT_CROSSOVER = 42_000.0
"""The crossover of a 1.5B model. It stands in until a model or the user gives another."""
_DEARER_TOKENS = 2600
"""Layers that make parts dearer also add exchanges and small kernels: the same share of this many tokens."""


class Measurement(NamedTuple):
    """How long a rank took for one microbatch."""

    rank: int
    lengths: tuple[int, ...]
    seconds: float


class SplitPrice(NamedTuple):
    """What the parts of split samples cost beyond their computation and their microbatch's `overhead`."""

    exchange: float = 0.05
    """The exchange of keys, values and their gradients, as a share of the computation."""
    exchange_across_hosts: float = 0.15
    """The same, for a sample whose ranks are not all on one host."""
    part_tokens: int = 128
    """Each part also costs as much as a sample of this length, so that short samples stay whole."""
    least_part_tokens: int = 0
    """A shared microbatch takes at least as long as this many tokens, since a host must queue it."""


class CostModel(ABC):
    """Immutable: one that learns returns its successor, so equal measurements give every rank equal plans."""

    @abstractmethod
    def __call__(self, length: int) -> float:
        """The cost of one sample of `length` tokens."""

    @property
    def overhead(self) -> float:
        """The cost of a microbatch, beyond that of its samples."""
        return 0.0

    @property
    def split_price(self) -> SplitPrice:
        return SplitPrice()

    @property
    def learns(self) -> bool:
        """Whether measured times change it."""
        return type(self).updated is not CostModel.updated

    def for_model(self, crossover: float) -> "CostModel":
        """This cost model for a network whose attention costs as much as the rest at `crossover` tokens."""
        return self

    def for_device(self, *, overhead_tokens: int, least_part_tokens: int) -> "CostModel":
        """This cost model where microbatches have that overhead, and parts take that long at least."""
        return self

    def with_dearer_parts(self, share: float) -> "CostModel":
        """This cost model for a network in which parts of samples cost that share more."""
        return self

    def updated(self, measurements: Iterable[Measurement]) -> "CostModel":
        """This cost model after one more step, given all ranks' measurements of that step."""
        return self

    def speeds(self, ranks: int) -> tuple[float, ...] | None:
        """Each rank's relative speed, if the measurements have shown them to differ."""
        return None


COST_MODELS: Registry[CostModel] = Registry("cost model", CostModel)


@dataclass(frozen=True, kw_only=True)
class _Priced(CostModel):
    """Offers the overhead and the fields of `SplitPrice` as options. None means the device's, or else 0."""

    exchange: float = SplitPrice().exchange
    exchange_across_hosts: float = SplitPrice().exchange_across_hosts
    part_tokens: int = SplitPrice().part_tokens
    least_part_tokens: int | None = None
    overhead_tokens: int | None = None
    """Each microbatch also costs as much as a sample of this length."""

    def __post_init__(self) -> None:
        prices = self.split_price._asdict() | {"overhead_tokens": self.overhead_tokens or 0}
        for name, value in prices.items():
            if not 0 <= value < math.inf:
                raise UsageError(f"{name}={value}: it must be a number of at least 0.")
            check_limit(name, value, MAX_FACTOR)
        if self.exchange_across_hosts < self.exchange:
            raise UsageError(
                f"exchange_across_hosts={self.exchange_across_hosts}: it must be at least "
                f"exchange={self.exchange}, the price within a host."
            )

    @property
    def split_price(self) -> SplitPrice:
        exchanges = self.exchange, self.exchange_across_hosts
        return SplitPrice(*exchanges, self.part_tokens, self.least_part_tokens or 0)

    @property
    def overhead(self) -> float:
        return self(self.overhead_tokens or 0)

    def for_device(self, *, overhead_tokens: int, least_part_tokens: int) -> CostModel:
        return self._with(
            overhead_tokens=overhead_tokens if self.overhead_tokens is None else self.overhead_tokens,
            least_part_tokens=least_part_tokens if self.least_part_tokens is None else self.least_part_tokens,
        )

    def with_dearer_parts(self, share: float) -> CostModel:
        return self._with(
            exchange=self.exchange + share,
            exchange_across_hosts=self.exchange_across_hosts + share,
            part_tokens=self.part_tokens + round(share * _DEARER_TOKENS),
        )

    def _with(self, **changes: object) -> Self:
        """Unlike `dataclasses.replace`, it keeps what a subclass has learnt."""
        changed = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(changed, name, value)
        return changed


@COST_MODELS.register("tokens")
@dataclass(frozen=True)
class Tokens(_Priced):
    """n: every token costs the same."""

    def __call__(self, length: int) -> float:
        return float(length)


@COST_MODELS.register("flops")
@dataclass(frozen=True)
class Flops(_Priced):
    """n + n²/C, where the crossover C is the length at which attention costs as much as the rest."""

    crossover: float | None = None
    """None means the model's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crossover is not None and not self.crossover >= 1 / MAX_FACTOR:
            raise UsageError(f"crossover={self.crossover}: it must be a positive number of tokens.")

    def __call__(self, length: int) -> float:
        return length + length * length / (self.crossover or DEFAULT_CROSSOVER)

    def for_model(self, crossover: float) -> "Flops":
        return self if self.crossover else self._with(crossover=crossover)
