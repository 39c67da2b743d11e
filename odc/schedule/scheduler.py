"""`Scheduler`: decides which rank runs which tokens of a step."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

from torch import nn

from odc.balance import COST_MODELS, POLICIES, CostModel, Plan, Policy, Workload
from odc.balance.plan import checked_speeds
from odc.balance.splitting import AutoPolicy
from odc.comm import Group
from odc.comm.hostmem import host_identity
from odc.errors import UsageError
from odc.models import LanguageModel
from odc.models.calling import Caller, find_network
from odc.models.packing import ONE_UNTRAINED_TOKEN
from odc.schedule.planner import Planner, check_repeatable
from odc.schedule.pricing import Pricing, flops_per_s
from odc.schedule.runner import Runner
from odc.schedule.samples import Reader, as_list, pool, tokens_of
from odc.schedule.staleness import StaleRunner, StaleSteps
from odc.schedule.step import Planned, Step
from odc.sharding import Engine
from odc.sharding.engine import Choice
from odc.sharding.fsdp2 import Unit
from odc.sharding.staleness import StaleEngine


class Scheduler:
    """Balances each step's samples over the ranks of an engine, splitting the longest. Every rank makes one.

    Args:
        engine: From `attach`, usually with `reduce="sum"`. Its model is a transformers causal language model,
            or a module that takes a `Packed` and declares its `capabilities`.
        microbatch_tokens: The most tokens that a rank runs at once. A longer sample is split.
        policy: The balancing policy. "auto" is "lb-split", or "lb-micro" if the engine runs in lockstep.
        cost: The cost model that plans go by.
        speeds: Each rank's relative speed, if they differ.
        steal: Whether ranks take unstarted microbatches from those that fall behind.
        share_prefixes: Whether samples that begin alike compute their beginning once. "auto" does so
            where it shortens the step. True refuses a model whose result it would change.
        split: False keeps samples whole, as a loss may need. True refuses a model that cannot split.
        packing_tokens: If less than `microbatch_tokens`, how far short samples are packed together.

    `policy` and `cost` take a registered name, or `{"type": name, **options}`.
    """

    _warns_of_mean = True

    def __init__(
        self,
        engine: Engine,
        microbatch_tokens: int,
        *,
        policy: Choice | Policy = "auto",
        cost: Choice | CostModel = "flops",
        speeds: Sequence[float] | None = None,
        steal: bool = False,
        share_prefixes: bool | Literal["auto"] = "auto",
        split: bool | Literal["auto"] = "auto",
        packing_tokens: int | None = None,
    ) -> None:
        engine.check_ready()
        units, connection, group, dtype = engine.units, engine.connection, engine.group, engine.compute_dtype
        with group.together():
            _check_options(units, group, microbatch_tokens, share_prefixes, split)
            chosen, cost = POLICIES.create(policy, "policy"), COST_MODELS.create(cost, "cost")
            policy = resolve_policy(chosen, steal, engine.lockstep)
            if engine.deterministic:
                check_repeatable(policy)
            speeds = None if speeds is None else checked_speeds(list(speeds), group.size)
        rates, settings = zip(
            *group.exchange([flops_per_s(group.device), [steal, split, policy.splits, share_prefixes]]),
            strict=True,
        )
        if any(each != settings[0] for each in settings):
            raise UsageError(
                "The ranks' schedulers differ in `policy`, `steal`, `split` or `share_prefixes`. Give all "
                "the same."
            )

        for unit in units:
            unit.reshard()
        caller = self._caller_of(engine)
        self.capabilities = model = caller.capabilities
        """What the model can do: whether samples are packed and split, and if not, why."""
        wants_splits = split is not False and policy.splits and connection is not None
        if split is True and not model.splits:
            raise UsageError(f"split=True, but the model's samples cannot be split: {model.whole_because}.")
        is_warned = not model.splits and (wants_splits or not model.packs)
        if group.rank == 0 and is_warned:
            how = "whole" if model.packs else "whole, one at a time"
            logging.getLogger("odc").warning(f"Samples run {how}: {model.whole_because}.")
        unshared_because = next(filter(None, group.exchange(caller.sharing_obstacle())), None)
        if share_prefixes is True and unshared_because:
            raise UsageError(f"share_prefixes=True, but this model cannot share them: {unshared_because}.")
        self.shares_prefixes = share_prefixes is not False and not unshared_because
        """Whether steps look for prefixes to share."""
        if group.rank == 0 and share_prefixes and unshared_because and not is_warned:
            logging.getLogger("odc").warning(f"Prefixes are not shared: {unshared_because}.")
        if group.rank == 0 and group.size > 1 and engine.reduce == "mean" and self._warns_of_mean:
            logging.getLogger("odc").warning(
                f"The engine divides gradients by its {group.size} ranks. For the gradient of one process, "
                "attach with reduce='sum', or multiply the loss by the number of ranks."
            )

        blocks: list[nn.Module] = [unit.module for unit in units if unit.module is not engine.model]  # type: ignore[misc]
        # Prices are measured block by block, and a model that is not sharded shows none.
        measures = bool(units) and not engine.deterministic
        pricing = Pricing(cost, model.flops, len(blocks), min(rates), measures=measures)
        hosts = connection.hosts if connection else group.exchange(host_identity())
        template = Workload(
            lengths=(),
            ranks=group.size,
            microbatch_tokens=int(microbatch_tokens),
            packing_tokens=packing_tokens,
            cost=pricing.cost,
            stealing=steal and connection is not None,
            splittable=wants_splits and model.splits,
            hosts=tuple(map(list(dict.fromkeys(hosts)).index, hosts)),
        )
        whole_because = (
            model.whole_because if wants_splits else "that takes several ranks and a policy that splits"
        )
        # Where weights cross the network, so would the keys of each layer, which the prices may understate.
        is_sparing = split == "auto" and isinstance(chosen, AutoPolicy) and not engine.stays_in_hosts
        self._planner = Planner(
            policy,
            template,
            pricing,
            speeds,
            engine.lockstep,
            model.packs,
            whole_because,
            is_sparing,
            self.shares_prefixes and share_prefixes,
            all_logits=not isinstance(engine.model, LanguageModel),
        )
        token_bytes = model.keys_and_values_per_token * dtype.itemsize if template.splittable else 0
        runner = StaleRunner if isinstance(engine, StaleEngine) else Runner
        self._runner = runner(engine, group, caller, blocks, token_bytes, steal)
        self._stale = (
            StaleSteps(engine, self._planner, self._runner) if isinstance(engine, StaleEngine) else None
        )

    @property
    def cost(self) -> CostModel:
        """The cost model that the next plan goes by, priced for this model on these devices."""
        return self._planner.template.cost

    @property
    def microbatch_tokens(self) -> int:
        """The most tokens that a rank runs at once. All ranks may change it between two plans."""
        return self._planner.template.microbatch_tokens

    @microbatch_tokens.setter
    def microbatch_tokens(self, tokens: int) -> None:
        _check_tokens(tokens)
        self._planner.template = dataclasses.replace(self._planner.template, microbatch_tokens=int(tokens))

    def step(self, samples: Iterable[Mapping[str, Any]], *, pooled: bool = False, wait: bool = True) -> Step:
        """Plan a step. Entering it is collective, and raises on every rank if any rank's input is wrong.

        Each sample has `input_ids`, and may have `labels`: unshifted, and -100 where a token is not trained.
        Every rank gives the same list, and may plan ahead of the step that is running. With `pooled`, each
        gives its own samples instead, and this call is collective too.

        With `wait=False`, leaving the block does not wait for the GPU, and `Step.wait` does so later.
        """
        own = None
        if pooled:
            self._runner.engine.check_ready()
            samples, own = pool(samples, self._runner.group)
        try:
            listed = as_list(samples)
            tokens = [tokens_of(sample, index, self.capabilities) for index, sample in enumerate(listed)]
        except UsageError as error:
            return self._refused(error)
        # A sample without tokens still runs, as one untrained token, so that indices stay those of the list.
        tokens = [each if len(each[0]) else ONE_UNTRAINED_TOKEN for each in tokens]
        return self._plan(
            [len(ids) for ids, _ in tokens],
            (),
            lambda item: [tokens[item]],
            wait,
            samples=listed,
            tokens=tokens,
            own=own,
        )

    def step_of_lengths(
        self,
        lengths: Sequence[int],
        sample_lengths: Sequence[Sequence[int]] = (),
        *,
        read: Reader | None = None,
        wait: bool = True,
    ) -> Step:
        """Plan a step whose tokens the loop reads only when it needs them, and gives to `Microbatch.pack`.

        An item may be several samples that must run together, as a preference pair is. `sample_lengths` then
        has the lengths of each item's samples, and no item is split.

        `read(item)` gives every rank the `(input_ids, labels)` that the loop will pack for an item. With it,
        items share prefixes, and those of several samples may be split too: see `Packed.whole_sums`.
        """
        return self._plan(lengths, sample_lengths, read, wait)

    def _caller_of(self, engine: Engine) -> Caller:
        return try_model(engine, find_network(engine.model))

    def _plan(
        self,
        lengths: Sequence[int],
        sample_lengths: Sequence[Sequence[int]],
        read: Reader | None,
        wait: bool,
        **inputs: Any,
    ) -> Step:
        try:
            planned = Planned(
                *self._planner.plan(lengths, sample_lengths, read), tuple(map(int, lengths)), **inputs
            )
            return self._step_of(planned, wait)
        except UsageError as error:
            return self._refused(error)

    def _refused(self, error: UsageError) -> Step:
        nothing = Plan.of([[]] * self._runner.group.size)
        return self._step_of(Planned(nothing, self._planner.template, refusal=str(error)), True)

    def _step_of(self, planned: Planned, wait: bool) -> Step:
        return (
            self._stale.step(planned, wait)
            if self._stale
            else Step(planned, self._planner, self._runner, wait)
        )


def resolve_policy(policy: Policy, steal: bool, lockstep: bool, prefix: str = "") -> Policy:
    """What `auto` stands for. `prefix` is the section of the config in which the user has set these."""
    policy = policy.resolved(lockstep) if isinstance(policy, AutoPolicy) else policy
    if lockstep and (steal or policy.splits):
        what = (
            f"{prefix}steal=true" if steal else f"The policy {type(policy).__name__}, which splits samples,"
        )
        raise UsageError(f"{what} needs ranks that run apart, but under collectives they run in lockstep.")
    return policy


def _check_tokens(tokens: object) -> None:
    if isinstance(tokens, bool) or not isinstance(tokens, Integral) or int(tokens) < 1:
        raise UsageError(f"microbatch_tokens={tokens!r}: it must be a positive whole number.")


def _check_options(
    units: list[Unit], group: Group, tokens: object, share_prefixes: object, split: object
) -> None:
    _check_tokens(tokens)
    for name, value in (("split", split), ("share_prefixes", share_prefixes)):
        if value not in (True, False, "auto"):
            raise UsageError(f"{name}={value!r}: it must be True, False or 'auto'.")
    if any(unit.ranks != group.size for unit in units):
        raise UsageError("The scheduler needs a model that is sharded over all its ranks, on one 1-D mesh.")


def try_model(engine: Engine, network: Any) -> Caller:
    """Find out how to call the engine's model, in which `network` is the transformers one. Collective."""
    if network is None:
        return Caller(engine.model)
    from odc.models.transformers.stock import StockCaller

    caller, group = StockCaller(engine.model, network), engine.group
    obstacle = caller.find_obstacle(group.device, engine.compute_dtype)
    for unit in engine.units:
        unit.reshard()
    caller.conclude(next(filter(None, group.exchange(obstacle)), None))
    return caller
