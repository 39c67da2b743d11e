"""One pass over a planned batch: each rank runs its microbatches, then all learn what happened."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from odc.balance import ClaimGuide, Microbatch
from odc.models import LanguageModel, pack
from odc.objectives.base import Packer
from odc.sharding import Engine
from odc.training.determinism import Seeds
from odc.training.optim import local_gradients, squared_norm
from odc.training.outcome import Outcome, Ran, Report
from odc.training.pacing import follow_gpu
from odc.training.planner import Planned
from odc.training.splitting import Splitter
from odc.training.stopwatch import Stopwatch
from odc.training.world import World


class Runner:
    def __init__(
        self,
        model: LanguageModel,
        engine: Engine,
        world: World,
        steal: bool,
        splitter: Splitter | None,
        seeds: Seeds,
    ) -> None:
        self._seeds = seeds
        self._model, self._engine, self._group, self._splitter = model, engine, world.group, splitter
        self._claims = engine.connection.counters(1) if steal and engine.connection else None
        if self._claims and world.device.type == "cuda":
            follow_gpu(model.units())
        self._stopwatch = Stopwatch(world.device)
        if engine.lockstep:
            self._stopwatch.leave_out_collectives(model, model.units())

    def run(
        self, planned: Planned, *, backward: bool, meanwhile: Callable[[], object] | None = None
    ) -> Outcome:
        """Collective. With `backward`, adds the gradient of the batch's loss to `.grad`.

        `meanwhile` runs when the host has nothing left to do but wait for its GPU or for its peers.
        """
        batch, digest, done, terms = planned.batch, planned.digest, [], []
        self._reset_claims()
        if self._splitter:
            self._splitter.announce(digest)
        with self._engine.step(), torch.set_grad_enabled(backward):
            self._stopwatch.reset()
            for items, owner, packer in self._work(planned):
                with self._stopwatch.stretch(), self._seeds.microbatch((items, owner)):
                    values = batch.terms(self._model, items, packer)
                    if backward:
                        (values["loss"].sum() / (batch.denominators["loss"] or 1)).backward()
                done.append((items, owner))
                terms.append(torch.stack([values[name].detach() for name in batch.denominators], dim=1))
            if meanwhile:
                meanwhile()
        report = Report(
            plan_digest=digest,
            ran=[Ran(*work, *times) for work, times in zip(done, self._stopwatch.read(), strict=True)],
            terms=torch.cat(terms).tolist() if terms else [],
            squared_norm=squared_norm(local_gradients(self._model)) if backward else 0.0,
            peak_bytes=self._peak_bytes(),
        )
        return Outcome.of(planned, [Report(*each) for each in self._group.exchange(report)])

    def _work(self, planned: Planned) -> Iterator[tuple[Microbatch, int, Packer]]:
        """What this rank runs, each with the rank that the plan gave it to."""
        rank, whole = self._group.rank, partial(pack, device=self._group.device)
        for split in planned.plan.splits:
            if rank in split.ranks:
                assert self._splitter is not None
                yield (split.sample,), rank, partial(self._splitter.pack, split)
        if self._claims is None:
            yield from ((items, rank, whole) for items in planned.plan.ranks[rank])
        else:
            yield from ((items, owner, whole) for items, owner in self._claimed(planned))

    def _claimed(self, planned: Planned) -> Iterator[tuple[Microbatch, int]]:
        plan, claims, guide = planned.plan, self._claims, ClaimGuide(planned.plan, planned.workload)
        assert claims is not None
        while True:
            counts = [claims.fetch_add(rank, 0, 0) for rank in range(self._group.size)]
            if (owner := guide.next_owner(self._group.rank, counts)) is None:
                return
            if (number := claims.fetch_add(owner, 0, 1)) < len(plan.ranks[owner]):
                yield plan.ranks[owner][number], owner

    def _reset_claims(self) -> None:
        """Between steps, when no peer is claiming."""
        if self._claims:
            rank = self._group.rank
            self._claims.fetch_add(rank, 0, -self._claims.fetch_add(rank, 0, 0))

    def _peak_bytes(self) -> int:
        if self._group.device.type != "cuda":
            return 0
        connection = self._engine.connection
        return torch.cuda.max_memory_allocated() + (connection.window_bytes if connection else 0)
