"""Atomic addition into fp32 or int64 GPU memory, this rank's or a peer's."""

from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl

from odc.comm.cuda.driver import current_stream
from odc.comm.group import Group
from odc.errors import UsageError

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_INTEGER_SOURCES = _DTYPES | {torch.int64: tl.int64}
_BLOCK = 4096
_VECTOR_ATOMICS = (9, 0)


# Addresses are passed as plain integers, so that there are few variants and `Adder` can build them all.
@triton.jit(do_not_specialize=["target", "source", "count"])
def _add(
    target: tl.int64,
    source: tl.int64,
    count: tl.int64,
    scale: tl.float32,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sums = target.to(tl.pointer_type(tl.float32))
    values = source.to(tl.pointer_type(DTYPE))
    if ALIGNED:
        sums = tl.multiple_of(sums, 16)
        values = tl.multiple_of(values, 16)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    # A mask would keep whole blocks from using 16-byte accesses.
    if start + BLOCK <= count:
        whole = tl.load(values + index).to(tl.float32) * scale
        tl.atomic_add(sums + index, whole, sem="relaxed", scope="sys")
    else:
        rest = tl.load(values + index, mask=index < count).to(tl.float32) * scale
        tl.atomic_add(sums + index, rest, mask=index < count, sem="relaxed", scope="sys")


@triton.jit(do_not_specialize=["target", "source", "count"])
def _add_integers(
    target: tl.int64,
    source: tl.int64,
    count: tl.int64,
    scale: tl.float32,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source.to(tl.pointer_type(DTYPE)) + index, mask=index < count)
    if values.dtype.is_floating():
        values = (values.to(tl.float32) * scale).to(tl.int64)
    sums = target.to(tl.pointer_type(tl.int64))
    tl.atomic_add(sums + index, values, mask=index < count, sem="relaxed", scope="sys")


class Adder:
    """Compiles and loads every variant at once, so that none is built by two threads in mid-step."""

    def __init__(self, device: torch.device) -> None:
        self._nowhere = nowhere = torch.zeros(1, device=device).data_ptr()
        # The aligned variant gives each thread four numbers in a row. A GPU without vector atomics would add
        # them one by one, so that a warp's addresses were strided. The other variant's are consecutive.
        self._has_vectors = torch.cuda.get_device_capability(device) >= _VECTOR_ATOMICS
        self._variants = {
            (dtype, aligned): _add[(1,)](nowhere, nowhere, 0, 1.0, element, aligned, _BLOCK, num_warps=8)
            for dtype, element in _DTYPES.items()
            for aligned in {False, self._has_vectors}
        }

    def __call__(self, target: int, values: torch.Tensor, scale: float) -> None:
        """Add `scale * values` to the fp32 numbers at the address `target`, on the current stream."""
        aligned = self._has_vectors and target % 16 == 0 and values.data_ptr() % 16 == 0
        _launch(self._variants.get((values.dtype, aligned)), target, values, scale, aligned)

    def add_integers(self, target: int, values: torch.Tensor, scale: float) -> None:
        """The same for int64 numbers. The first call builds the kernels, even if it has no values."""
        _launch(self._integer_variants.get(values.dtype), target, values, scale)

    @cached_property
    def _integer_variants(self) -> dict[torch.dtype, Any]:
        return {
            dtype: _add_integers[(1,)](self._nowhere, self._nowhere, 0, 1.0, element, _BLOCK, num_warps=8)
            for dtype, element in _INTEGER_SOURCES.items()
        }


def build_adder(group: Group) -> Adder:
    """Collective. If any rank cannot compile the kernels, every rank raises UsageError."""
    with group.together():
        try:
            return Adder(group.device)
        except Exception as error:  # Triton and its compilers fail with errors of many classes.
            raise UsageError(
                f"Rank {group.members[group.rank]} cannot build the kernel that adds up gradients: "
                f"{type(error).__name__}: {str(error)[:200].rstrip('.')}. Triton needs a C compiler and "
                "Python's headers (on Ubuntu, gcc and python3-dev). Install them, or use the transport "
                "'collective', which is stock FSDP2."
            ) from error


def _launch(compiled: Any, target: int, values: torch.Tensor, scale: float, *options: bool) -> None:
    """Takes the compiled kernel, since looking it up by its arguments takes longer than launching it."""
    if compiled is None:
        raise UsageError(f"Cannot accumulate {values.dtype} on a GPU: use fp32, bf16 or fp16.")
    if count := values.numel():
        arguments = target, values.data_ptr(), count, float(scale), _INTEGER_SOURCES[values.dtype], *options
        compiled[-(-count // _BLOCK), 1, 1](*arguments, _BLOCK, stream=current_stream())
