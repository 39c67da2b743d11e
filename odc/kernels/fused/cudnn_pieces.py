"""cuDNN's backward in several calls, where one would need a workspace out of proportion to the microbatch.

The workspace has room for every key's gradient, in fp32 and with all heads, up to the next power of two.
Each branch of a tree has a copy of its prefix's keys, so there may be many more keys than queries.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch

from odc.kernels.fused import cudnn
from odc.kernels.fused.cudnn_call import Call

_MOST_KEYS_FOR_A_QUERY = 5
"""A workspace for this many stays below the peak of a block's MLP."""
_KEY_TENSORS, _LOG_SUMS = (1, 2, 7, 8), 4  # Among the tensors of `cudnn.run`.


class Piece(NamedTuple):
    """Consecutive segments of a call, as a call of their own on some of its rows."""

    call: Call
    query_rows: slice
    key_rows: slice


def run_backward(tensors: list[torch.Tensor], call: Call, scale: float) -> None:
    """As `cudnn.run`.

    Larger pieces are faster. The token cap has room for them where heads share their keys, since the copies
    then take less than they count as.
    """
    group = tensors[0].shape[1] // tensors[1].shape[1]
    if len(pieces := pieces_of(call, min(group, _MOST_KEYS_FOR_A_QUERY))) == 1:
        cudnn.run(tensors, call, scale)
        return
    for piece, query_rows, key_rows in pieces:
        own = [each[key_rows if n in _KEY_TENSORS else query_rows] for n, each in enumerate(tensors)]
        own[_LOG_SUMS] = own[_LOG_SUMS].clone()  # Its rows are too short to keep a slice aligned.
        cudnn.run(own, piece, scale)


@lru_cache(maxsize=8)  # Every layer of a microbatch has the same.
def pieces_of(call: Call, keys_for_a_query: int) -> list[Piece]:
    """Whole samples are never cut. Where heads share their keys, neither are a split sample's two spans."""
    starts, queries = call.key_starts, call.query_starts[-1]
    room = max(queries, 1 << ((keys_for_a_query * queries).bit_length() - 1))
    room = max(room, cudnn.LEAST_TOKEN_BOUND)  # Smaller pieces would take more calls, and no less memory.
    most = max(room, min(keys_for_a_query, 2) * max(stop - start for start, stop in pairwise(starts)))
    cuts = [0]
    for number, keys in enumerate(call.keys):
        if starts[number] + keys - starts[cuts[-1]] > most:
            cuts.append(number)
    return [_piece(call, slice(*each)) for each in pairwise([*cuts, len(call.keys)])]


def _piece(call: Call, segments: slice) -> Piece:
    queries, keys = call.queries[segments], call.keys[segments]
    query_starts, query_rows = _on_their_own(call.query_starts[segments], queries[-1])
    key_starts, key_rows = _on_their_own(call.key_starts[segments], keys[-1])
    own = call._replace(queries=queries, keys=keys, query_starts=query_starts, key_starts=key_starts)
    return Piece(own, query_rows, key_rows)


def _on_their_own(starts: tuple[int, ...], last_length: int) -> tuple[tuple[int, ...], slice]:
    """The rows from the first segment to the end of the last, and where each starts among those."""
    rows = slice(starts[0], starts[-1] + last_length)
    return tuple(start - rows.start for start in (*starts, rows.stop)), rows
