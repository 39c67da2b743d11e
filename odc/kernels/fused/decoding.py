"""Attention of one new token in each row, on Triton. Only a GPU's path imports this.

Lengths are read on the device, so one CUDA graph serves them all. Each row's keys are cut into parts that run
side by side, as in Flash-Decoding. The parts follow from that row alone, so its result does too.
"""

import torch
import triton
import triton.language as tl

from odc.kernels.attention import Kernel
from odc.kernels.fused.launch import power_of_2

_PARTS = 8
_BLOCK_BYTES = 16_384  # Of the keys that a program holds at a time.
_LEAST_SIDE = 16  # Of a matrix in `tl.dot`.


def attend(
    kernel: Kernel,
    new: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    tables: tuple[torch.Tensor, torch.Tensor],
    places: torch.Tensor,
) -> torch.Tensor:
    """Attend from the `new` queries, and add the `new` keys and values to their `tables`.

    All are (tokens, heads, head size). Each row of `places` has the new token's position, the length of its
    prompt, where the prompt begins in the tables, and where the later tokens do. A row of zeros is left out.
    """
    query, key, value = (each.contiguous() for each in new)
    (rows, heads, key_size), (_, key_heads, value_size) = query.shape, value.shape
    sums = query.new_empty(rows, heads, _PARTS, value_size, dtype=torch.float32)
    log_masses, output = sums.new_empty(rows, heads, _PARTS), value.new_empty(rows, heads, value_size)
    shape = {
        "CAP": kernel.cap,
        "KEY_HEADS": key_heads,
        "GROUP": heads // key_heads,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "KEY_BLOCK": _side(key_size),
        "VALUE_BLOCK": _side(value_size),
        "PARTS": _PARTS,
    }
    tokens = min(max(_BLOCK_BYTES // (_side(key_size) * key.itemsize), _LEAST_SIDE), 64)
    shared = query, *tables, places, sums, log_masses, kernel.scale
    attend_to_part[rows, key_heads, _PARTS](
        *shared, WINDOW=kernel.window, HEADS=_side(heads // key_heads), TOKENS=tokens, num_stages=2, **shape
    )
    join_parts[rows, heads](*shared, key, value, kernel.sinks, output, num_warps=1, **shape)
    return output


def _side(least: int) -> int:
    return max(power_of_2(least), _LEAST_SIDE)


@triton.jit
def _capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        scores = (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP  # Triton has no tanh of its own.
    return scores


@triton.jit
def attend_to_part(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    log_masses: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """All heads that share a key head, against a part of the row's earlier tokens."""
    row, key_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    position, prompt_length = tl.load(places + 4 * row), tl.load(places + 4 * row + 1)
    prompt_start, answer_start = tl.load(places + 4 * row + 2), tl.load(places + 4 * row + 3)
    seen = position if WINDOW is None else tl.minimum(position, WINDOW - 1)
    share = tl.cdiv(seen, PARTS * TOKENS) * TOKENS
    start = position - seen + part * share
    stop = tl.minimum(start + share, position)

    head, is_head = (row * KEY_HEADS + key_head) * GROUP + tl.arange(0, HEADS), tl.arange(0, HEADS) < GROUP
    of_key, of_value = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    query = tl.load(queries + head[:, None] * KEY_SIZE + of_key, is_head[:, None] & (of_key < KEY_SIZE), 0.0)
    largest, mass = tl.full((HEADS,), float("-inf"), tl.float32), tl.zeros((HEADS,), tl.float32)
    total = tl.zeros((HEADS, VALUE_BLOCK), tl.float32)
    while start < stop:  # Triton's interpreter takes no tensor for the end of a range.
        token = start + tl.arange(0, TOKENS)
        stored = token + tl.where(token < prompt_length, prompt_start, answer_start - prompt_length)
        at, inside = (stored * KEY_HEADS + key_head)[:, None], (token < stop)[:, None]
        key = tl.load(keys + at * KEY_SIZE + of_key, inside & (of_key < KEY_SIZE), 0.0)
        value = tl.load(values + at * VALUE_SIZE + of_value, inside & (of_value < VALUE_SIZE), 0.0)
        scores = _capped(tl.dot(query, tl.trans(key), input_precision="ieee") * scale, CAP)
        scores = tl.where((token < stop)[None, :], scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        total = total * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest, mass = raised, mass * decay + tl.sum(weights, 1)
        start += TOKENS
    mass = tl.maximum(mass, 1.0)  # It is less only in an empty part.
    result = head * PARTS + part
    tl.store(log_masses + result, largest + tl.log(mass), is_head)
    is_number = is_head[:, None] & (of_value < VALUE_SIZE)
    tl.store(sums + result[:, None] * VALUE_SIZE + of_value, total / mass[:, None], is_number)


@triton.jit
def join_parts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    log_masses: tl.tensor,
    scale: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    CAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One head's parts, its new token and its sink. The first head of a group also stores that token."""
    row, own_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, key_head = row * (KEY_HEADS * GROUP) + own_head, row * KEY_HEADS + own_head // GROUP
    of_key, of_value = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    in_key, in_value = of_key < KEY_SIZE, of_value < VALUE_SIZE
    query = tl.load(queries + head * KEY_SIZE + of_key, in_key, 0.0)
    key = tl.load(new_keys + key_head * KEY_SIZE + of_key, in_key, 0.0)
    value = tl.load(new_values + key_head * VALUE_SIZE + of_value, in_value, 0.0)
    score = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32), 0) * scale, CAP)

    parts = head * PARTS + tl.arange(0, PARTS)
    log_mass = tl.load(log_masses + parts)
    largest = tl.maximum(tl.max(log_mass, 0), score)
    weights, own_weight = tl.exp(log_mass - largest), tl.exp(score - largest)
    mass = tl.sum(weights, 0) + own_weight
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + own_head).to(tl.float32) - largest)
    earlier = tl.load(sums + parts[:, None] * VALUE_SIZE + of_value[None, :], in_value[None, :], 0.0)
    total = tl.sum(earlier * weights[:, None], 0) + value.to(tl.float32) * own_weight
    tl.store(output + head * VALUE_SIZE + of_value, total / mass, in_value)

    position = tl.load(places + 4 * row)
    stored = tl.load(places + 4 * row + 3) + position - tl.load(places + 4 * row + 1)
    at, stores = stored * KEY_HEADS + own_head // GROUP, (position > 0) & (own_head % GROUP == 0)
    tl.store(keys + at * KEY_SIZE + of_key, key, in_key & stores)
    tl.store(values + at * VALUE_SIZE + of_value, value, in_value & stores)
