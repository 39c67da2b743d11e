"""One microbatch of a step, as the training loop sees it."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import torch

from odc.balance import SharedMicrobatch
from odc.errors import UsageError
from odc.kernels.transfer import send
from odc.models.calling import Caller
from odc.models.packing import Packed, pack, pack_spans
from odc.schedule.exchange import Meeting
from odc.schedule.routes import Trade
from odc.schedule.samples import Tokens


class Share(NamedTuple):
    """A rank's share of a microbatch that it runs with others."""

    shared: SharedMicrobatch
    rank: int
    lengths: Sequence[int]
    meeting: Meeting

    def pack(self, samples: Sequence[Tokens], device: torch.device) -> Packed:
        shared, lengths = self.shared, self.lengths
        expected = [lengths[sample] for sample in shared.samples_of(self.rank)]
        if (given := [len(ids) for ids, _ in samples]) != expected:
            raise UsageError(
                f"The microbatch was planned for samples of {expected} tokens, and was given {given}. "
                "Where samples are split, pack all of a microbatch's items in one call, in their order."
            )
        spans = [[range(*span) for span in part] for part in shared.parts[self.rank].values()]
        spans += [[range(length)] for length in expected[len(spans) :]]
        keys = Counter(
            {rank: sum(lengths[each] for each in samples) for rank, samples in shared.filler.items()}
        )
        for rank, parts in shared.parts.items():
            keys[rank] += sum(stop for part in parts.values() for _, stop in part)
        return dataclasses.replace(
            pack_spans(samples, spans, device, self.meeting.attend),
            largest_part=max(shared.tokens_of(rank, lengths) for rank in shared.parts),
            most_keys=max(keys.values()),
        )

    def add_up(self, sums: torch.Tensor) -> torch.Tensor:
        """`sums` has a number for each of this rank's samples. Those of split samples become totals."""
        splits = self.shared.splits
        mine = send(np.flatnonzero([self.rank in split.ranks for split in splits]), sums.device)
        trade = Trade.of({pair: 1 for split in splits for pair in permutations(split.ranks, 2)}, self.rank)
        totals = self.meeting.add_up(
            sums.new_zeros(len(splits)).index_copy(0, mine, sums[: len(mine)]), trade
        )
        return torch.cat([totals[mine], sums[len(mine) :]])


class Microbatch:
    """The tokens that this rank runs in one forward and backward: whole samples, parts of samples, or both.

    A target is a trained token. `targets`, `samples` and `positions` have one entry for each, in the order of
    the rows that the model gives for `inputs`.
    """

    def __init__(
        self,
        items: tuple[int, ...],
        owner: int,
        tokens: Sequence[Tokens] | None,
        caller: Caller,
        device: torch.device,
        share: Share | None = None,
    ) -> None:
        self.items = items
        """The indices of the step's samples that it has tokens of."""
        self.owner = owner
        """The rank that the plan gave it to: another one, if it was stolen."""
        self._tokens, self._caller, self._device, self._share = tokens, caller, device, share
        self._packed: Packed | None = None

    @property
    def packed(self) -> Packed:
        """Its tokens and their positions, laid end to end on the device."""
        if self._packed is not None:
            return self._packed
        if self._tokens is None:
            raise UsageError("A step of lengths has no tokens. Give the microbatch's samples to its `pack`.")
        return self.pack([self._tokens[item] for item in self.items])

    def pack(self, samples: Sequence[Tokens]) -> Packed:
        """In a step of lengths, packs this rank's tokens of the `(input_ids, labels)` of `items`."""
        self._packed = self._share.pack(samples, self._device) if self._share else pack(samples, self._device)
        return self._packed

    @property
    def inputs(self) -> dict[str, Any]:
        """The model's keyword arguments. A transformers model then gives logits for the targets alone."""
        return self._caller.inputs(self.packed)

    @property
    def targets(self) -> torch.Tensor:
        """Each target's label."""
        return self.packed.targets

    @cached_property
    def samples(self) -> torch.Tensor:
        """The index of each target's sample in the step."""
        return self._by_target(self.items)

    @property
    def positions(self) -> torch.Tensor:
        """Each target's place in its sample, which is the index of its label."""
        return self.packed.positions[self.packed.rows] + 1

    def log_probs(self, temperature: float = 1.0) -> torch.Tensor:
        """Run the model, and return each target's fp32 log-probability, a chunk of logits at a time."""
        if not 0 < temperature < np.inf:
            raise UsageError(f"temperature={temperature}: it must be a positive number.")
        return self._caller.log_probs(self.packed, temperature)

    def sample_sums(self, values: torch.Tensor) -> torch.Tensor:
        """For each target, the sum of `values` over all targets of its sample, on whichever ranks they are.

        It is differentiable, and a loss that adds up over targets stays the same however samples are split.
        Call it in every microbatch or in none, since the ranks that share a sample must all take part.
        """
        if values.shape != self.targets.shape:
            raise UsageError(
                f"Expected a value for each of {len(self.targets)} targets, not {tuple(values.shape)}."
            )
        sums = self.packed.sum_by_sample(values)
        sums = self._share.add_up(sums) if self._share else sums
        return sums[self._by_target(range(len(self.items)))].to(
            torch.promote_types(values.dtype, torch.float32)
        )

    def _by_target(self, values: Sequence[int]) -> torch.Tensor:
        return send(
            np.repeat(np.array(values, np.int64), self.packed.target_counts[: len(values)]), self._device
        )
