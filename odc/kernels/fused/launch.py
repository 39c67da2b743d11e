"""The functions of `reference.py`, on Triton's kernels. Only a GPU's path imports this."""

import torch

from odc.kernels.fused import kernels, reference
from odc.kernels.rotary import Tables
from odc.kernels.rows import BLOCK_ROWS, RowSums

_NORM_NUMBERS = 2048  # What a program holds at a time, unless one row has more.
_NORM_TURNS = 16  # More turns leave fewer partial sums of the weight's gradient, and fewer programs.
_ROW_COLUMNS = 128
# Between two dtypes PyTorch's kernels reach half of the memory's speed, but the host launches them sooner.
_TERMS, _LEAST_TERMS = 1024, 2**20
# Logits are overwritten in place, so a block must be large enough that no two threads hold the same one.
_LOGIT_COLUMNS, _LOGIT_WARPS = 8192, 16


def add_norm(
    hidden: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total, normed = hidden if update is None else torch.empty_like(hidden), torch.empty_like(hidden)
    rows, shape = hidden.numel() // len(weight), norm_shape(len(weight))
    kernels.add_norm[blocks_of(rows, shape["ROWS"]),](
        hidden, update, weight, total, normed, rows, eps, **shape
    )
    return total, normed


def add_norm_gradients(
    total: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    grad_total: torch.Tensor | None,
    grad_norm: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, shape = total.numel() // len(weight), norm_shape(len(weight))
    programs = blocks_of(rows, shape["ROWS"] * _NORM_TURNS)
    grad_input, grad_weight = (
        torch.empty_like(total),
        total.new_empty(programs, len(weight), dtype=torch.float32),
    )
    kernels.add_norm_gradients[programs,](
        total, weight, grad_total, grad_norm, grad_input, grad_weight, rows, eps, TURNS=_NORM_TURNS, **shape
    )
    return grad_input, grad_weight.sum(0).to(weight.dtype)


def rotate(heads: torch.Tensor, tables: Tables, direction: float) -> torch.Tensor:
    (tokens, count, size), turned = heads.shape, heads.new_empty(heads.shape)
    block = power_of_2(count), power_of_2(size // 2)
    kernels.rotate[tokens,](heads, *tables, turned, heads.stride(0), direction, count, size // 2, *block)
    return turned


def log_probs(
    logits: torch.Tensor, targets: torch.Tensor, scale: float, grad_output: torch.Tensor | None
) -> torch.Tensor:
    (rows, width), picked = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    kernels.log_probs[rows,](
        logits, targets, grad_output, picked, scale, width, _LOGIT_COLUMNS, num_warps=_LOGIT_WARPS
    )
    return picked


def sum_rows(
    key: torch.Tensor, value: torch.Tensor, more: torch.Tensor | None, sums: RowSums
) -> tuple[torch.Tensor, ...]:
    widths = key.shape[1:].numel(), value.shape[1:].numel()
    shapes = [(sum(widths),)] if more is None else [key.shape[1:], value.shape[1:]]
    results = tuple(key.new_empty(sums.rows, *shape) for shape in shapes)
    if sums.rows:
        # Triton refuses the null address of an empty tensor.
        tensors = key, value, key if more is None or not len(more) else more, results[0], results[-1]
        (blocks, fields), columns = sums.blocks.shape, min(power_of_2(max(widths)), _ROW_COLUMNS)
        kernels.sum_rows[blocks, blocks_of(max(widths), columns)](
            *tensors,
            sums.blocks,
            fields,
            key.shape[0],
            *widths,
            more is None,
            BLOCK_ROWS,
            columns,
            num_warps=8,
        )
    return results


def accumulate(total: torch.Tensor, term: torch.Tensor, is_first: bool) -> None:
    if (count := total.numel()) < _LEAST_TERMS:
        reference.accumulate(total, term, is_first)
    else:
        kernels.accumulate[blocks_of(count, _TERMS),](total, term, count, is_first, _TERMS)


def norm_shape(width: int) -> dict[str, int]:
    columns = power_of_2(width)
    rows = max(_NORM_NUMBERS // columns, 1)
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": min(rows * columns // 256, 16)}


# Triton's `cdiv` and `next_power_of_2` run an import on every call.
def blocks_of(count: int, size: int) -> int:
    return -(-count // size)


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
