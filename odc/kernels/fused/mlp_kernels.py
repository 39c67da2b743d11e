"""The Triton kernels of `mlp.py`, and their launches. Only a GPU's path imports this.

As in `kernels.py`, upper-case arguments follow from the model's shape, and no two programs write one address.
"""

import torch
import triton
import triton.language as tl

from odc.kernels.fused.launch import blocks_of, power_of_2

_NUMBERS = 1024  # What a program takes.


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    grad_gates: tl.tensor,
    grad_ups: tl.tensor,
    grad_scales: tl.tensor,
    rows: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `grad_gates`, it reads the gradient of the output from `result`."""
    program, in_a_row = tl.program_id(0), (WIDTH + COLUMNS - 1) // COLUMNS
    row = (program // in_a_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % in_a_row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * STRIDE + column, (row < rows) & (column < WIDTH)
    gate = tl.load(gates + at, inside, 0.0).to(tl.float32)
    up = tl.load(ups + at, inside, 0.0).to(tl.float32)
    scale = 1.0 if scales is None else tl.load(scales + row, row < rows, 0.0).to(tl.float32)
    # Both activations are `gate * sigmoid(inner)`. GELU's constant is 2 * sqrt(2 / pi).
    if GELU:
        inner = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
        slope = 1.5957691216057308 * (1 + 3 * 0.044715 * gate * gate)
    else:
        inner, slope = gate, 1.0
    sigmoid = tl.sigmoid(inner)
    if grad_gates is None:
        tl.store(result + row * WIDTH + column, gate * sigmoid * up * scale, inside)
    else:
        gradient = tl.load(result + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if scales is not None:
            part = tl.sum(gradient * gate * sigmoid * up, 1)[:, None]
            tl.store(grad_scales + row * in_a_row + program % in_a_row, part, row < rows)
        gradient *= scale * sigmoid
        tl.store(grad_gates + at, gradient * up * (1 + gate * (1 - sigmoid) * slope), inside)
        tl.store(grad_ups + at, gradient * gate, inside)


@triton.jit
def sum_places_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    result: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for n in tl.static_range(COUNT):
        row = tl.load(places + token * COUNT + n)
        total += tl.load(rows + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(result + token * WIDTH + column, total, column < WIDTH)


def gate(gates: torch.Tensor, ups: torch.Tensor, scales: torch.Tensor | None, gelu: bool) -> torch.Tensor:
    result = gates.new_empty(gates.shape)
    _launch_gate(gelu, gates, ups, scales, result, None, None, None)
    return result


def gate_gradients(
    gates: torch.Tensor,
    ups: torch.Tensor,
    scales: torch.Tensor | None,
    gelu: bool,
    grad_output: torch.Tensor,
    grad_gates: torch.Tensor,
    grad_ups: torch.Tensor,
) -> torch.Tensor | None:
    rows, width = gates.shape
    parts = (
        None
        if scales is None
        else gates.new_empty(rows, blocks_of(width, _columns(width)), dtype=torch.float32)
    )
    _launch_gate(gelu, gates, ups, scales, grad_output, grad_gates, grad_ups, parts)
    return None if parts is None else parts.sum(1)


def sum_places(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    (tokens, count), width = places.shape, rows.shape[1]
    result, columns = rows.new_empty(tokens, width), _columns(width)
    sum_places_kernel[tokens, blocks_of(width, columns)](rows, places, result, count, width, columns)
    return result


def _launch_gate(gelu: bool, gates: torch.Tensor, *others: torch.Tensor | None) -> None:
    rows, width = gates.shape
    columns = _columns(width)
    at_a_time = _NUMBERS // columns
    programs = blocks_of(rows, at_a_time) * blocks_of(width, columns)
    gate_kernel[programs,](gates, *others, rows, gelu, width, gates.stride(0), at_a_time, columns)


def _columns(width: int) -> int:
    return min(power_of_2(width), _NUMBERS)
