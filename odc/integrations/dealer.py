"""Runs a stock trainer's batches through a `Scheduler`, with the trainer's own loss.

[Note: the library keeps its loss]
The libraries' losses are functions of a few numbers for each token, such as its log-probability. So the model
runs on ODC's microbatches, and the loss on the library's batches:

1. After a microbatch's forward, its per-token outputs are laid out as in the batches that its samples came
   from, with zeros for the samples that it does not hold. The library's loss runs on each such batch. Its
   value means nothing, but its gradient for the samples that are there is the stock one, because a batch's
   loss is a sum over its items, and its divisors depend on masks alone. Backward continues from it.
2. After the step, each rank gets the outputs of its own batches. The library's loss runs on those once more,
   on all ranks together, and logs what it would have logged.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from odc.balance.splitting import LEAST_GAIN
from odc.errors import UsageError, suggest
from odc.integrations.batches import Batch, CannotDeal, pool, runs
from odc.kernels.fused.attention import FusedKernel
from odc.models.calling import Caller, find_network
from odc.models.packing import Packed
from odc.schedule import Microbatch, Scheduler, Step
from odc.schedule.scheduler import try_model
from odc.sharding import Engine, attach
from odc.sharding.unsharded import UnshardedEngine

Outputs = dict[str, torch.Tensor]
"""Per-token results by name. That of a target is at the place of its label."""
Forward = Callable[[nn.Module, Microbatch], Outputs]
"""Runs the model, and returns a value for each target under each name."""
Backward = Callable[[Batch, Outputs], object]
"""Backpropagates a batch's loss into its outputs, and communicates nothing."""

_OF_SCHEDULER = set(inspect.signature(Scheduler).parameters) - {"engine"}
_OF_ATTACH = set(inspect.signature(attach).parameters) - {"model", "reduce", "constant_frozen"}
_LOSS_PRICE = 0.1
"""A call of a library's loss, as a share of a microbatch's overhead. A GPU idles for its few milliseconds."""


def checked_options(options: Mapping[str, Any] | None, name: str) -> dict[str, Any]:
    """`options` are arguments of `Scheduler` and `attach`, which the user has given as `name`."""
    if not isinstance(options, Mapping | None):
        raise UsageError(f"{name}={options!r}: it must be a mapping, as in {{'microbatch_tokens': 16384}}.")
    for key in options or ():
        if key not in (known := _OF_SCHEDULER | _OF_ATTACH):
            raise UsageError(f"{name} has the unknown key {key!r}. {suggest(str(key), known)}")
    if options and options.get("staleness"):
        raise UsageError(f"{name} cannot set staleness, since this trainer steps the optimizer itself.")
    return dict(options or {})


class _DealersScheduler(Scheduler):
    """It takes a model that has been tried already."""

    _warns_of_mean = False  # The libraries' losses allow for it.

    def __init__(self, engine: Engine, caller: Caller, **options: Any) -> None:
        self._caller = caller
        super().__init__(engine, **options)

    def _caller_of(self, engine: Engine) -> Caller:
        return self._caller


