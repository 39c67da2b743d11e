"""One pass over an objective's batch, on the scheduler."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.profiler import record_function

from odc.comm import Connection, Group
from odc.kernels.transfer import fetch
from odc.models import LanguageModel
from odc.models.fp8 import fp8_layers
from odc.objectives import Batch
from odc.schedule import Scheduler, Step
from odc.schedule.stopwatch import WeightTimer
from odc.sharding import Engine
from odc.sharding.staleness import StaleEngine
from odc.training.determinism import Seeds
from odc.training.gathered_weights import GatheredWeights
from odc.training.router_loss import RouterTerms, router_metrics


class Terms(NamedTuple):
    """What this rank's microbatches have computed, or will have."""

    items: list[int]
    rows: Callable[[], torch.Tensor]
    """Waits for a row of terms for each of `items`."""
    hits: Callable[[], torch.Tensor] | None
    """If it was asked for, it waits for whether each target was the model's likeliest token."""
    timer: WeightTimer | None
    bytes_moved: Mapping[str, int]
    routers: Callable[[], list[Any]]


class Totals(NamedTuple):
    """What a pass came to over all ranks. Every rank has the same."""

    terms: dict[str, np.ndarray]
    """Each term's value for each item, in the batch's order, wherever it ran."""
    peak_bytes: int
    """The most GPU memory that PyTorch has allocated on any rank so far."""
    counts: Counter[str]
    """Sums over the ranks: `targets`, the `hits` among them, and the bytes of each kind that moved."""
    weight_waits: tuple[float, ...]
    """Each rank's seconds in ODC's gathers and reduces, if they were timed."""
    router_metrics: dict[str, float]


class Passes:
    """Runs batches through a model."""

    def __init__(
        self,
        model: LanguageModel,
        engine: Engine,
        scheduler: Scheduler,
        ranks: Connection | Group | StaleEngine,
        seeds: Seeds,
        reads_samples: bool,
        router_loss: float = 0.0,
        weights: GatheredWeights | None = None,
    ) -> None:
        """With `reads_samples`, the scheduler may ask batches for their `samples`."""
        self._reads_samples, self._engine = reads_samples, engine
        self._router_loss, self._weights = router_loss, weights
        self._keeping_casts = [layer for layer in fp8_layers(model) if layer.replaces_weight]
        self._model, self._scheduler, self._ranks, self._seeds = model, scheduler, ranks, seeds

    def plan(self, batch: Batch) -> Step:
        """A step that `add_up` waits for."""
        read = batch.samples if self._reads_samples else None
        return self._scheduler.step_of_lengths(batch.lengths, batch.sample_lengths, read=read, wait=False)

    def forward(self, batch: Batch, *, detailed: bool = False) -> Totals:
        """A whole pass without gradients. Collective."""
        step = self.plan(batch)
        return self.add_up(batch, step, self.queue(batch, step, backward=False, detailed=detailed))

    def queue(self, batch: Batch, step: Step, *, backward: bool, detailed: bool = False) -> Terms:
        """Run `step` on this rank. Collective. With `backward`, the loss's gradient is added up.

        With `detailed`, it also measures what is not free: token accuracy, and the waits for weights.
        """
        items: list[int] = []
        rows, before, routers = [], self._bytes_moved(), RouterTerms(self._model, self._router_loss, batch)
        weights = self._weights if backward else None
        with (
            weights.kept_if_there_is_room(step, batch.lengths) if weights else nullcontext(),
            self._measuring(detailed, backward) as (hits, timer),
            _entered(step),
        ):
            for microbatch in step:
                with (
                    torch.set_grad_enabled(backward),
                    self._seeds.microbatch((microbatch.items, microbatch.owner)),
                    timer.microbatch() if timer else nullcontext(),
                ):
                    with record_function("odc::forward"):
                        routers.watch()
                        values = batch.terms(self._model, microbatch.items, microbatch.pack)
                    if backward:
                        with record_function("odc::backward"):
                            loss = values["loss"].sum() / (batch.denominators["loss"] or 1)
                            routers.added_to(loss, microbatch.items).backward()
                items += microbatch.items
                rows.append(torch.stack([values[name].detach() for name in batch.denominators], dim=1))
            fetched = fetch(torch.cat(rows) if rows else torch.empty(0))
        for layer in self._keeping_casts:
            layer.drop_casts()
        fetch_hits = fetch(torch.cat(hits)) if hits else None
        return Terms(items, fetched, fetch_hits, timer, self._bytes_moved() - before, routers.fetch())

    def add_up(self, batch: Batch, step: Step, terms: Terms, peak_bytes: int = 0) -> Totals:
        """Collective, once the step is queued. It waits for the GPU."""
        step.wait()
        counts, waited = dict(terms.bytes_moved), terms.timer.read() if terms.timer else 0.0
        if terms.hits:
            counts |= {"hits": int(terms.hits().sum()), "targets": len(terms.hits())}
        own = [terms.items, terms.rows().tolist(), peak_bytes, counts, waited, terms.routers()]
        all_items, all_rows, peaks, all_counts, waits, routers = zip(*self._ranks.exchange(own), strict=True)
        totals = np.zeros((len(batch.lengths), len(batch.denominators)))
        # A split sample has a row from each of its ranks.
        np.add.at(
            totals, [item for each in all_items for item in each], [row for each in all_rows for row in each]
        )
        summed: Counter[str] = Counter()
        for each in all_counts:
            summed.update(each)
        by_name = dict(zip(batch.denominators, totals.T, strict=True))
        return Totals(by_name, max(peaks), summed, waits, router_metrics(routers))

    @contextmanager
    def _measuring(
        self, detailed: bool, backward: bool
    ) -> Iterator[tuple[list[torch.Tensor] | None, WeightTimer | None]]:
        model, connection = self._model, self._engine.connection
        # In lockstep, the scheduler times the gathers and reduces itself.
        is_timed = detailed and backward and not self._engine.lockstep
        timer = WeightTimer(connection.group.device) if connection and is_timed else None
        model.hits = [] if detailed else None
        try:
            with timer.hooks([model, *model.units()]) if timer else nullcontext():
                yield model.hits, timer
        finally:
            model.hits = None

    def _bytes_moved(self) -> Counter[str]:
        return Counter(connection.bytes_moved if (connection := self._engine.connection) else ())


@contextmanager
def _entered(step: Step) -> Iterator[None]:
    """`with step`, whose beginning and end have names in a profile."""
    with ExitStack() as stack:
        with record_function("odc::publish"):
            stack.enter_context(step)
        yield
        with record_function("odc::settle"):
            stack.close()
