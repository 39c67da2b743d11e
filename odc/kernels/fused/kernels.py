"""The Triton kernels. `launch.py` starts them, and `reference.py` says what they compute.

Upper-case arguments follow from the model's shape, so nothing is compiled again as lengths vary. Offsets
start from a 64-bit row, since 2^31 numbers are only 14K rows of logits. No two programs write one address.
"""

import triton
import triton.language as tl


@triton.jit
def summed_and_normed(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    column: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Stores the sum, and returns its norm."""
    values = tl.load(hidden + at, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (values + tl.load(update + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    return values * inverse * gain


@triton.jit(do_not_specialize=["rows"])
def add_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    result = summed_and_normed(hidden, update, weight, total, at, inside, column, eps, WIDTH)
    tl.store(normed + at, result, inside)


@triton.jit(do_not_specialize=["rows"])
def add_norm_gradients(
    total: tl.tensor,
    weight: tl.tensor,
    grad_total: tl.tensor,
    grad_norm: tl.tensor,
    grad_input: tl.tensor,
    grad_weight_by_program: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(TURNS):
        row = (program * TURNS + turn) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(total + at, inside, 0.0).to(tl.float32)
        grad_output = tl.load(grad_norm + at, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
        unit, grad_unit = values * inverse, grad_output * gain
        gradient = (grad_unit - unit * (tl.sum(grad_unit * unit, 1)[:, None] / WIDTH)) * inverse
        if grad_total is not None:
            gradient += tl.load(grad_total + at, inside, 0.0).to(tl.float32)
        tl.store(grad_input + at, gradient, inside)
        grad_weight += tl.where(inside, grad_output * unit, 0.0)
    tl.store(
        grad_weight_by_program + program * WIDTH + column, tl.sum(grad_weight, 0)[None, :], column < WIDTH
    )


@triton.jit
def rotate(
    heads: tl.tensor,
    cosines: tl.tensor,
    signed_sines: tl.tensor,
    turned: tl.tensor,
    token_stride: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = head * (2 * HALF) + pair, (head < HEADS) & (pair < HALF)
    cos = tl.load(cosines + token * (2 * HALF) + pair, pair < HALF, 0.0)
    sin = tl.load(signed_sines + token * (2 * HALF) + HALF + pair, pair < HALF, 0.0) * direction
    source, result = heads + token * token_stride + at, turned + token * (HEADS * 2 * HALF) + at
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    tl.store(result, first * cos - second * sin, inside)
    tl.store(result + HALF, second * cos + first * sin, inside)


@triton.jit
def log_probs(
    logits: tl.tensor,
    targets: tl.tensor,
    grad_output: tl.tensor,
    picked: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    mine, target = logits + row * WIDTH, tl.load(targets + row)
    largest, mass = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(mine + column, column < WIDTH, float("-inf")).to(tl.float32) * scale
        raised = tl.maximum(largest, tl.max(values, 0))
        mass = mass * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised), 0)
        largest = raised
    tl.store(picked + row, tl.load(mine + target).to(tl.float32) * scale - largest - tl.log(mass))
    if grad_output is not None:
        tl.debug_barrier()  # Another warp is about to overwrite the target's logit.
        factor, inverse = tl.load(grad_output + row) * scale, 1 / mass
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            values = tl.load(mine + column, column < WIDTH, float("-inf")).to(tl.float32) * scale
            wanted = tl.where(column == target, 1.0, 0.0)
            tl.store(mine + column, (wanted - tl.exp(values - largest) * inverse) * factor, column < WIDTH)


@triton.jit(do_not_specialize=["fields", "own_rows"])
def sum_rows(
    key: tl.tensor,
    value: tl.tensor,
    more: tl.tensor,
    new_key: tl.tensor,
    new_value: tl.tensor,
    blocks: tl.tensor,
    fields: tl.tensor,
    own_rows: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    JOINS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block's sources lie all in `key` and `value`, or all in `more`."""
    BOTH: tl.constexpr = KEY_WIDTH + VALUE_WIDTH
    block = blocks + tl.program_id(0) * fields
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key = (row < tl.load(block + 1)) & (column < KEY_WIDTH)
    in_value = (row < tl.load(block + 1)) & (column < VALUE_WIDTH)
    keys, values = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    field = 2
    while field < fields:
        source = tl.load(block + field).to(tl.int64)
        if source >= own_rows:
            joined = more + (source - own_rows + row) * BOTH + column
            keys += tl.load(joined, in_key, 0.0).to(tl.float32)
            values += tl.load(joined + KEY_WIDTH, in_value, 0.0).to(tl.float32)
        elif source >= 0:
            keys += tl.load(key + (source + row) * KEY_WIDTH + column, in_key, 0.0).to(tl.float32)
            values += tl.load(value + (source + row) * VALUE_WIDTH + column, in_value, 0.0).to(tl.float32)
        field += 1
    target = tl.load(block).to(tl.int64) + row
    if JOINS:
        tl.store(new_key + target * BOTH + column, keys, in_key)
        tl.store(new_key + target * BOTH + KEY_WIDTH + column, values, in_value)
    else:
        tl.store(new_key + target * KEY_WIDTH + column, keys, in_key)
        tl.store(new_value + target * VALUE_WIDTH + column, values, in_value)


@triton.jit
def accumulate(
    total: tl.tensor, term: tl.tensor, count: tl.tensor, IS_FIRST: tl.constexpr, NUMBERS: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * NUMBERS + tl.arange(0, NUMBERS)
    values = tl.load(term + at, at < count).to(tl.float32)
    if not IS_FIRST:
        values += tl.load(total + at, at < count)
    tl.store(total + at, values, at < count)
