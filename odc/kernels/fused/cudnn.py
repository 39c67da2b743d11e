"""cuDNN's attention over segments of any length, through NVIDIA's Python front end.

cuDNN compiles a plan for each shape, which takes longer than a microbatch. PyTorch's own entries give it the
exact lengths, and so compile again and again. Here a plan is made for bounds on the lengths, and reads the
lengths themselves from memory: a few plans serve a whole run, and nothing is padded.
"""

import logging
import os
from enum import IntEnum, auto
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from odc.kernels.fused.cudnn_call import Call, Lengths, Mask
from odc.kernels.fused.cudnn_check import find_fault
from odc.kernels.transfer import send

SEGMENT_BOUNDS = (1, 8, 64)
"""The usual numbers of segments that plans are made for. Beyond them, the bounds are powers of 4."""
LEAST_TOKEN_BOUND = 4096
_LARGEST_HEAD = {9: 256, 10: 128}
"""For each major compute capability."""
_REQUIREMENT = "nvidia-cudnn-frontend==1.27.*"


class _Id(IntEnum):
    """Names a plan's tensors, in the order in which they are passed."""

    QUERY_LENGTHS = 1
    KEY_LENGTHS = auto()
    QUERY_OFFSETS = auto()
    KEY_OFFSETS = auto()
    SUM_OFFSETS = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    OUTPUT = auto()
    LOG_SUMS = auto()
    GRAD_OUTPUT = auto()
    GRAD_QUERY = auto()
    GRAD_KEY = auto()
    GRAD_VALUE = auto()


class _Shape(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    segments: int
    longest: int
    tokens: int
    heads: int
    key_heads: int
    size: int


_SMALLEST = Call.packed((1,), (1,), Mask.FROM_FIRST_KEY)


def can_run(
    query: torch.Tensor, key: torch.Tensor, keys: Lengths, scale: float, window: int | None = None
) -> bool:
    _, heads, size = query.shape
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and size in range(16, 257, 16)
        and _token_bound(sum(keys)) * heads * size < 2**31  # Offsets are int32.
        and not torch.are_deterministic_algorithms_enabled()
        and _works(_shape_of(query, key, _SMALLEST, backward=True), scale, window is not None)
    )


def run(tensors: list[torch.Tensor], call: Call, scale: float) -> None:
    """Forward fills the last two of (query, key, value, output, log-sums).

    Backward takes those, the output's gradient, and three tensors to fill with the inputs' gradients.
    The log-sums are (tokens, heads) in fp32, and the rest (tokens, heads, head size). All are contiguous.
    """
    query, backward = tensors[0], len(tensors) > _Id.LOG_SUMS - _Id.QUERY + 1
    shape = _shape_of(query, tensors[1], call, backward)
    given = [*_lengths_and_offsets(shape, call), *tensors]
    graph, nbytes = _plan(shape, scale, call.mask, call.window, backward=backward)
    handle, workspace = _handle(query.device), query.new_empty(nbytes, dtype=torch.uint8)
    _front_end().set_stream(handle, torch.cuda.current_stream(query.device).cuda_stream)
    graph.execute({n: each.data_ptr() for n, each in enumerate(given, 1)}, workspace.data_ptr(), handle)


