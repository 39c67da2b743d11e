"""What each Triton kernel computes, in plain PyTorch. This is what runs on a CPU.

Every function computes in fp32 and rounds each result once. Tensors are contiguous unless it says otherwise.
"""

import torch

from odc.kernels import rotary
from odc.kernels.rows import RowSums


def add_norm(
    hidden: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`hidden + update`, and the RMSNorm of that sum once it is rounded."""
    total = hidden if update is None else hidden + update
    return total, (total.float() * _inverse_rms(total, eps) * weight.float()).to(total.dtype)


def add_norm_gradients(
    total: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    grad_total: torch.Tensor | None,
    grad_norm: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of either summand and of the weight, from those of `add_norm`'s results."""
    inverse = _inverse_rms(total, eps)
    unit, grad_unit = total.float() * inverse, grad_norm.float() * weight.float()
    gradient = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inverse
    if grad_total is not None:
        gradient += grad_total
    return gradient.to(total.dtype), (grad_norm.float() * unit).flatten(0, -2).sum(0).to(weight.dtype)


def rotate(heads: torch.Tensor, tables: rotary.Tables, direction: float) -> torch.Tensor:
    """`direction` is 1, or -1 to turn back. Tables are fp32. The tokens of `heads` may lie apart."""
    cos, signed_sin = tables
    return rotary.rotate(heads.float(), (cos, signed_sin * direction)).to(heads.dtype)


def log_probs(
    logits: torch.Tensor, targets: torch.Tensor, scale: float, grad_output: torch.Tensor | None
) -> torch.Tensor:
    """`log_softmax(scale * logits)` at `targets`. With `grad_output`, `logits` becomes its own gradient."""
    every = (logits.float() * scale).log_softmax(-1)
    picked = every.gather(1, targets[:, None]).squeeze(1)
    if grad_output is not None:
        factors = grad_output[:, None] * scale
        logits.copy_(every.exp_().mul_(-factors).scatter_add_(1, targets[:, None], factors))
    return picked


def sum_rows(
    key: torch.Tensor, value: torch.Tensor, more: torch.Tensor | None, sums: RowSums
) -> tuple[torch.Tensor, ...]:
    """The table is the rows of `key` and `value`, then those of `more`, which has a key and a value in each.

    With `more`, the result is keys and values. Without, it is one tensor in the form of `more`.
    """
    table = torch.cat([key.flatten(1), value.flatten(1)], 1)
    table = table if more is None else torch.cat([table, more])
    total = table.new_zeros(sums.rows, table.shape[1], dtype=torch.promote_types(table.dtype, torch.float32))
    for target, source, length in sums.runs:
        total[target : target + length] += table[source : source + length]
    if more is None:
        return (total.to(key.dtype),)
    parts = total.split([each.shape[1:].numel() for each in (key, value)], 1)
    return tuple(
        part.unflatten(1, like.shape[1:]).to(like.dtype).contiguous()
        for part, like in zip(parts, (key, value), strict=True)
    )


def accumulate(total: torch.Tensor, term: torch.Tensor, is_first: bool) -> None:
    """Add to a sum in fp32, or begin it."""
    (total.copy_ if is_first else total.add_)(term)


def _inverse_rms(values: torch.Tensor, eps: float) -> torch.Tensor:
    return (values.float().square().mean(-1, keepdim=True) + eps).rsqrt()
