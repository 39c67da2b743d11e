"""Has cuBLAS load its kernels for a model's matrix products at every number of tokens, without running them.

cuBLAS chooses among hundreds of kernels by the exact shape, so a run would go on meeting new ones for long.
Running so many sizes is slow for a large model. Capturing them in a CUDA graph, which is then dropped,
makes the same choices and loads the same kernels.
"""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch

from odc.torch_private import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)
BATCHED_PRODUCTS = (torch.ops.aten.bmm,)
_SPACING = 128  # Each size is smaller than the last by at most one part in this.
# Up to about here, some kernels serve only a narrow band of sizes. Tiles come in multiples of 8 rows.
_DENSE_ROWS, _DENSE_STEP = 8192, 7
_EXACT_ROWS = 16  # There, some others serve a single size, which their tiles divide exactly.


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    """Its dimensions as they lie in memory, the outermost first."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        return cls(tuple(tensor.shape), tensor.dtype, tuple(order))

    def resized(self, old: int, new: int) -> "Operand":
        return self._replace(shape=tuple(new if side == old else side for side in self.shape))

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        stored = memory[: prod(self.shape)].view([self.shape[dim] for dim in self.order])
        return stored.movedim(tuple(range(stored.ndim)), self.order)


class Product(NamedTuple):
    """A call, with an `Operand` in place of each tensor. One with `out` is repeated without it."""

    operator: Callable[..., Any]
    arguments: tuple[Any, ...]
    rows: int
    """The side that follows the number of tokens."""

    def at_any_size(self, most: int, device: torch.device) -> Callable[[int], object]:
        """A function that makes the call for up to `most` rows, on memory of any content."""
        memory = {
            place: torch.empty(prod(each.resized(self.rows, most).shape), dtype=each.dtype, device=device)
            for place, each in enumerate(self.arguments)
            if isinstance(each, Operand)
        }

        def call(rows: int) -> object:
            arguments = list(self.arguments)
            for place, flat in memory.items():
                arguments[place] = arguments[place].resized(self.rows, rows).within(flat)
            return self.operator(*arguments)

        return call


class ProductTracer(TorchDispatchMode):
    """Inside, `products` collects each distinct product that has a side among `marks`."""

    def __init__(self, *marks: int, operators: tuple[Any, ...] = _PRODUCTS) -> None:
        super().__init__()
        self._marks, self._operators = marks, operators
        self.products: dict[Product, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in self._operators:
            sides = {side for each in args if torch.is_tensor(each) for side in each.shape}
            arguments = tuple(Operand.of(each) if torch.is_tensor(each) else each for each in args)
            for rows in sides.intersection(self._marks):
                self.products[Product(func.overloadpacket, arguments, rows)] = None
        return func(*args, **kwargs or {})


def sizes_up_to(most: int) -> list[int]:
    """Largest first, so that the allocator reuses its blocks."""
    sizes = set(range(_EXACT_ROWS, min(most, _DENSE_ROWS) + 1, _EXACT_ROWS))
    while most > 0:
        sizes.add(most)
        step = max(1, most // _SPACING)
        most -= step if most > _DENSE_ROWS else min(step, _DENSE_STEP)
    return sorted(sizes, reverse=True)


@cache  # Kernels stay loaded for the life of the process.
def load(product: Product, most_rows: int, device: torch.device) -> None:
    call = product.at_any_size(most_rows, device)
    # The call's memory may still be in use by work on the current stream, and `addmm_` writes to it.
    _stream(device).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_stream(device)):
        # cuBLAS keeps a workspace for each stream, which must not come from the graph's pool.
        call(min(most_rows, product.rows))
    graph = torch.cuda.CUDAGraph(keep_graph=True)  # Otherwise it is made ready to run, which is slow.
    with torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="relaxed"):
        for rows in sizes_up_to(most_rows):
            call(rows)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