def least_tokens_of_plans(most: int) -> list[int]:
    """For each bound that up to `most` tokens can need, a small number of tokens that takes it."""
    bounds = (LEAST_TOKEN_BOUND << n for n in range(most.bit_length()))
    return [min(bound // 2 + 1, most) for bound in bounds if bound <= _token_bound(most)]


def workspace_bytes(keys: int, query_width: int) -> int:
    """Backward's fp32 gradients of queries, keys and values, each with all heads, up to the plan's bound."""
    return 3 * 4 * _token_bound(keys) * query_width


def _token_bound(tokens: int) -> int:
    return max(1 << (tokens - 1).bit_length(), LEAST_TOKEN_BOUND)


def _shape_of(query: torch.Tensor, key: torch.Tensor, call: Call, backward: bool) -> _Shape:
    """cuDNN silently leaves out whatever lies beyond these bounds.

    It starts blocks for the longest length in every segment, used or not. So with many segments that length
    gets a bound of its own, and with few it shares the total's, which takes fewer plans.
    """
    keys, longest = call.keys, max(*call.queries, *call.keys)
    tokens = _token_bound(max(call.query_starts[-1], call.key_starts[-1]))
    if segments := next((bound for bound in SEGMENT_BOUNDS if bound >= len(keys)), None):
        longest = tokens if backward else _token_bound(longest)
    else:
        segments, longest = _power_of_4(len(keys)), min(_power_of_4(longest), tokens)
    tokens = tokens if backward else longest  # Only backward's workspace depends on the total.
    return _Shape(query.device, query.dtype, segments, longest, tokens, query.shape[1], *key.shape[1:])


def _power_of_4(least: int) -> int:
    return max(4 ** (((least - 1).bit_length() + 1) // 2), 256)


@cache
def _works(shape: _Shape, scale: float, has_window: bool = False) -> bool:
    """Plans are built and checked now, since after a forward it would be too late to take another kernel."""
    # On other GPUs cuDNN is no faster than FlashAttention, or lacks segments of mixed lengths.
    if shape.size > _LARGEST_HEAD.get(torch.cuda.get_device_capability(shape.device)[0], 0):
        return False
    try:
        _front_end()
        sizes = shape.heads, shape.key_heads, shape.size
        like = torch.empty(0, device=shape.device, dtype=shape.dtype)
        fault = find_fault(run, like, *sizes, scale, has_window)
        advice = "Please report this, with the output of `odc doctor`"
    except Exception as error:  # The front end's errors share no class.
        fault, advice = str(error)[:200] or repr(error), f"Try: pip install '{_REQUIREMENT}'"
    if fault:
        logging.getLogger("odc").warning(
            f"Attention runs at about half its speed, without cuDNN: {fault}. {advice}"
        )
    return not fault


@cache
def _front_end() -> Any:
    """The module `cudnn`, on the CUDA runtime and the cuDNN that PyTorch uses."""
    if torch.version.cuda:  # Where two runtimes are installed, it would take the older.
        runtime = f"libcudart.so.{torch.version.cuda.split('.')[0]}"
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime)
    # It would prefer a cuDNN on this path to PyTorch's. The dynamic loader has its own copy of the path.
    path = os.environ.pop("LD_LIBRARY_PATH", None)
    try:
        import cudnn
    finally:
        if path is not None:
            os.environ["LD_LIBRARY_PATH"] = path
    return cudnn


@cache
def _handle(device: torch.device) -> Any:
    with torch.cuda.device(device):
        return _front_end().create_handle()


@lru_cache(maxsize=16)  # Every layer of a microbatch has the same.
def _lengths_and_offsets(shape: _Shape, call: Call) -> tuple[torch.Tensor, ...]:
    table = np.zeros((5, shape.segments + -shape.segments % 4 + 4), np.int64)  # Each row stays aligned.
    count, starts = len(call.keys), np.array([call.query_starts, call.key_starts, call.query_starts])
    table[:2, :count], table[2:, :count], table[2:, count:] = call[:2], starts[:, :-1], starts[:, -1:]
    table[2:] *= np.array([[shape.heads * shape.size], [shape.key_heads * shape.size], [shape.heads]])
    return send(table, shape.device, torch.int32).unbind()


@cache
def _plan(shape: _Shape, scale: float, mask: Mask, window: int | None, *, backward: bool) -> tuple[Any, int]:
    """A graph that is ready to run, and the bytes of its workspace."""
    graph = _describe(shape, scale, mask, window, backward, handle=_handle(shape.device))
    graph.build([_front_end().heur_mode.A])
    return graph, graph.get_workspace_size()


def _describe(
    shape: _Shape, scale: float, mask: Mask, window: int | None, backward: bool, **target: Any
) -> Any:
    cudnn = _front_end()
    types = cudnn.data_type
    half = types.BFLOAT16 if shape.dtype == torch.bfloat16 else types.HALF
    graph = cudnn.pygraph(
        io_data_type=half, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, **target
    )

    def integers(name: _Id, count: int) -> Any:
        return graph.tensor(dim=[count, 1, 1, 1], stride=[1] * 4, data_type=types.INT32, uid=int(name))

    # Each kind of tensor's heads, their size, its type, and where its segments start.
    queries = shape.heads, shape.size, half, integers(_Id.QUERY_OFFSETS, shape.segments + 1)
    keys = shape.key_heads, shape.size, half, integers(_Id.KEY_OFFSETS, shape.segments + 1)
    sums = shape.heads, 1, types.FLOAT, integers(_Id.SUM_OFFSETS, shape.segments + 1)

    def laid_out(name: _Id, kind: tuple[int, int, Any, Any], result: Any = None) -> Any:
        heads, size, dtype, offsets = kind
        dims = [shape.segments, heads, shape.longest, size]
        strides = [shape.longest * heads * size, size, heads * size, 1]
        tensor = graph.tensor(dim=dims, stride=strides) if result is None else result.set_output(True)
        tensor.set_dim(dims).set_stride(strides).set_data_type(dtype).set_uid(int(name))
        tensor.set_ragged_offset(offsets)
        return tensor

    inputs = laid_out(_Id.QUERY, queries), laid_out(_Id.KEY, keys), laid_out(_Id.VALUE, keys)
    options = {
        "attn_scale": scale,
        "use_padding_mask": True,
        "seq_len_q": integers(_Id.QUERY_LENGTHS, shape.segments),
        "seq_len_kv": integers(_Id.KEY_LENGTHS, shape.segments),
    }
    if mask is not Mask.NONE:
        options["diagonal_band_right_bound"] = 0
    if window is not None:
        options["diagonal_band_left_bound"] = window
    if mask is Mask.TO_LAST_KEY:
        options["diagonal_alignment"] = cudnn.diagonal_alignment.BOTTOM_RIGHT
    if backward:
        saved = (
            laid_out(_Id.OUTPUT, queries),
            laid_out(_Id.GRAD_OUTPUT, queries),
            laid_out(_Id.LOG_SUMS, sums),
        )
        options |= {"max_total_seq_len_q": shape.tokens, "max_total_seq_len_kv": shape.tokens}
        grad_query, grad_key, grad_value = graph.sdpa_backward(*inputs, *saved, **options)
        laid_out(_Id.GRAD_QUERY, queries, grad_query)
        laid_out(_Id.GRAD_KEY, keys, grad_key)
        laid_out(_Id.GRAD_VALUE, keys, grad_value)
    else:
        output, log_sums = graph.sdpa(*inputs, generate_stats=True, **options)
        laid_out(_Id.OUTPUT, queries, output)
        laid_out(_Id.LOG_SUMS, sums, log_sums)
    return graph
