"""Runs a plan on this rank: hands out its microbatches, times them, and sees that the loop runs each."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from odc.balance import Plan, Workload
from odc.comm import Connection, Group
from odc.errors import UsageError
from odc.models.calling import Caller
from odc.models.packing import pack
from odc.schedule.exchange import KeyExchange
from odc.schedule.microbatch import Microbatch
from odc.schedule.packing import Share, pack_trees
from odc.schedule.routes import most_rows_arriving, spans_of
from odc.schedule.samples import Tokens
from odc.schedule.stealing import Claims, follow_gpu
from odc.schedule.stopwatch import QueueingTimer, Stopwatch, differentiable
from odc.schedule.timing import Ran
from odc.schedule.whole_samples import fill_from_peers
from odc.sharding import Engine

_SUM_BYTES = 8


class Runner:
    """Making it is collective. `token_bytes` is the size of a token's keys and values, or 0 for no splits."""

    def __init__(
        self,
        engine: Engine,
        group: Group,
        caller: Caller,
        blocks: list[nn.Module],
        token_bytes: int,
        steal: bool,
    ) -> None:
        self.engine, self.group = engine, group
        self._caller, self._blocks, self._token_bytes = caller, blocks, token_bytes
        self._stopwatch, connection = Stopwatch(group.device), engine.connection
        self._exchange = self._open_exchange(connection) if connection and token_bytes else None
        self._claims = self._open_claims(connection) if connection and steal else None
        self._digests = connection.signals(2) if connection else None
        self._queueing = QueueingTimer(blocks)
        self._ran: list[tuple[bool, int, int, bool, float]] = []
        self._has_run = self._needs_backward = self._had_backward = self._has_finished = False
        self.is_running = False

    def compare(self, digest: bytes) -> list[bytes]:
        """Every rank's digest of 32 bytes. Signals carry it where they can, which is quicker."""
        if self._digests is None:
            return self.group.exchange_bytes(digest)
        self._digests.send_all(peers := self.group.peers, digest)
        theirs = dict(zip(peers, self._digests.receive_all(peers, "begin the step"), strict=True))
        return [theirs.get(rank, digest) for rank in range(self.group.size)]

    @contextmanager
    def running(
        self, plan: Plan, workload: Workload, tokens: Sequence[Tokens] | None
    ) -> Iterator[tuple[Iterator[Microbatch], Callable[[], list[Ran]]]]:
        """Collective. Gives this rank's microbatches, and a function for after the block.

        That function waits for the step, and returns what this rank did in it.
        """
        if self._exchange and plan.shared:
            rows = max(workload.microbatch_tokens, *map(most_rows_arriving, plan.shared))
            sums = max(
                len(shared.parts) * sum(len(workload.tree(split.sample).lengths) for split in shared.splits)
                for shared in plan.shared
            )
            self._exchange.reserve(max(rows * self._token_bytes, sums * _SUM_BYTES))
        if self._claims:
            self._claims.reset()
        with self.engine.step(wait=False) as wait, self._caller.prepared(), self._hooks():
            read_times, self._has_finished = self._stopwatch.restart(), False
            self._ran = []
            ran = self._ran

            def outcome() -> list[Ran]:
                wait()
                return [Ran(*work, *times) for work, times in zip(ran, read_times(), strict=True)]

            with closing(self._microbatches(plan, workload, tokens)) as microbatches:
                yield microbatches, outcome
                next(microbatches, None)  # A loop may have left just after its last microbatch.
            if not self._has_finished:
                raise UsageError(
                    f"Rank {self.group.rank} left the step's loop early, with samples left to train. "
                    "Run every microbatch, and stop between steps."
                )

    def _open_exchange(self, connection: Connection) -> KeyExchange:
        return KeyExchange(connection, self._stopwatch)

    def _open_claims(self, connection: Connection) -> Claims:
        return Claims(connection)

    def _microbatches(
        self, plan: Plan, workload: Workload, tokens: Sequence[Tokens] | None
    ) -> Generator[Microbatch, None, None]:
        rank, device = self.group.rank, self.group.device
        for number, shared in enumerate(plan.shared):
            if rank in shared.parts:
                assert self._exchange is not None
                meeting = self._exchange.meeting(spans_of(shared, workload), shared.peers_of(rank))
                with self._stopwatch.stretch(), meeting as met:
                    items, share = (
                        workload.items_of(shared.samples_of(rank)),
                        Share(shared, rank, workload, met),
                    )
                    fill = partial(fill_from_peers, share, workload.microbatch_tokens * self._token_bytes)
                    microbatch = Microbatch(items, rank, tokens, self._caller, device, share.pack, fill)
                    yield from self._watched(microbatch)
                self._ran.append((True, rank, number, self._had_backward, self._queueing.read()))
        own = ((rank, number) for number in range(len(plan.solo[rank])))
        for owner, number in self._claims.claim(plan, workload) if self._claims else own:
            with self._stopwatch.stretch():
                samples = plan.solo[owner][number]
                trees = [workload.tree(sample) for sample in samples]
                packer = partial(pack_trees, trees) if any(tree.spared for tree in trees) else pack
                microbatch = Microbatch(
                    workload.items_of(samples), owner, tokens, self._caller, device, packer
                )
                # To leave out one that trains nothing changes nothing, unless other ranks keep step with it.
                matters = self.engine.lockstep or tokens is None or len(microbatch.targets) > 0
                yield from self._watched(microbatch, matters, may_run_elsewhere=tokens is None)
            self._ran.append((False, owner, number, self._had_backward, self._queueing.read()))
        self._has_finished = True

    def _watched(
        self, microbatch: Microbatch, matters: bool = True, may_run_elsewhere: bool = False
    ) -> Iterator[Microbatch]:
        """With `may_run_elsewhere`, it is enough to pack it, as an objective does for its reference model."""
        self._has_run = self._needs_backward = self._had_backward = False
        self._queueing.start()
        torch.clear_autocast_cache()  # Its casts are of weights that the last microbatch gathered.
        yield microbatch
        which = f"Rank {self.group.rank}'s microbatch of samples {list(microbatch.items)}"
        if matters and not (self._has_run or (may_run_elsewhere and microbatch._packed is not None)):
            raise UsageError(
                f"{which} was never run. Call the model on each microbatch before taking the next."
            )
        if matters and self._needs_backward and not self._had_backward:
            raise UsageError(
                f"{which} had no backward, so its gradient would be missing. Call backward before "
                "taking the next microbatch, or evaluate under torch.no_grad()."
            )

    def _hooks(self) -> ExitStack:
        handles = [self.engine.model.register_forward_hook(self._after_forward), *self._queueing.hooks()]
        if self._claims and self.group.device.type == "cuda":
            handles += follow_gpu(self._blocks)
        for unit in (self.engine.model, *self._blocks) if self.engine.lockstep else ():
            handles += self._stopwatch.leave_out_collectives(unit)
        stack = ExitStack()
        for handle in handles:
            stack.enter_context(handle)
        return stack

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        self._has_run = True
        for tensor in differentiable(output):
            self._needs_backward = True
            tensor.register_hook(self._in_backward)

    def _in_backward(self, gradient: torch.Tensor) -> None:
        self._had_backward = True
