"""Samples laid end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from odc.errors import UsageError

if TYPE_CHECKING:
    from odc.models.attention import Kernel

UNTRAINED = -100
"""The label of a token that takes no part in the loss, as in transformers."""

Attention = Callable[["Kernel", torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a layer's kernel and its queries, keys and values, and returns the layer's attention output."""


@dataclass(frozen=True)
class Segments:
    """Runs of tokens laid end to end."""

    lengths: tuple[int, ...]
    boundaries: torch.Tensor
    """Where each starts, then the total, as int32."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        return cls(tuple(lengths), send(np.cumsum([0, *lengths]), device, torch.int32))


@dataclass
class Packed:
    """One microbatch. All that the host needs to know of it is kept on the host."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    """Each token's position in its own sample."""
    boundaries: torch.Tensor
    """Where each sample starts, then the total, as int32."""
    lengths: tuple[int, ...]
    rows: torch.Tensor
    """The tokens whose successor is trained."""
    targets: torch.Tensor
    """The successor of each of `rows`."""
    target_counts: tuple[int, ...]
    """How many of `targets` belong to each sample."""
    longest_sample: int
    """Counted in full, even if only a part of it is here."""
    attention: Attention | None = None
    """Called by each layer in place of its kernel, and again by recomputation."""
    largest_part: int | None = None
    """Of a split sample, the most tokens that any rank holds, if that is known."""

    @property
    def segments(self) -> Segments:
        return Segments(self.lengths, self.boundaries)

    def sum_by_sample(self, values: torch.Tensor) -> torch.Tensor:
        """Each sample's sum, in fp64, of `values`, which has one number for each of `targets`."""
        samples = torch.bucketize(self.rows, self.boundaries[1:].long(), right=True)
        return values.new_zeros(len(self.lengths), dtype=torch.float64).index_add(0, samples, values.double())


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
    samples = samples or [(np.zeros(1), np.full(1, UNTRAINED))]
    spans = spans or [range(len(input_ids)) for input_ids, _ in samples]
    if attention is None and any(span.start for span in spans):
        raise UsageError("A span that starts inside its sample needs `attention` to supply the earlier keys.")
    tokens, successors = [], []
    for (input_ids, labels), span in zip(samples, spans, strict=True):
        if span.step != 1 or not 0 <= span.start < span.stop <= len(input_ids):
            raise UsageError(f"{span} is not a run of tokens in a sample of {len(input_ids)}.")
        tokens.append(input_ids[span.start : span.stop])
        following = np.asarray(labels[span.start + 1 : span.stop + 1], dtype=np.int64)
        successors.append(np.append(following, UNTRAINED)[: len(span)])
    shifted = np.concatenate(successors)
    rows = np.flatnonzero(shifted != UNTRAINED)
    segments = Segments.of([len(span) for span in spans], device)
    return Packed(
        input_ids=send(np.concatenate(tokens), device),
        positions=send(np.concatenate([np.arange(span.start, span.stop) for span in spans]), device),
        boundaries=segments.boundaries,
        lengths=segments.lengths,
        rows=send(rows, device),
        targets=send(shifted[rows], device),
        target_counts=tuple(int((each != UNTRAINED).sum()) for each in successors),
        longest_sample=max(len(input_ids) for input_ids, _ in samples),
        attention=attention,
    )


def send(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    tensor = torch.from_numpy(values).to(dtype)
    # From pageable memory the copy would wait for the GPU, and the host would stop running ahead.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
