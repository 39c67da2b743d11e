"""Differentiable fused operations: Triton's kernels on a GPU, their references elsewhere."""

from types import ModuleType
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from odc.kernels.fused import mlp, reference
from odc.kernels.rotary import Tables


def kernels_for(tensor: torch.Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return reference
    from odc.kernels.fused import launch  # Triton comes only with PyTorch's GPU builds.

    return launch


def obstacle_on(device: torch.device) -> str | None:
    """Why the kernels cannot run there, found by running one."""
    try:
        mlp.gate(torch.zeros(1, 32, device=device))
    except Exception as error:  # Triton's import and its compilers fail with errors of many classes.
        return f"{type(error).__name__}: {str(error)[:200].rstrip('.')}."
    return None


def add_norm(
    hidden: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`hidden + update` and its RMSNorm. Go on from that sum, so that one kernel adds both gradients."""
    return _AddNorm.apply(hidden.contiguous(), _contiguous(update), weight, eps)


def rotate(heads: torch.Tensor, tables: Tables) -> torch.Tensor:
    """As `rotary.rotate`, with fp32 tables."""
    return _Rotate.apply(heads, *tables)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total, normed = kernels_for(hidden).add_norm(hidden, update, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_total: torch.Tensor | None, grad_norm: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        grad_input, grad_weight = grad_total, None
        if grad_norm is not None:
            total, weight = ctx.saved_tensors
            grad_input, grad_weight = kernels_for(total).add_norm_gradients(
                total, weight, ctx.eps, _contiguous(grad_total), grad_norm.contiguous()
            )
        return grad_input, grad_input if ctx.needs_input_grad[1] else None, grad_weight, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, signed_sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return _turn(heads, (cos, signed_sin), 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _turn(grad_output, ctx.saved_tensors, -1.0), None, None


def _turn(heads: torch.Tensor, tables: Tables, direction: float) -> torch.Tensor:
    if heads.stride()[1:] != (heads.shape[2], 1):
        heads = heads.contiguous()
    return kernels_for(heads).rotate(heads, tables, direction)


def _contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()
