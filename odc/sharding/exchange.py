"""The one-sided part of a step: what happens on entering and on leaving it."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from itertools import zip_longest

import torch

from odc.comm import Accumulator, Connection, Group, Shards, Transport
from odc.comm.health import CHECK_INTERVAL_S
from odc.comm.watchdog import Watchdog
from odc.errors import CommError, UsageError
from odc.sharding.fsdp2 import Unit
from odc.sharding.hooks import HookedUnit, measure
from odc.sharding.policy import Sharding


class Exchange:
    def __init__(
        self,
        units: list[Unit],
        group: Group,
        transport: Transport,
        sharding: Sharding,
        accumulator: Accumulator,
        constant_frozen: bool,
        watchdog: bool | Watchdog,
    ) -> None:
        with group.together():
            sizes = [measure(unit) for unit in units]
        _check_ranks_agree(group, units, (transport, sharding, accumulator, f"watchdog={bool(watchdog)}"))
        self._group = group
        self._constant_frozen, self._publishes_frozen = constant_frozen, True
        with ExitStack() as cleanup:
            self._watchdog = watchdog if isinstance(watchdog, Watchdog) else None
            if watchdog is True:
                self._watchdog = cleanup.enter_context(closing(Watchdog(group)))
            self.connection = cleanup.enter_context(closing(transport.connect(group)))
            if self._watchdog:
                self._watchdog.tell = self.connection.abort
            self.stays_in_hosts = sharding.stays_in_hosts(
                group.size, min(Counter(self.connection.hosts).values())
            )
            self._store = sharding.open(self.connection, accumulator, sizes)
            cleanup.callback(self._store.close)
            check = _checking_now_and_then(self.connection)
            self._hooked = [HookedUnit(unit, index, self._store, check) for index, unit in enumerate(units)]
            self._flags = Shards(self.connection, [sum(len(h.has_gradient) + 1 for h in self._hooked)])
            self._cleanup = cleanup.pop_all()

    def begin(self, stack: ExitStack) -> None:
        for hooked in self._hooked:
            hooked.publish(frozen_too=self._publishes_frozen)
        self._publishes_frozen = not self._constant_frozen
        for hooked in self._hooked:
            hooked.take_gradients()
        self._store.begin()
        begun = torch.cuda.current_stream().record_event() if self._group.device.type == "cuda" else None
        for hooked in self._hooked:
            stack.enter_context(hooked.working(begun))

    def settle(self, stranded: int | None) -> int | None:
        """Expose the gradients. Returns a unit that is stranded on any rank."""
        mine = [flag for hooked in self._hooked for flag in hooked.has_gradient]
        mine += [index == stranded for index in range(len(self._hooked))]
        flags = torch.tensor(mine, device=self._group.device)
        self._flags.publish(0, flags)
        self._store.settle()
        everyone = flags.new_empty(self._group.size, len(flags))
        self._flags.gather(0, everyone)
        self.connection.synchronize()
        anywhere = iter(everyone.cpu().any(dim=0).tolist())
        for hooked in self._hooked:
            hooked.give_gradients(anywhere)
        return next((index for index, is_stranded in enumerate(anywhere) if is_stranded), None)

    def fail(self, error: BaseException) -> None:
        """Tell the peers."""
        is_news = not isinstance(error, CommError)
        self.connection.abort(f"Rank {self._group.rank} raised {error!r}" if is_news else str(error))
        if self._watchdog and is_news:
            self._watchdog.close()
        elif self._watchdog:
            self._watchdog.heard()

    def close(self) -> None:
        with self._watchdog.cleaning_up() if self._watchdog else nullcontext():
            self._cleanup.close()


def _checking_now_and_then(connection: Connection) -> Callable[[], None]:
    """Mapped memory outlives its owner, so a rank that waits for nothing would work on until it settles."""
    due = 0.0

    def check() -> None:
        nonlocal due
        if (now := time.monotonic()) > due:
            due = now + CHECK_INTERVAL_S
            connection.check()

    return check


def _check_ranks_agree(group: Group, units: list[Unit], choices: tuple[object, ...]) -> None:
    """Peers address each other's memory by their own layout, so any difference would corrupt it."""
    facts = [repr(choice) for choice in choices]
    facts += [
        f"{p.name} ({p.gathered_nbytes()} bytes a shard, requires_grad={p.sharded.requires_grad})"
        for unit in units
        for p in unit.parameters
    ]
    if len(set(digests := group.exchange(hashlib.sha256(repr(facts).encode()).hexdigest()))) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        theirs = group.exchange(facts if group.rank in (0, other) else None)
        first, second = next(pair for pair in zip_longest(theirs[0], theirs[other]) if pair[0] != pair[1])
        raise UsageError(f"Cannot attach: rank 0 has {first} where rank {other} has {second}.")
