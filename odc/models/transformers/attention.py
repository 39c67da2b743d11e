"""ODC's attention as an entry of transformers' attention interface."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from odc.errors import UsageError
from odc.kernels.attention import Kernel
from odc.models.packing import Attention, Packed

PACKED = "odc_packed"
"""The entry's name. No mask is registered under it, so models build none."""


def packed_inputs(batch: Packed) -> dict[str, Any]:
    """What a model whose attention is PACKED is called with.

    The batch travels as a method, because FSDP2 would look inside a dataclass for tensors and copy it.
    """
    ids, positions = batch.input_ids[None], batch.positions[None]
    return {"input_ids": ids, "position_ids": positions, "use_cache": False, "odc_attention": batch.attend}


@torch.compiler.disable  # It waits for peers, and its shapes are those of the step's plan.
def _packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    odc_attention: Attention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if odc_attention is None:
        raise UsageError(
            "Inside a scheduler's step, the model must be called with `**microbatch.inputs`. If this is "
            "another model, give it a copy of the config: it shares its attention setting with the first."
        )
    if attention_mask is not None or others.get("s_aux") is not None:
        raise UsageError("The model has a mask of its own, or attention sinks.")
    if dropout:
        raise UsageError(f"ODC's attention has no dropout, and the model asks for {dropout}. Set that to 0.")
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    kernel = Kernel(getattr(module, "layer_idx", 0), scale, sliding_window, softcap)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    # Under autocast, rotation leaves queries and keys in fp32, while the values are in the compute dtype.
    return odc_attention(kernel, query.to(value.dtype), key.to(value.dtype), value)[None], None


AttentionInterface.register(PACKED, _packed_attention)
