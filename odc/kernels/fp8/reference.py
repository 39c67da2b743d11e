"""What each FP8 kernel computes, in plain PyTorch. On a CPU this emulates them, with the same roundings.

Matrices are contiguous unless it says otherwise.
"""

import torch
import torch.nn.functional as F

from odc.kernels.fp8.cast import DTYPE, LEAST_EXPONENT, Cast
from odc.kernels.fused import mlp
from odc.kernels.fused import reference as fused

_LARGEST = torch.finfo(DTYPE).max


def cast(matrix: torch.Tensor) -> Cast:
    """A row's scale is the least power of two that brings it within e4m3, or NaN if it is not finite."""
    matrix = matrix.float()
    largest = matrix.abs().amax(1)
    mantissa, exponent = torch.frexp(largest.double() / _LARGEST)
    exponent = (exponent - (mantissa == 0.5).int()).masked_fill(largest == 0, LEAST_EXPONENT)
    scales = torch.exp2(exponent.clamp(min=LEAST_EXPONENT).float()) + (largest - largest)
    return Cast((matrix / scales[:, None]).to(DTYPE), scales)


def cast_add_norm(
    hidden: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, Cast]:
    total = hidden if update is None else hidden + update
    return total, cast(fused.add_norm(total.float(), None, weight, eps)[1])


def cast_swiglu(gate_and_up: torch.Tensor) -> Cast:
    gates, ups = gate_and_up.float().chunk(2, 1)
    return cast(mlp.Reference.gate(gates, ups, None, False))


def cast_swiglu_gradient(gate_and_up: torch.Tensor, grad_output: torch.Tensor) -> Cast:
    gradient = torch.empty_like(gate_and_up, dtype=torch.float32)
    gates, ups = gate_and_up.chunk(2, 1)
    mlp.Reference.gate_gradients(gates, ups, None, False, grad_output, *gradient.chunk(2, 1))
    return cast(gradient)


def transpose(
    values: torch.Tensor, scales: torch.Tensor, common: torch.Tensor, rows: int, part: int, parts: int
) -> torch.Tensor:
    """The transpose of `values * scales / common`, once that is padded with zeros to `rows`.

    `common` is the largest of `scales`. With several `parts`, so many matrices share each row's shift.
    """
    shifts = torch.frexp(common).exponent - torch.frexp(scales).exponent
    shifted = values.float() * torch.exp2(-((shifts + part) // parts).float())[:, None]
    return F.pad(shifted.T, (0, rows - len(values))).contiguous().to(DTYPE)


def expand(values: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """Undo the casts of a stack of matrices, which may lie apart. In bf16 or fp32 that is exact."""
    out.copy_(values.float() * scales[..., None])


def multiply(left: Cast, right: Cast, bias: torch.Tensor | None, out: torch.Tensor, fast: bool) -> None:
    """`left @ right.T + bias`. Either both have a scale for each row, or both have a single one.

    With `fast`, a GPU leaves the sums in its tensor cores' shorter accumulators, which is not emulated.
    """
    with torch.autocast(out.device.type, enabled=False):
        product = left.values.float() @ right.values.float().T * left.scales[..., None] * right.scales
    out.copy_(product if bias is None else product + bias)
