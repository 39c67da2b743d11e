"""What a model with fused kernels is told of its memory, and what it can say of it."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol


@dataclass(frozen=True)
class Fused:
    """The options of the fused kernels. All ranks that share a sample must have the same."""

    activation_bytes: float = math.inf
    """What a microbatch may take. One that would take more recomputes as little as brings it within this."""
    equal_weights: bool = False
    """A promise that the loss weighs all of a microbatch's targets equally, so logits are computed once."""


class Recompute(IntEnum):
    """What a block computes again in backward. Each includes those before it."""

    NOTHING = 0
    POINTWISE = 1
    """The norms and the activation."""
    MLP = 2
    """The MLP's first projection."""
    BLOCK = 3
    """Attention and its projections."""


class Footprint(Protocol):
    """A model's estimates of the memory that its microbatches take."""

    @property
    def head(self) -> int:
        """The bytes that the head takes, whatever the number of tokens."""

    def tokens_within(self, budget: float, level: Recompute = Recompute.NOTHING, part_of: int = 0) -> int:
        """The largest microbatch with all blocks at `level`, or the largest part of a sample that long."""
