"""The registry entries that a config names, as attributes and as arguments of its constructor."""

from dataclasses import replace
from typing import Any

from odc.balance import COST_MODELS, CostModel, Policy
from odc.balance.splitting import AutoPolicy
from odc.comm import ACCUMULATORS, TRANSPORTS, Accumulator, Transport
from odc.comm.transport import Collective
from odc.schedule.scheduler import resolve_policy
from odc.sharding import Sharding
from odc.training.config.sections import BalanceOptions, CommOptions
from odc.training.metrics import MetricsOptions
from odc.training.optim import Optimizer, OptimOptions
from odc.training.profiling import ProfileOptions


class Entries:
    """The base of `Config`. An entry that is given by itself takes the place of the one in its section."""

    optim: OptimOptions
    balance: BalanceOptions
    sharding: Sharding
    comm: CommOptions

    def __init__(
        self, model: Any, data: Any, objective: Any, train: Any,
        optimizer: Any = None, schedule: Any = None, balance: Any = None, policy: Any = None,
        cost: Any = None, sharding: Any = None, comm: Any = None, transport: Any = None,
        accumulator: Any = None, checkpoint: Any = None, launch: Any = None, plugins: Any = (),
        output: Any = None, policy_is_auto: bool = False, *, optim: Any = None,
        callbacks: Any = (), metrics: Any = None, profile: Any = None,
    ) -> None:  # fmt: skip
        keep = vars(self).update  # The dataclass is frozen.
        if schedule is not None:
            optim = schedule if optim is None else replace(schedule, type=optim.type)
        keep(model=model, data=data, objective=objective, train=train, optim=optim, balance=balance)
        keep(
            sharding=sharding, comm=comm, checkpoint=checkpoint, launch=launch, plugins=plugins, output=output
        )
        keep(callbacks=callbacks, metrics=metrics or MetricsOptions(), profile=profile or ProfileOptions())
        for entry, name, section, key in (
            (optimizer, "optimizer", "optim", "type"),
            (cost, "cost", "balance", "cost"),
            (transport, "transport", "comm", "transport"),
            (accumulator, "accumulator", "comm", "accumulate"),
            (policy, "policy", "balance", "type"),
        ):
            if entry is not None and entry != getattr(self, name):
                keep({section: replace(getattr(self, section), **{key: entry})})

    @property
    def optimizer(self) -> Optimizer:
        return self.optim.type

    @property
    def schedule(self) -> OptimOptions:
        return self.optim

    @property
    def policy(self) -> Policy:
        """With `auto` resolved."""
        return resolve_policy(self.balance.type, self.balance.steal, self.lockstep, "balance.")

    @property
    def policy_is_auto(self) -> bool:
        return isinstance(self.balance.type, AutoPolicy)

    @property
    def cost(self) -> CostModel:
        return COST_MODELS.create(self.balance.cost)

    @property
    def transport(self) -> Transport:
        return TRANSPORTS.create(self.comm.transport)

    @property
    def accumulator(self) -> Accumulator:
        return ACCUMULATORS.create(self.comm.accumulate)

    @property
    def lockstep(self) -> bool:
        """Whether every rank must run the same units equally often."""
        return isinstance(self.transport, Collective) or self.sharding.lockstep
