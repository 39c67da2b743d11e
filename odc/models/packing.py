"""Samples laid end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from odc.errors import UsageError
from odc.kernels.attention import Kernel
from odc.kernels.layout import Segments
from odc.kernels.recurrent import Recurrent
from odc.kernels.repeats import DistinctTargets
from odc.kernels.transfer import send

UNTRAINED = -100
"""The label of a token that takes no part in the loss, as in transformers."""

ONE_UNTRAINED_TOKEN = np.zeros(1, np.int64), np.full(1, UNTRAINED)

Attention = Callable[[Kernel, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a layer's kernel and its queries, keys and values, and returns the layer's attention output."""


@dataclass
class Packed:
    """One microbatch. All that the host needs to know of it is kept on the host."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    """Each token's position in its own sample."""
    boundaries: torch.Tensor
    """Where each sample starts, then the total, as int32. Samples that share prefixes count as one."""
    lengths: tuple[int, ...]
    rows: torch.Tensor
    """The tokens whose successor is trained, sample by sample. A shared token is there for each sample."""
    targets: torch.Tensor
    """The successor of each of `rows`."""
    target_counts: tuple[int, ...]
    """How many of `targets` belong to each sample."""
    longest_sample: int
    """Counted in full, even if only a part of it is here."""
    attention: Attention | None = None
    """Called by each layer in place of its kernel, and again by recomputation."""
    largest_part: int | None = None
    """If ranks share the microbatch, the most tokens that any of them holds."""
    most_keys: int | None = None
    """Likewise, the most keys that the spans of any of them attend to, added up over the spans."""
    add_up: Callable[[torch.Tensor], torch.Tensor] | None = None
    """If ranks share the microbatch, it turns this rank's sum for each sample into that of all ranks."""
    counted_elsewhere: tuple[bool, ...] = ()
    """Likewise, for each sample, whether another rank counts what follows from its `whole_sums`."""
    recurrence: Callable[..., torch.Tensor] | None = None
    """What `recur` calls in place of its kernel. A model that calls `recur` needs it beside `attention`."""
    sample_rows: Sequence[np.ndarray] = ()
    """Unless whole samples lie end to end, the row of each token of each sample, or -1 if a peer has it."""
    distinct: DistinctTargets | None = None
    """If some of `targets` are the same token after the same row, each of them once."""
    most_states: int = 0
    """Where spans go on from others, the most states that a recurrent layer keeps on any of the ranks."""

    def __post_init__(self) -> None:
        if self.distinct and not self.distinct.is_of(self.rows, self.targets):  # A copy with other targets.
            self.distinct = None

    @property
    def segments(self) -> Segments:
        return Segments(self.lengths, self.boundaries)

    def attend(
        self, kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """What a model's layers call for attention. Tensors are (tokens, heads, head size)."""
        if self.attention is not None:
            return self.attention(kernel, query, key, value)
        return kernel(query, key, value, self.segments, self.segments)

    def recur(self, kernel: Recurrent, *inputs: torch.Tensor) -> torch.Tensor:
        """What a Gated DeltaNet layer calls for its convolution and its recurrence."""
        if self.recurrence is not None:
            return self.recurrence(kernel, *inputs)
        if self.attention is not None:
            raise UsageError(
                "The model has recurrent layers, whose state an attention function cannot carry. Run whole "
                "samples, or let the scheduler split them."
            )
        return kernel.on_samples(self.segments, *inputs)

    def sum_by_sample(self, values: torch.Tensor) -> torch.Tensor:
        """Each sample's sum, in fp64, of `values`, which has one number for each of `targets`."""
        sums = values.new_zeros(len(self.target_counts), dtype=torch.float64)
        return sums.index_add(0, self.target_samples, values.double())

    def whole_sums(self, values: torch.Tensor) -> torch.Tensor:
        """`sum_by_sample` over all ranks that have a part of the sample, each of which must call it."""
        sums = self.sum_by_sample(values)
        return self.add_up(sums) if self.add_up else sums

    @cached_property
    def target_samples(self) -> torch.Tensor:
        """For each of `targets`, the index of its sample in the microbatch."""
        return send(np.repeat(np.arange(len(self.target_counts)), self.target_counts), self.rows.device)


def pack(
    samples: Sequence[tuple[np.ndarray, np.ndarray]],
    device: torch.device,
    *,
    spans: Sequence[range] | None = None,
    attention: Attention | None = None,
) -> Packed:
    """Pack `(input_ids, labels)` pairs, with labels unshifted, and start their copy to `device`.

    No samples give one untrained token: the empty microbatch that a rank runs to keep up with collectives.
    With `spans`, only those tokens of each sample are packed, with the positions and targets that they have
    in the whole. `attention` must then supply the keys and values that come before them.
    """
    samples = samples or [ONE_UNTRAINED_TOKEN]
    if attention is None and any(span.start for span in spans or ()):
        raise UsageError("A span that starts inside its sample needs `attention` to supply the earlier keys.")
    spans = spans or [range(len(input_ids)) for input_ids, _ in samples]
    tokens, positions, successors = [], [], []
    for (input_ids, labels), span in zip(samples, spans, strict=True):
        if span.step != 1 or not 0 <= span.start < span.stop <= len(input_ids):
            raise UsageError(f"{span} is not a run of tokens in a sample of {len(input_ids)}.")
        positions.append(here := np.arange(span.start, span.stop))
        tokens.append(np.asarray(input_ids)[here])
        successors.append(np.append(np.asarray(labels, np.int64), UNTRAINED)[here + 1])
    shifted = np.concatenate(successors)
    rows = np.flatnonzero(shifted != UNTRAINED)
    segments = Segments.of([len(each) for each in tokens], device)
    return Packed(
        input_ids=send(np.concatenate(tokens), device),
        positions=send(np.concatenate(positions), device),
        boundaries=segments.boundaries,
        lengths=segments.lengths,
        rows=send(rows, device),
        targets=send(shifted[rows], device),
        target_counts=tuple(int((each != UNTRAINED).sum()) for each in successors),
        longest_sample=max(len(input_ids) for input_ids, _ in samples),
        attention=attention,
    )
