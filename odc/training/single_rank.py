"""Spares a run on one rank the casts and copies that FSDP2 makes for each microbatch."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from odc.kernels.fused import reference
from odc.kernels.fused.ops import kernels_for
from odc.models import LanguageModel
from odc.models.fp8 import fp8_layers
from odc.models.gpt.model import Gpt
from odc.sharding.fsdp2 import local_shard


def bypass_buffers(model: LanguageModel) -> None:
    """From now on weights are cast once a step, and gradients go straight into their fp32 sums.

    `Engine.step` drops the cast weights on entry and on exit, so none outlives an update.
    """
    masters = list(model.parameters())
    units: list[Any] = [model, *model.units()]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.set_reshard_after_backward(False, recurse=False)
        unit.unshard()
    for master, weight in zip(masters, model.parameters(), strict=True):
        if master.requires_grad:
            kernels = kernels_for(weight) if model.fused else reference
            weight.register_post_accumulate_grad_hook(partial(_move_gradient, kernels, master))
    for unit in units:
        unit.reshard()
    if isinstance(model, Gpt):  # Another family's code may read a weight outside its layer.
        for layer in fp8_layers(model):
            layer.replaces_weight = True


@torch.no_grad()
def _move_gradient(kernels: ModuleType, master: Any, weight: torch.Tensor) -> None:
    gradient, weight.grad = weight.grad, None
    if gradient is None:
        return
    if is_first := master.grad is None:
        total = gradient.new_empty(gradient.shape, dtype=master.dtype)
        master.grad = DTensor.from_local(total, master.device_mesh, master.placements)
    kernels.accumulate(local_shard(master.grad), gradient.contiguous(), is_first)
