"""One pass over an objective's batch, on the scheduler."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from odc.comm import Group
from odc.models import LanguageModel
from odc.objectives import Batch
from odc.schedule import Scheduler, Step
from odc.training.determinism import Seeds
from odc.training.optim import local_gradients, squared_norm


class Totals(NamedTuple):
    """What a pass came to over all ranks. Every rank has the same."""

    terms: dict[str, np.ndarray]
    """Each term's value for each item, in the batch's order, wherever it ran."""
    gradient_norm: float
    peak_bytes: int
    """The most GPU memory that PyTorch has allocated on any rank so far."""


class Passes:
    """Runs batches through a model. `run` is collective."""

    def __init__(self, model: LanguageModel, scheduler: Scheduler, group: Group, seeds: Seeds) -> None:
        self._model, self._scheduler, self._group, self._seeds = model, scheduler, group, seeds

    def plan(self, batch: Batch) -> Step:
        return self._scheduler.step_of_lengths(batch.lengths, batch.sample_lengths)

    def run(
        self, batch: Batch, step: Step, *, backward: bool, meanwhile: Callable[[], object] | None = None
    ) -> Totals:
        """With `backward`, adds the gradient of the batch's loss to `.grad`.

        `meanwhile` runs when the host has nothing left to do but wait for its GPU or for its peers.
        """
        items: list[int] = []
        terms = []
        with step, torch.set_grad_enabled(backward):
            for microbatch in step:
                with self._seeds.microbatch((microbatch.items, microbatch.owner)):
                    values = batch.terms(self._model, microbatch.items, microbatch.pack)
                    if backward:
                        (values["loss"].sum() / (batch.denominators["loss"] or 1)).backward()
                items += microbatch.items
                terms.append(torch.stack([values[name].detach() for name in batch.denominators], dim=1))
            if meanwhile:
                meanwhile()
        return self._add_up(batch, items, torch.cat(terms).tolist() if terms else [], backward)

    def _add_up(self, batch: Batch, items: list[int], terms: list[list[float]], backward: bool) -> Totals:
        norm = squared_norm(local_gradients(self._model)) if backward else 0.0
        peak = torch.cuda.max_memory_allocated() if self._group.device.type == "cuda" else 0
        all_items, all_terms, norms, peaks = zip(
            *self._group.exchange([items, terms, norm, peak]), strict=True
        )
        totals = np.zeros((len(batch.lengths), len(batch.denominators)))
        # A split sample has a row from each of its ranks.
        np.add.at(
            totals, [item for each in all_items for item in each], [row for each in all_terms for row in each]
        )
        return Totals(dict(zip(batch.denominators, totals.T, strict=True)), sum(norms) ** 0.5, max(peaks))
