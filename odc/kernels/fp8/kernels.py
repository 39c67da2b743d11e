"""The Triton kernels that cast to FP8. `launch.py` starts them, and `reference.py` says what they compute.

They keep the conventions of `fused/kernels.py`. Scales are powers of two, so they are worked out on the bits
of their exponents.
"""

import math

import triton
import triton.language as tl

from odc.kernels.fp8 import cast as formats
from odc.kernels.fused.kernels import summed_and_normed

_BIAS, _MANTISSA_BITS = tl.constexpr(127), tl.constexpr(23)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LEAST_EXPONENT = tl.constexpr(formats.LEAST_EXPONENT)


@triton.jit
def _exponent(number: tl.tensor) -> tl.tensor:
    return (number.to(tl.int32, bitcast=True) >> _MANTISSA_BITS) - _BIAS


@triton.jit
def _power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + _BIAS) << _MANTISSA_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _scale_and_inverse(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # e4m3 reaches 1.75 * 2^8. The addition carries into the exponent if the mantissa is above 1.75.
    bits = largest.to(tl.int32, bitcast=True) + 0x1FFFFF
    exponent = tl.maximum((bits >> _MANTISSA_BITS) - _BIAS - 8, _LEAST_EXPONENT)
    # The conversion keeps a NaN, but would turn an infinity into 448 and so hide it.
    return _power_of_2(exponent) + (largest - largest), _power_of_2(-exponent)


@triton.jit
def _results(
    source: tl.tensor,
    grad_output: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What `cast` casts at these columns. Only SwiGLU's gradient has two halves that differ."""
    at, inside = source + row * (2 * WIDTH if GATED else WIDTH) + column, column < WIDTH
    first = tl.load(at, inside, 0.0).to(tl.float32)
    second = first
    if GATED:
        up = tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
        root = tl.rsqrt(1 + tl.exp2(first * -_LOG2_E))
        sigmoid = root * root  # In half the instructions of `tl.sigmoid`, which would bound the speed.
        if grad_output is None:
            first = first * sigmoid * up
            second = first
        else:
            gradient = tl.load(grad_output + row * WIDTH + column, inside, 0.0).to(tl.float32)
            first, second = gradient * up * sigmoid * (1 + first * (1 - sigmoid)), gradient * first * sigmoid
    return first, second


@triton.jit
def cast(
    source: tl.tensor,
    grad_output: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Casts a row of `source`, or if `GATED` of its SwiGLU, or with `grad_output` of SwiGLU's gradient.

    The row waits in registers for its scale. It is held in pieces, since a block's size is a power of two.
    """
    PIECES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row, largest = tl.program_id(0).to(tl.int64), tl.zeros((COLUMNS,), tl.float32)
    held = ()  # type: tuple[tl.tensor, ...]  # Triton cannot read this as an annotation.
    for piece in tl.static_range(PIECES):
        first, second = _results(
            source, grad_output, row, piece * COLUMNS + tl.arange(0, COLUMNS), WIDTH, GATED
        )
        largest = tl.maximum(largest, tl.maximum(tl.abs(first), tl.abs(second)))
        held += (first, second)
    scale, inverse = _scale_and_inverse(tl.max(largest, 0))
    tl.store(scales + row, scale)
    mine = values + row * (WIDTH if grad_output is None else 2 * WIDTH)
    for piece in tl.static_range(PIECES):
        column = piece * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(mine + column, (held[2 * piece] * inverse).to(tl.float8e4nv), column < WIDTH)
        if grad_output is not None:
            tl.store(mine + WIDTH + column, (held[2 * piece + 1] * inverse).to(tl.float8e4nv), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def cast_add_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    normed = summed_and_normed(hidden, update, weight, total, at, inside, column, eps, WIDTH)
    scale, inverse = _scale_and_inverse(tl.max(tl.abs(normed), 1)[:, None])
    tl.store(scales + row, scale, row < rows)
    tl.store(values + at, (normed * inverse).to(tl.float8e4nv), inside)


@triton.jit(do_not_specialize=["rows", "part"])
def transpose(
    values: tl.tensor,
    scales: tl.tensor,
    common: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    part: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, in_a_row = tl.program_id(0), (WIDTH + COLUMNS - 1) // COLUMNS
    row = (program // in_a_row).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (program % in_a_row).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    tile = tl.load(values + row[:, None] * WIDTH + column[None, :], inside, 0.0)
    shift = _exponent(tl.load(common)) + part - _exponent(tl.load(scales + row, row < rows, 1.0))
    # fp16 holds exactly whatever does not round to zero in e4m3, and the GPU takes two at a time.
    factor = _power_of_2(-tl.minimum(tl.maximum(shift, 0) // PARTS, 24)).to(tl.float16)
    shifted = (tile.to(tl.float16) * factor[:, None]).to(tl.float8e4nv)
    inside = (column < WIDTH)[:, None] & (row < padded_rows)[None, :]
    tl.store(result + column[:, None] * padded_rows + row[None, :], tl.trans(shifted), inside)


@triton.jit
def expand(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    values_stride: tl.tensor,
    scales_stride: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, matrix = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    scale = tl.load(scales + matrix * scales_stride + row)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        piece = tl.load(values + matrix * values_stride + row * WIDTH + column, column < WIDTH, 0.0)
        tl.store(
            out + matrix * out_stride + row * WIDTH + column, piece.to(tl.float32) * scale, column < WIDTH
        )
