"""Spares a step of small microbatches the second gather of each block.

Those are the steps in which gathers weigh most, on the host and on the links. They also leave unused the
memory that a larger microbatch has taken before, so the whole model can stay there from forward to backward.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from odc.models import LanguageModel
from odc.schedule import Step

_MOST_BYTES = 2**40


class GatheredWeights:
    """It goes by the whole plan, so that ranks in lockstep agree, and a stolen microbatch fits too."""

    def __init__(self, model: LanguageModel, dtype: torch.dtype, device: torch.device) -> None:
        assert model.fused is not None
        self._units: list[Any] = model.units()
        self._tokens_within = cache(model.footprint(device, dtype).tokens_within)
        self._budgets = range(int(min(model.fused.activation_bytes, _MOST_BYTES)))
        self._model_bytes = sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize
        self._most_tokens = self._most_bytes = 0

    @contextmanager
    def kept_if_there_is_room(self, step: Step, lengths: Sequence[int]) -> Iterator[None]:
        """For a step with a backward pass. `lengths` are those of its items."""
        units = self._units if self._has_room(step, lengths) else []
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)

    def _has_room(self, step: Step, lengths: Sequence[int]) -> bool:
        tokens = max((span.tokens for span in step.predicted.spans), default=0)
        if tokens > self._most_tokens:
            self._most_tokens = tokens
            self._most_bytes = bisect_left(self._budgets, tokens, key=self._tokens_within)
        context = _largest_context(step, lengths)
        part_of = context and 1 << (context - 1).bit_length()  # So that few sizes are ever worked out.
        return tokens <= self._tokens_within(self._most_bytes - self._model_bytes, part_of=part_of)


def _largest_context(step: Step, lengths: Sequence[int]) -> int:
    """The most tokens, unsplit and unshared, in the samples of a microbatch that has parts or trees."""
    microbatches = [shared.samples_of(rank) for shared in step.plan.shared for rank in shared.parts]
    if step.shared:
        microbatches += [microbatch for rank in step.plan.solo for microbatch in rank]
    return max(
        (sum(lengths[item] for tree in each for item in step.trees[tree]) for each in microbatches), default=0
    )
