"""The hooks that FSDP2 calls in place of its collectives, and the gradients of one unit."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, cycle, groupby
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from odc.errors import UsageError
from odc.sharding.fsdp2 import Unit, check_layout
from odc.sharding.policy import Store, UnitSize


class _Hook:
    """A function of (output, input), in the shape of FSDP2's AllGather and ReduceScatter."""

    def __init__(self, function: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        self._function = function

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        self._function(output_tensor, input_tensor)


class _ReduceHook(_Hook):
    """FSDP2 allocates the input, and then the output, which ODC never writes.

    That is made in `final_dtype`, or FSDP2 would spend a kernel on casting it.
    """

    def __init__(
        self, function: Callable[[torch.Tensor, torch.Tensor], None], final_dtype: torch.dtype
    ) -> None:
        super().__init__(function)
        self._dtypes = cycle([None, final_dtype])

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return super().allocate(size, dtype=next(self._dtypes) or dtype, device=device)


def measure(unit: Unit) -> UnitSize:
    """It also has FSDP2 hand over this rank's shard as a gather needs it, to check the layout."""
    unit.reshard()
    hook = _Hook(lambda _, shard: check_layout(unit, shard))
    with unit.communicating(hook, hook):
        try:
            unit.module.unshard()
        finally:
            unit.module.reshard()
    return UnitSize(
        shard_bytes=sum(parameter.gathered_nbytes() for parameter in unit.parameters),
        gradient_numel=sum(p.padded_numel for p in unit.parameters if p.sharded.requires_grad),
    )


class HookedUnit:
    """Connects one unit to the store. `check` runs before each gather, and may raise."""

    def __init__(
        self, unit: Unit, index: int, store: Store, check: Callable[[], None], bytes_moved: Counter[str]
    ) -> None:
        self._unit, self._index, self._store, self._check = unit, index, store, check
        self._bytes_moved = bytes_moved
        self._trainable = [p for p in unit.parameters if p.sharded.requires_grad]
        self._frozen = [p for p in unit.parameters if not p.sharded.requires_grad]
        runs = groupby(unit.parameters, lambda p: (p.gathered_dtype, p in self._frozen))
        self._runs = [(kind, list(run)) for kind, run in runs]
        """Neighbouring parameters that one cast publishes."""
        self._starts = [0, *accumulate(p.padded_numel for p in self._trainable)]
        self._sums = store.gradient(index)
        padded = self._sums.split([p.padded_numel for p in self._trainable]) if self._trainable else ()
        self._views = [p.local_view(sums) for p, sums in zip(self._trainable, padded, strict=True)]
        # Which parameters the next reduce buffer will hold: FSDP2 does not say.
        self._unreduced = [False] * len(self._trainable)
        self.has_gradient = [False] * len(self._trainable)
        """Whether this rank has contributed to each trainable parameter, or it came with a `.grad`."""
        self.last_backward_synced = False
        """Whether gradient sync was on when this rank last computed a gradient of the unit in this step."""
        self._is_working = False
        self._begun: torch.cuda.Event | None = None
        self._reduce_stream: torch.cuda.Stream | None = None

    @torch.no_grad()
    def publish(self, frozen_too: bool) -> None:
        for parameter in self._frozen:
            if parameter.sharded.requires_grad:
                raise UsageError(f"{parameter.name} was frozen at attach. Close the engine and attach again.")
        offset = 0
        for (dtype, is_frozen), parameters in self._runs:
            numels = [parameter.padded_numel for parameter in parameters]
            if frozen_too or not is_frozen:
                cast = torch.empty(sum(numels), dtype=dtype, device=self._unit.device)
                torch._foreach_copy_(cast.split(numels), [parameter.padded_shard for parameter in parameters])
                self._store.publish(self._index, cast, offset)
            offset += sum(numels) * dtype.itemsize

    @torch.no_grad()
    def take_gradients(self) -> None:
        """Start the sums from each `.grad`, and clear it: FSDP2's `+=` on it would race with peers."""
        gradients = [parameter.sharded.grad for parameter in self._trainable]
        self.has_gradient = [gradient is not None for gradient in gradients]
        if not any(self.has_gradient):
            self._sums.zero_()
            return
        for parameter, gradient, view in zip(self._trainable, gradients, self._views, strict=True):
            if gradient is None:
                view.zero_()
            else:
                assert isinstance(gradient, DTensor)
                if gradient.to_local().data_ptr() != view.data_ptr():
                    view.copy_(gradient.to_local())
                parameter.sharded.grad = None

    def give_gradients(self, anywhere: Iterator[bool]) -> None:
        """Point `.grad` at the settled sums, for each parameter that has a gradient on any rank."""
        for parameter, view in zip(self._trainable, self._views, strict=True):
            if next(anywhere):
                parameter.sharded.grad = parameter.as_gradient(view.to(parameter.sharded.dtype))

    def drop_gradients(self) -> None:
        for parameter in self._trainable:
            parameter.sharded.grad = None

    def watching(self) -> ExitStack:
        """Inside, it is noted which parameters get a gradient. That changes nothing between steps."""
        hooks = ExitStack()
        for position, parameter in enumerate(self._trainable):
            note = partial(self._note_gradient, position)
            hooks.enter_context(parameter.unsharded.register_post_accumulate_grad_hook(note))
            hooks.enter_context(parameter.sharded.register_hook(partial(self._refuse_direct, parameter.name)))
        return hooks

    @contextmanager
    def working(self, begun: torch.cuda.Event | None) -> Iterator[None]:
        """Inside, the unit communicates through the store. On a GPU, `begun` follows `Store.begin`."""
        self._begun, self.last_backward_synced = begun, False
        self._unreduced = [parameter.has_unreduced_gradient for parameter in self._trainable]
        reduce = _ReduceHook(self._reduce, (self._trainable or self._frozen)[0].sharded.dtype)
        with self._unit.communicating(_Hook(self._gather), reduce), ExitStack() as hooks:
            for parameter in self._trainable:
                if parameter.sharded.requires_grad:
                    hooks.enter_context(parameter.sharded.register_post_accumulate_grad_hook(_drop_gradient))
            self._is_working = True
            hooks.callback(setattr, self, "_is_working", False)
            yield
        if self._reduce_stream is not None:
            torch.cuda.current_stream().wait_stream(self._reduce_stream)

    def _note_gradient(self, position: int, unsharded: torch.Tensor) -> None:
        if unsharded.grad is not None:
            self._unreduced[position] = True
            self.last_backward_synced = self._unit.syncs_gradients

    def _refuse_direct(self, name: str, gradient: torch.Tensor) -> None:
        """Autograd calls this, and FSDP2's reduce does not. `_drop_gradient` cannot tell the two apart."""
        if self._is_working:
            raise UsageError(
                f"The loss reads the shards of {name} directly, as through full_tensor(), and that gradient "
                "would be lost. Backpropagate that term outside the step, or use transport='collective'."
            )

    def _gather(self, out: torch.Tensor, own: torch.Tensor) -> None:
        self._check()
        self._bytes_moved["weight"] += out.nbytes - own.nbytes
        if self._begun is not None:
            # After `set_post_optim_event`, FSDP2's gather stream would not wait.
            self._begun.wait(torch.cuda.current_stream(self._unit.device))
        self._store.gather(self._index, out)

    def _reduce(self, out: torch.Tensor, gradients: torch.Tensor) -> None:
        rows = gradients.view(self._unit.process_group.size(), len(out))
        scale = self._unit.gradient_scale(gradients.dtype)
        self._bytes_moved["gradient"] += gradients.nbytes - len(out) * gradients.itemsize
        column = 0
        for start, stop in self._spans(len(out)):
            self._store.accumulate(self._index, rows[:, column : column + stop - start], start, scale)
            column += stop - start
        if gradients.is_cuda:
            self._reduce_stream = torch.cuda.current_stream(self._unit.device)

    def _spans(self, numel: int) -> list[tuple[int, int]]:
        """Where the columns of a reduce buffer of `numel` belong in the sums, as few runs as possible."""
        held, self._unreduced = self._unreduced, [False] * len(self._trainable)
        if numel == self._starts[-1] and all(held):
            self.has_gradient = held
            return [(0, numel)]
        if self._numel(held) != numel:
            # `set_reduce_scatter_unused_params` fills in zeros for the others.
            held = [p.sharded.requires_grad or was for p, was in zip(self._trainable, held, strict=True)]
        if self._numel(held) != numel:
            raise UsageError(
                f"The gradients of {self._unit.name} were changed inside `step()` by something other than "
                "backward. Clear, clip and freeze between steps."
            )
        spans: list[tuple[int, int]] = []
        for position in (position for position, is_held in enumerate(held) if is_held):
            self.has_gradient[position] = True
            start, stop = self._starts[position : position + 2]
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((start, stop))
        return spans

    def _numel(self, held: list[bool]) -> int:
        return sum(p.padded_numel for p, is_held in zip(self._trainable, held, strict=True) if is_held)


def _drop_gradient(sharded: torch.Tensor) -> None:
    sharded.grad = None  # FSDP2's view of the reduce hook's unwritten output.