class Dealer:
    """Deals the samples of all ranks' batches anew. Every rank makes the same calls.

    Gradients are averaged over ranks, as the stock trainers' are. `dtype` is what the model computes in, if
    it is not sharded.
    """

    def __init__(self, model: nn.Module, options: Mapping[str, Any], dtype: torch.dtype) -> None:
        self.model, self._options, self._dtype = model, options, dtype
        self._warned: set[str] = set()
        self.step: Step | None = None
        """The last step that ran."""

    @cached_property
    def engine(self) -> Engine:
        if not any(isinstance(module, FSDPModule) for module in self.model.modules()):
            return UnshardedEngine(self.model, self._dtype)
        return attach(self.model, **{key: self._options[key] for key in _OF_ATTACH & set(self._options)})

    @cached_property
    def scheduler(self) -> Scheduler:
        options = {key: self._options[key] for key in _OF_SCHEDULER & set(self._options)}
        return _DealersScheduler(self.engine, self._caller, **{"microbatch_tokens": 1} | options)

    @cached_property
    def _caller(self) -> Caller:
        """It outlasts `close`, since the trial is slow. A critic is a transformers model without a head."""
        critics = [each for each in self.model.modules() if "ForTokenClassification" in type(each).__name__]
        return try_model(self.engine, critics[-1] if critics else find_network(self.model))

    @property
    def shares(self) -> dict[str, float]:
        """The last step's metrics."""
        assert self.step is not None
        assert self.step.timeline is not None
        return {"perf/idle": self.step.timeline.idle, "perf/shared": self.step.shared}

    def close(self, error: BaseException | None = None) -> None:
        """Release the engine's memory. A later step attaches again."""
        try:
            if engine := vars(self).pop("engine", None):
                engine.__exit__(None, error, None)
        finally:  # Only now, since the scheduler has a window too, and peers map it until they have closed.
            vars(self).pop("scheduler", None)
            self.step = None

    def agree(self, take_apart: Callable[[], list[Batch]]) -> list[Batch]:
        """This rank's batches. If any rank's cannot be dealt, or are refused, every rank raises."""
        batches, problem, model = [], None, self.scheduler.capabilities
        try:
            batches = take_apart()
            if not model.packs and any(len(set(each.items)) < len(each.items) for each in batches):
                raise CannotDeal(f"the loss needs several samples at once, but {model.whole_because}")
        except (CannotDeal, UsageError) as error:
            problem = [isinstance(error, UsageError), str(error)]
        if problems := list(filter(None, self.engine.group.exchange(problem))):
            is_refused, reason = max(problems)
            raise (UsageError if is_refused else CannotDeal)(reason)
        return batches

    def warn_undealt(self, reason: str, rank: int) -> None:
        if rank == 0 and reason not in self._warned:
            self._warned.add(reason)
            logging.getLogger("odc").warning(f"Batches run as they were read, with no balancing: {reason}.")

    def run(self, own: Sequence[Batch], forward: Forward, backward: Backward | None = None) -> list[Outputs]:
        """Run one step over all ranks' batches, and return the outputs of this rank's, in their shapes."""
        group = self.engine.group
        by_rank = pool(own, group)
        work, self.step = self._plan([batch for batches in by_rank for batch in batches], bool(backward))
        with nullcontext() if backward else self._without_gradients(), self.step:
            for microbatch in self.step:
                samples = [tokens for item in microbatch.items for tokens in work.read(item)]
                _use_fused_attention(microbatch.pack(samples))
                outputs = forward(self.model, microbatch)
                whole = {name: microbatch.whole_samples(values) for name, values in outputs.items()}
                work.record(microbatch, whole)
                if backward:
                    work.backpropagate(microbatch, whole, backward)
        if group.size > 1:
            names = sorted({name for each in group.exchange(list(work.results)) for name in each})
            totals = group.total(torch.stack([work.results_of(name) for name in names]))
            work.results = dict(zip(names, totals, strict=True))
        first = sum(map(len, by_rank[: group.rank]))
        return [work.outputs_of(first + number) for number in range(len(own))]

    def _plan(self, batches: list[Batch], runs_loss: bool) -> tuple["_Work", Step]:
        """A microbatch runs the loss of each batch that it has samples of.

        So batches are dealt whole unless taking them apart gains more than those further calls cost.
        """
        scheduler, group = self.scheduler, self.engine.group
        if "microbatch_tokens" not in self._options:
            largest = max(batch.capacity for batch in batches)
            scheduler.microbatch_tokens = max(scheduler.microbatch_tokens, largest)
        work = _Work(batches, group.device)
        step = work.plan(scheduler)
        can_join = scheduler.capabilities.packs and len(work.items) > len(batches)
        if not (runs_loss and can_join and (calls := work.loss_calls(step)) > len(batches)):
            return work, step
        joined = _Work([replace(each, items=np.zeros_like(each.items)) for each in batches], group.device)
        whole = joined.plan(scheduler)
        spared = (calls - joined.loss_calls(whole)) / group.size * _LOSS_PRICE * scheduler.cost.overhead
        is_quick = whole.predicted.duration <= step.predicted.duration * (1 + LEAST_GAIN) + spared
        return (joined, whole) if whole.trees and is_quick else (work, step)  # A refused step has no trees.

    @contextmanager
    def _without_gradients(self) -> Iterator[None]:
        """Switching to a reference adapter unfreezes its weights, for which the engine has no sums."""
        parameters = [each.sharded for unit in self.engine.units for each in unit.parameters]
        trainable = [each.requires_grad_(False) for each in parameters if each.requires_grad]
        try:
            with torch.no_grad():
                yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_()


