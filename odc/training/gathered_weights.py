"""Spares a step of small microbatches the second gather of each block.

Those are the steps in which gathers weigh most, on the host and on the links. They also leave the memory of
the largest microbatch unused, so the whole model can stay there from forward to backward.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from odc.models import LanguageModel
from odc.schedule import Step
from odc.training.memory_budget import DeviceSettings


class GatheredWeights:
    """It goes by the whole plan, so that ranks in lockstep agree, and a stolen microbatch fits too."""

    def __init__(self, model: LanguageModel, settings: DeviceSettings, device: torch.device) -> None:
        self._units: list[Any] = model.units()
        footprint = model.footprint(device, settings.dtype)
        self._tokens_within = cache(partial(footprint.tokens_within, settings.bytes_beside_model))

    @contextmanager
    def kept_if_there_is_room(self, step: Step, lengths: Sequence[int]) -> Iterator[None]:
        """For a step with a backward pass. `lengths` are those of its items."""
        tokens = max((span.tokens for span in step.predicted.spans), default=0)
        context = _largest_context(step, lengths)
        # A power of two, so that few sizes are ever worked out.
        has_room = tokens <= self._tokens_within(part_of=context and 1 << (context - 1).bit_length())
        units = self._units if has_room else []
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)


def _largest_context(step: Step, lengths: Sequence[int]) -> int:
    """The most tokens, unsplit and unshared, in the samples of a microbatch that has parts or trees."""
    microbatches = [shared.samples_of(rank) for shared in step.plan.shared for rank in shared.parts]
    if step.shared:
        microbatches += [microbatch for rank in step.plan.solo for microbatch in rank]
    return max(
        (sum(lengths[item] for tree in each for item in step.trees[tree]) for each in microbatches), default=0
    )
