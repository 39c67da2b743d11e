"""The config's `model.lora` section."""

import math
from dataclasses import dataclass
from typing import Literal

from odc.errors import UsageError
from odc.limits import MAX_FACTOR, MAX_LORA_RANK, check_limit


@dataclass(frozen=True)
class Lora:
    """Freezes the model, and adds `alpha / rank * B @ A` to the weight of each targeted layer."""

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] | None = None
    """Ends of transformers' module names, such as `q_proj`. By default, every linear layer of the blocks.
    Routed experts are adapted only where this names them."""
    merge: bool = False
    """Whether `export` writes a whole model with merged weights, rather than an adapter."""
    embeddings: bool = False
    """Whether the input embedding and the head train in full, beside the adapters."""
    path: str | None = None
    """The folder or hub id of a PEFT adapter to continue from. It sets `rank`, `alpha` and `targets`."""
    experts: bool | Literal["auto"] = "auto"
    """Whether `targets` reach routed experts. With `auto` they do, unless a resumed run's did not."""

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise UsageError(f"model.lora.rank={self.rank}: it must be at least 1.")
        if not 0 < self.alpha < math.inf:
            raise UsageError(f"model.lora.alpha={self.alpha}: it must be a positive number.")
        check_limit("model.lora.rank", self.rank, MAX_LORA_RANK)
        check_limit("model.lora.alpha", self.alpha, MAX_FACTOR)
        if self.targets is not None and (isinstance(self.targets, str) or not self.targets):
            raise UsageError(
                f"model.lora.targets={self.targets!r}: list some layers, as in [q_proj, v_proj], or leave "
                "it out to adapt them all."
            )
