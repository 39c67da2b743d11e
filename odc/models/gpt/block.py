"""A block of `gpt`, plain or on fused operations. LoRA hooks into the calls of its projections."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from odc.kernels.fp8 import ops as fp8_ops
from odc.kernels.fp8.linear import Fp8Linear
from odc.kernels.fused import ops
from odc.kernels.fused.attention import FusedKernel
from odc.kernels.fused.mlp import gate
from odc.kernels.rotary import Tables
from odc.models.gpt.architecture import Architecture
from odc.models.gpt.layers import Attention, Mlp, make_norm
from odc.models.packing import Packed
from odc.models.recompute import Recompute

Pair = tuple[torch.Tensor, torch.Tensor]


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(arch, arch.width)
        self.attention = Attention(arch, layer)
        self.mlp_norm = make_norm(arch, arch.width)
        self.mlp = Mlp(arch)

    def forward(
        self, hidden: torch.Tensor, batch: Packed, rotation: Tables | None, recompute: bool | Recompute
    ) -> torch.Tensor:
        """A level in `recompute` asks for the fused kernels."""
        if isinstance(recompute, Recompute):
            return _run_fused(self, hidden, batch, rotation, recompute)
        # Checkpointing inside the unit lets recomputation use the weights that backward gathers anyway.
        if recompute and torch.is_grad_enabled():
            return _checkpointed(self._run, hidden, batch, rotation)
        return self._run(hidden, batch, rotation)

    def _run(self, hidden: torch.Tensor, batch: Packed, rotation: Tables | None) -> torch.Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden), batch, rotation)
        return hidden + self.mlp(self.mlp_norm(hidden))


def _run_fused(
    block: Block, hidden: torch.Tensor, batch: Packed, rotation: Tables | None, level: Recompute
) -> torch.Tensor:
    if level is Recompute.BLOCK:
        return _checkpointed(_run_fused, block, hidden, batch, rotation, Recompute.NOTHING)
    # Recomputation stops once it has all that backward needs, so it leaves out a closing projection.
    first = _plain if level is Recompute.NOTHING else _checkpointed
    norm, qkv, keep = block.attention_norm, block.attention.qkv, level is Recompute.NOTHING
    if isinstance(norm, nn.RMSNorm) and _takes_casts(qkv):
        hidden, heads = fp8_ops.norm_and_project(hidden, norm, qkv, keep_pointwise=keep)
    else:
        hidden, heads = first(_project, norm, qkv, hidden, None)
    update = _attend(block.attention, heads, batch, rotation)
    del heads
    norm, up, down = block.mlp_norm, block.mlp.up, block.mlp.down
    if isinstance(norm, nn.RMSNorm) and _takes_casts(up) and _takes_casts(down) and _is_swiglu(block.mlp):
        hidden, update = fp8_ops.feed_forward(
            hidden, update, norm, up, down, keep_pointwise=keep, keep_wide=level < Recompute.MLP
        )
        return hidden + update
    if level is Recompute.MLP:
        return _checkpointed(_feed_forward, block, hidden, update, _plain)
    return _feed_forward(block, hidden, update, first)


def add_norm(norm: nn.Module, hidden: torch.Tensor, update: torch.Tensor | None = None) -> Pair:
    """The sum and its norm. Only RMSNorm has a kernel."""
    if isinstance(norm, nn.RMSNorm):
        assert norm.eps is not None
        return ops.add_norm(hidden, update, norm.weight, norm.eps)
    total = hidden if update is None else hidden + update
    return total, norm(total)


def _takes_casts(layer: nn.Module) -> TypeGuard[Fp8Linear]:
    """Whether the kernel before it may write its input in FP8 alone. An adapter reads that input too."""
    return isinstance(layer, Fp8Linear) and not hasattr(layer, "lora")


def _is_swiglu(mlp: Mlp) -> bool:
    """And without biases."""
    return mlp.gated and mlp.activation is F.silu and mlp.up.bias is None


def _project(norm: nn.Module, layer: nn.Module, hidden: torch.Tensor, update: torch.Tensor | None) -> Pair:
    total, normed = add_norm(norm, hidden, update)
    return total, layer(normed)


def _attend(layer: Attention, heads: torch.Tensor, batch: Packed, rotation: Tables | None) -> torch.Tensor:
    query, key, value = heads.unflatten(1, (sum(layer.head_counts), -1)).split(layer.head_counts, 1)
    (_, query), (_, key) = add_norm(layer.query_norm, query), add_norm(layer.key_norm, key)
    if rotation is not None:
        # A view of the values would keep the unrotated queries and keys alive.
        query, key, value = ops.rotate(query, rotation), ops.rotate(key, rotation), value.contiguous()
    kernel = FusedKernel(layer.kernel.layer, layer.kernel.scale)
    return layer.output(batch.attend(kernel, query, key, value).flatten(1))


def _feed_forward(
    block: Block, hidden: torch.Tensor, update: torch.Tensor, run: Callable[..., Any]
) -> torch.Tensor:
    hidden, wide = run(_project, block.mlp_norm, block.mlp.up, hidden, update)
    return hidden + run(_narrow, block.mlp, wide)


def _narrow(mlp: Mlp, wide: torch.Tensor) -> torch.Tensor:
    if not mlp.gated:
        return mlp.down(mlp.activation(wide))
    if mlp.activation is F.silu:
        return mlp.down(gate(wide))
    gates, ups = wide.chunk(2, -1)
    return mlp.down(mlp.activation(gates) * ups)


def _plain(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_checkpointed: Callable[..., Any] = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