def _use_fused_attention(packed: Packed) -> None:
    """The stock trainers' attention runs on cuDNN where that is the faster kernel, and so must ODC's."""
    plain = copy.copy(packed)
    packed.attention = lambda kernel, *tensors: plain.attend(FusedKernel(**vars(kernel)), *tensors)
    packed.recurrence = plain.recur


class _Work:
    """One step's batches as items for the scheduler, and the outputs that this rank has computed for them."""

    def __init__(self, batches: list[Batch], device: torch.device) -> None:
        self.batches, self._device = batches, device
        self.items = [
            [(number, sample) for sample in np.flatnonzero(batch.items == item).tolist()]
            for number, batch in enumerate(batches)
            for item in np.unique(batch.items)
        ]
        self._starts = np.cumsum([0, *(len(batch.input_ids) for batch in batches)])
        self.results: Outputs = {}
        """A value for each token of all batches."""

    def read(self, item: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.batches[number].tokens(sample) for number, sample in self.items[item]]

    def plan(self, scheduler: Scheduler) -> Step:
        lengths = [[len(ids) for ids, _ in self.read(item)] for item in range(len(self.items))]
        return scheduler.step_of_lengths(list(map(sum, lengths)), lengths, read=self.read)

    def loss_calls(self, step: Step) -> int:
        """How often `backpropagate` will run a batch's loss, over all ranks."""
        solo = (trees for rank in step.plan.solo for trees in rank)
        shared = (each.samples_of(rank) for each in step.plan.shared for rank in each.parts)
        items = (
            [self.items[item] for tree in trees for item in step.trees[tree]] for trees in (*solo, *shared)
        )
        return sum(len({number for item in each for number, _ in item}) for each in items)

    def results_of(self, name: str) -> torch.Tensor:
        if name not in self.results:
            self.results[name] = torch.zeros(int(self._starts[-1]), device=self._device)
        return self.results[name]

    def outputs_of(self, number: int) -> Outputs:
        batch, own = self.batches[number], slice(*self._starts[number : number + 2])
        values = {name: each[own].to(self._device) for name, each in self.results.items()}
        return batch.pad(list(range(len(batch.lengths))), values, self._device)

    def record(self, microbatch: Microbatch, whole: Outputs) -> None:
        """Of the ranks that share a sample, one records it, so that the results add up over ranks."""
        held, lengths = self._held(microbatch)
        elsewhere = np.array(microbatch.packed.counted_elsewhere or [False] * len(held), bool)
        starts = np.array([self._starts[n] + self.batches[n].offsets[sample] for n, sample in held], int)
        source = runs((lengths.cumsum() - lengths)[~elsewhere], lengths[~elsewhere], self._device)
        places = runs(starts[~elsewhere], lengths[~elsewhere], self._device)
        for name, values in whole.items():
            self.results_of(name)[places] = values.detach()[source]

    def backpropagate(self, microbatch: Microbatch, whole: Outputs, backward: Backward) -> None:
        """See [Note: the library keeps its loss]."""
        held, lengths = self._held(microbatch)
        leaves = {name: each.detach().requires_grad_(each.requires_grad) for name, each in whole.items()}
        for number in np.unique(held[:, 0]):
            batch, is_from = self.batches[number], held[:, 0] == number
            source = runs((lengths.cumsum() - lengths)[is_from], lengths[is_from], self._device)
            values = {name: leaf.index_select(0, source) for name, leaf in leaves.items()}
            backward(batch, batch.pad(held[is_from, 1].tolist(), values, self._device))
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        if not gradients:  # In lockstep, a microbatch may be empty and must still run its backward.
            gradients = {name: torch.zeros_like(leaf) for name, leaf in leaves.items() if leaf.requires_grad}
        torch.autograd.backward([whole[name] for name in gradients], list(gradients.values()))

    def _held(self, microbatch: Microbatch) -> tuple[np.ndarray, np.ndarray]:
        """The batch and the number in it of each of the microbatch's samples, and their lengths."""
        held = np.array([each for item in microbatch.items for each in self.items[item]], int).reshape(-1, 2)
        return held, np.array([self.batches[number].lengths[sample] for number, sample in held], int)
