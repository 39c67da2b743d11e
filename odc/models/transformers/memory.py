"""How much a transformers model keeps for backward, and how many blocks must run again to fit a budget.

What a block keeps depends on its code: its norms, its kind of attention, its experts. So the model runs once
on the meta device, which costs no memory and no arithmetic, and autograd says what it has saved.
"""

import dataclasses
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from odc.kernels import fla_kernels
from odc.kernels.attention import BLOCK_ROWS, Kernel
from odc.kernels.fused.head import CHUNK_ROWS
from odc.kernels.recurrent import Convolution, Recurrent
from odc.limits import MAX_TOKENS
from odc.models.packing import Packed, pack
from odc.models.recompute import Recompute
from odc.models.transformers.fused_layers import FusedLayers
from odc.models.transformers.layers import installed, packed_forwards
from odc.models.transformers.network import HeadTap
from odc.models.transformers.shape import unit_paths

_TOKENS = 64  # One chunk of the delta rule.
_FP32, _BF16 = 4, 2
_SPANS_IN_A_PART = 2
_COPIES_OF_SCORES = 4


class Kept(NamedTuple):
    """The bytes that one block takes in bf16."""

    per_token: float
    per_key: float = 0.0
    """For each key that attention without a window takes, those of contexts included."""
    scores_per_key: float = 0.0
    """Where no kernel fuses attention, what its scores take while the block runs."""
    per_token_with_context: float = 0.0
    """What a recurrence keeps of its probe."""
    per_state: float = 0.0
    """For each of `Packed.most_states`."""

    def at(self, tokens: int, keys: int, states: int = 0) -> float:
        per_token = self.per_token + (keys > tokens) * self.per_token_with_context
        return tokens * per_token + keys * self.per_key + states * self.per_state


def measure_blocks(network: Any, fused: bool, on_fla: bool) -> list[Kept]:
    """What each block keeps, and last what is kept outside them. It uses `network` up."""
    FusedLayers(network).switch(fused)
    network.to("meta", torch.bfloat16)
    tap, units = HeadTap(network), [network.get_submodule(path) for path in unit_paths(network)]
    # Holding on to storages keeps their identities apart.
    seen = {id(storage): storage for storage in (each.untyped_storage() for each in network.parameters())}
    nbytes, running = np.zeros((len(units) + 1, len(Kept._fields))), -1

    def enter(index: int, *_: object) -> None:
        nonlocal running
        running = index

    def save(tensor: torch.Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in seen:
            seen[id(storage)] = storage
            nbytes[running, 0] += storage.nbytes()

    def attend(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        save(output := query.new_empty(*query.shape[:2], value.shape[2], requires_grad=True))
        nbytes[running] += _attention_bytes(kernel, query, key, value)
        return output

    def recur(kernel: Recurrent, *inputs: torch.Tensor) -> torch.Tensor:
        if not on_fla:
            output = whole.recur(kernel, *inputs)
        elif isinstance(kernel, Convolution):
            save(inputs[0])
            output = torch.empty_like(inputs[0], requires_grad=True)
        else:  # Copies of its inputs, and a triangular matrix for each chunk and head.
            output = torch.empty_like(inputs[2], requires_grad=True)
            nbytes[running, 0] += sum(each.nbytes for each in inputs) + inputs[4].nbytes * fla_kernels.CHUNK
        if not isinstance(kernel, Convolution):
            nbytes[running, 3] += inputs[1].nbytes + output.nbytes
            nbytes[running, 4] += inputs[1].numel() * max(inputs[1].shape[2], output.shape[2]) * _FP32
        return output

    for index, unit in enumerate(units):
        unit.register_forward_pre_hook(partial(enter, index))
        unit.register_forward_hook(partial(enter, -1))
    ids = np.zeros(_TOKENS, np.int64)
    whole = pack([(ids, ids)], torch.device("cpu"))
    zeros = whole.input_ids.to("meta")
    batch = dataclasses.replace(whole, input_ids=zeros, positions=zeros, attention=attend, recurrence=recur)
    with (
        installed(packed_forwards(network)),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(save, lambda _: torch.empty(0)),
    ):
        tap.packed(network, batch)
    return [Kept(*each) for each in (nbytes / _TOKENS).tolist()]


def _attention_bytes(kernel: Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Kept:
    """Beyond its output. The meta device has no fused kernels to ask."""
    tokens, heads, size = query.shape
    own, seen = query.nbytes + tokens * heads * _FP32, key.nbytes + max(key.nbytes, value.nbytes)
    if kernel.cap is not None or value.shape != key.shape or size > 256:
        # These work on copies: widened heads, or a key for each query head.
        own, seen = own + 2 * query.nbytes, seen * (heads // key.shape[1])
    if kernel.window:
        return Kept(own + seen)
    scores = 0 if kernel.cap is None else _COPIES_OF_SCORES * BLOCK_ROWS * heads * tokens * _FP32
    return Kept(own, seen, scores)


@dataclass(frozen=True)
class BlockFootprint:
    """Estimates, in bytes, for a model whose blocks either keep everything or run again."""

    blocks: Sequence[Kept]
    outside: Kept
    vocab_size: int
    width: int
    dtype: torch.dtype

    @property
    def head(self) -> int:
        """A chunk of logits, and the copies of the embedding's weight and gradient that exist meanwhile."""
        size = self.dtype.itemsize
        return self.vocab_size * (CHUNK_ROWS * size + self.width * (2 * _FP32 + 3 * size))

    def recomputed_blocks(self, batch: Packed, budget: float) -> int:
        """How many of the first blocks must run again.

        See [Note: members meet at every layer]. It goes by what all ranks that share the microbatch know.
        """
        tokens = keys = len(batch.input_ids)
        if batch.attention is not None:
            tokens = batch.largest_part or batch.longest_sample
            keys = batch.most_keys or _SPANS_IN_A_PART * batch.longest_sample
        return int((self.peaks(tokens, keys, batch.most_states)[:-1] > budget).sum())

    def peaks(self, tokens: int, keys: int, states: int = 0) -> np.ndarray:
        """The most that a microbatch takes with none, one, and so on up to all of its blocks recomputed.

        The running block has all of its activations, and as much again for their gradients.
        """
        kept = np.array([block.at(tokens, keys, states) for block in self.blocks])
        running = max(
            2 * each + keys * block.scores_per_key for each, block in zip(kept, self.blocks, strict=True)
        )
        spared = np.cumsum([0, *(kept - tokens * self.width * _BF16)])
        return (self.outside.at(tokens, keys) + kept.sum() + running - spared) * self.dtype.itemsize / _BF16

    def tokens_within(self, budget: float, level: Recompute = Recompute.NOTHING, part_of: int = 0) -> int:
        def exceeds(tokens: int) -> bool:
            peaks = self.peaks(tokens, _SPANS_IN_A_PART * part_of or tokens)
            return bool(peaks[-1 if level is Recompute.BLOCK else 0] > budget)

        return bisect_left(range(1, MAX_TOKENS + 1), True, key=exceeds)
