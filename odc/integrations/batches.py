"""A stock trainer's batch, taken apart into samples, and its journey to the other ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch

from odc.comm import Group
from odc.kernels.transfer import send
from odc.models.packing import UNTRAINED
from odc.schedule.samples import Tokens

_ARRAYS = ("input_ids", "labels", "starts", "lengths", "items")


class CannotDeal(Exception):
    """Taking this batch apart would change its result. The message says why."""


@dataclass
class Batch:
    """What the stock trainer would run in one forward and backward."""

    shape: tuple[int, int]
    """Its rows and columns, padding included."""
    input_ids: np.ndarray
    """Those of its samples, end to end and without padding."""
    labels: np.ndarray
    starts: np.ndarray
    """Where each sample starts, counting through the padded rows."""
    lengths: np.ndarray
    items: np.ndarray
    """Samples that have the same number here run in one microbatch, as the sides of a preference pair do."""
    capacity: int
    """How many tokens the stock trainer would run at once."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """What the loss is computed from. Only the tensors reach other ranks."""

    def __post_init__(self) -> None:
        self.offsets = np.cumsum([0, *self.lengths])

    @classmethod
    def of_rows(
        cls,
        input_ids: torch.Tensor,
        labels: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> "Batch":
        """From a transformers model's arguments: padded rows, or rows in which positions restart at 0."""
        given = [each for each in (input_ids, labels, attention_mask, position_ids) if each is not None]
        if input_ids.ndim != 2 or any(each.shape != input_ids.shape for each in given):
            raise CannotDeal("the batch's ids, labels, mask and positions are not matrices of one shape")
        ids, targets = input_ids.numpy(force=True), labels.numpy(force=True)
        mask = np.ones_like(ids) if attention_mask is None else attention_mask.long().numpy(force=True)
        real = mask == 1
        first = real & (real.cumsum(1) == 1)
        if (real != (mask != 0)).any() or (real[:, 1:] & ~real[:, :-1] & ~first[:, 1:]).any():
            raise CannotDeal("the batch's attention_mask does more than mark padding")
        if position_ids is not None:
            positions = position_ids.numpy(force=True)
            first |= (positions == 0) & (attention_mask is None)
            if (real & (positions != np.where(first, 0, np.roll(positions, 1, axis=1) + 1))).any():
                raise CannotDeal("the batch's position_ids do not count each sample's tokens from 0")
        if ((targets != UNTRAINED) & (first | ~real))[:, 1:].any():
            raise CannotDeal(f"the batch trains padding or a sample's first token: label those {UNTRAINED}")
        lengths = np.diff([*np.flatnonzero(first[real]), real.sum()])
        shape, starts = (len(ids), ids.shape[1]), np.flatnonzero(first)
        return cls(shape, ids[real], targets[real], starts, lengths, np.arange(len(starts)), ids.size)

    def tokens(self, sample: int) -> Tokens:
        own = slice(*self.offsets[sample : sample + 2])
        return self.input_ids[own], self.labels[own]

    def pad(
        self, samples: Sequence[int], values: Mapping[str, torch.Tensor], device: torch.device
    ) -> dict[str, torch.Tensor]:
        """Lay out each tensor's values, one for each token of `samples`, as the batch is. The rest is 0."""
        places, size = runs(self.starts[samples], self.lengths[samples], device), math.prod(self.shape)
        return {
            name: each.new_zeros(size).index_put((places,), each).view(self.shape)
            for name, each in values.items()
        }


def runs(starts: np.ndarray, lengths: np.ndarray, device: torch.device) -> torch.Tensor:
    """The indices of several runs of consecutive elements."""
    return send(np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum()), device)


def pool(own: Sequence[Batch], group: Group) -> list[list[Batch]]:
    """Each rank's batches. Collective. They travel as safetensors, so nothing is unpickled."""
    if group.size == 1:
        return [list(own)]
    tensors = {}
    for number, batch in enumerate(own):
        tensors[f"{number} sizes "] = torch.tensor([*batch.shape, batch.capacity])
        tensors |= {f"{number} {name} ": torch.tensor(getattr(batch, name)) for name in _ARRAYS}
        for key, value in batch.inputs.items():
            if isinstance(value, torch.Tensor):
                copied = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
                tensors[f"{number} inputs {key}"] = copied
    messages = group.exchange_bytes(safetensors.torch.save(tensors))
    return [list(own) if rank == group.rank else _unpack(each) for rank, each in enumerate(messages)]


def _unpack(message: bytes) -> list[Batch]:
    fields: dict[int, dict[str, Any]] = {}
    for name, tensor in safetensors.torch.load(message).items():
        number, kind, key = name.split(" ", 2)
        batch = fields.setdefault(int(number), {"inputs": {}})
        if kind == "inputs":
            batch["inputs"][key] = tensor
        elif kind == "sizes":
            batch["shape"], batch["capacity"] = (int(tensor[0]), int(tensor[1])), int(tensor[2])
        else:
            batch[kind] = tensor.numpy()
    return [Batch(**fields[number]) for number in sorted(fields)]
