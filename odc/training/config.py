"""The config: its keys, their defaults, and the checks that need no file. docs/config.md describes them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, NonNegativeInt, PositiveInt

from odc.balance import COST_MODELS, DEFAULT_POLICY, POLICIES, CostModel, Policy
from odc.comm import ACCUMULATORS, TRANSPORTS, Accumulator, Transport
from odc.comm.transport import Collective
from odc.data import DataOptions
from odc.errors import UsageError, suggest
from odc.models import Lora
from odc.objectives import OBJECTIVES, Objective
from odc.registry import load_plugins, option_fields, validate
from odc.sharding import SHARDINGS, Sharding
from odc.sharding.engine import check_compatible
from odc.training.optim import Optimizer, Schedule, describe_optimizer, find_optimizer

T = TypeVar("T")
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Seconds = Annotated[float, Field(gt=0, le=1e8)]
Choice = str | dict[str, Any]

DEFAULT_LOCKSTEP_POLICY = "lb-micro"

DEMO: dict[str, dict[str, Any]] = {
    "data": {"max_length": 1024},
    "train": {"global_batch_size": 16, "eval_every": 20},
    "optim": {"lr": 3e-3},
}
"""The defaults that differ when neither a model nor data is named."""


@dataclass(frozen=True)
class ModelOptions:
    path: str | None = None
    preset: str | None = None
    tokenizer: str | None = None
    type: Choice = "auto"
    overrides: dict[str, Any] = field(default_factory=dict)
    lora: Lora | None = None

    def __post_init__(self) -> None:
        if self.path is not None and self.preset is not None:
            raise UsageError("model.path and model.preset are both set. Keep one.")
        if self.overrides and self.path is not None:
            raise UsageError("model.overrides changes a preset's shape, and cannot go with model.path.")


@dataclass(frozen=True)
class TrainOptions:
    steps: PositiveInt | None = None
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    global_batch_size: PositiveInt = 32
    microbatch_tokens: PositiveInt | Literal["auto"] = "auto"
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    recompute: bool | Literal["auto"] = "auto"
    clip_norm: Annotated[float, Field(ge=0)] | None = 1.0
    eval_every: NonNegativeInt = 0
    seed: NonNegativeInt = 0
    deterministic: bool = False
    kernels: Literal["auto", "fused", "plain"] = "auto"

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise UsageError("train.steps and train.epochs are both set. Set one of them to null.")


@dataclass(frozen=True)
class BalanceOptions:
    cost: Choice = "flops"
    steal: bool = False
    speeds: tuple[Positive, ...] | None = None


@dataclass(frozen=True)
class CommOptions:
    transport: Choice = "auto"
    accumulate: Choice = "daemon"
    timeout_s: Seconds = 600.0
    patience_s: Seconds = 3600.0


@dataclass(frozen=True)
class CheckpointOptions:
    every: NonNegativeInt = 0
    keep: PositiveInt = 2
    resume: bool = False
    background: bool | Literal["auto"] = "auto"


@dataclass(frozen=True)
class LaunchOptions:
    ranks: PositiveInt | None = None
    max_restarts: NonNegativeInt = 0


@dataclass(frozen=True)
class Config:
    """A checked config, in which every name has been looked up."""

    model: ModelOptions
    data: DataOptions
    objective: Objective
    train: TrainOptions
    optimizer: Optimizer
    schedule: Schedule
    balance: BalanceOptions
    policy: Policy
    cost: CostModel
    sharding: Sharding
    comm: CommOptions
    transport: Transport
    accumulator: Accumulator
    checkpoint: CheckpointOptions
    launch: LaunchOptions
    plugins: tuple[str, ...]
    output: str | None
    policy_is_auto: bool = False
    """Whether `policy` stands for `auto`, which leaves samples whole where splitting them may not pay."""

    @property
    def is_demo(self) -> bool:
        return self.data.path is None

    @property
    def lockstep(self) -> bool:
        """Whether every rank must run the same units equally often."""
        return _is_lockstep(self.transport, self.sharding)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Check `values`, laid out as a config file is, and import the plugins that it names."""
        plugins = _plugins(values.get("plugins"))
        load_plugins(plugins)
        sections = _sections(values)
        model = _model(sections["model"])
        if _is_demo(model, validate(DataOptions, sections["data"], "data")):
            sections = {name: DEMO.get(name, {}) | keys for name, keys in sections.items()}
        comm = validate(CommOptions, sections["comm"], "comm")
        transport = TRANSPORTS.create(comm.transport, "comm.transport")
        sharding = SHARDINGS.create({"type": "full"} | sections["sharding"], "sharding")
        schedule, optimizer = _split(Schedule, sections["optim"], "optim")
        balance, policy = _split(BalanceOptions, sections["balance"], "balance")
        lockstep = _is_lockstep(transport, sharding)
        train = validate(TrainOptions, sections["train"], "train")
        cost = COST_MODELS.create(balance.cost, "balance.cost")
        check_compatible(transport, sharding, train.deterministic)
        if train.deterministic and cost.learns:
            raise UsageError(
                f"balance.cost={COST_MODELS.describe(cost)['type']} follows measured times, so its plans "
                "cannot repeat as train.deterministic=true needs. Use flops, with balance.speeds or "
                "balance.steal for ranks of unequal speed."
            )
        if is_auto := policy.get("type", "auto") == "auto":
            policy["type"] = DEFAULT_LOCKSTEP_POLICY if lockstep else DEFAULT_POLICY
        planner = POLICIES.create(policy, "balance", siblings=BalanceOptions)
        if lockstep and (balance.steal or planner.splits):
            key = "balance.steal=true" if balance.steal else f"balance.type={policy['type']}"
            raise UsageError(f"{key} needs ranks that run apart, but under collectives they run in lockstep.")
        return cls(
            model=model,
            data=validate(DataOptions, sections["data"], "data"),
            objective=OBJECTIVES.create({"type": "sft"} | sections["objective"], "objective"),
            train=train,
            optimizer=find_optimizer(optimizer, schedule),
            schedule=schedule,
            balance=balance,
            policy=planner,
            cost=cost,
            sharding=sharding,
            comm=comm,
            transport=transport,
            accumulator=ACCUMULATORS.create(comm.accumulate, "comm.accumulate"),
            checkpoint=validate(CheckpointOptions, sections["checkpoint"], "checkpoint"),
            launch=validate(LaunchOptions, sections["launch"], "launch"),
            plugins=plugins,
            output=_output(values.get("output")),
            policy_is_auto=is_auto,
        )

    def to_dict(self) -> dict[str, Any]:
        """The inverse of `from_dict`, with every default written out."""
        plain = dataclasses.asdict
        policy = POLICIES.describe(self.policy) | ({"type": "auto"} if self.policy_is_auto else {})
        return {
            "model": plain(self.model),
            "data": plain(self.data),
            "objective": OBJECTIVES.describe(self.objective),
            "train": plain(self.train),
            "optim": describe_optimizer(self.optimizer) | plain(self.schedule),
            "balance": policy | plain(self.balance),
            "sharding": SHARDINGS.describe(self.sharding),
            "comm": plain(self.comm),
            "checkpoint": plain(self.checkpoint),
            "launch": plain(self.launch),
            "plugins": list(self.plugins),
            "output": self.output,
        }


_TYPED_SECTIONS = ("objective", "optim", "balance", "sharding")
_SECTIONS = ("model", "data", "train", "comm", "checkpoint", "launch", *_TYPED_SECTIONS)


def _is_lockstep(transport: Transport, sharding: Sharding) -> bool:
    return isinstance(transport, Collective) or sharding.lockstep


def _sections(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    for key in values:
        if key not in (known := (*_SECTIONS, "plugins", "output")):
            raise UsageError(f"Unknown key {key}. {suggest(str(key), known)}")
    sections = {}
    for name in _SECTIONS:
        section = {} if values.get(name) is None else values[name]
        if isinstance(section, str) and name in _TYPED_SECTIONS:
            section = {"type": section}
        if not isinstance(section, Mapping):
            raise UsageError(
                f"{name}={section!r}: {name} is a section. Set a key in it, as {name}.KEY=VALUE."
            )
        sections[name] = dict(section)
    return sections


def _is_demo(model: ModelOptions, data: DataOptions) -> bool:
    has_model, has_data = model.path is not None or model.preset is not None, data.path is not None
    if has_model and not has_data:
        raise UsageError("A model is named but no data. Set data.path.")
    if not has_model and (has_data or data.eval_path is not None or model.tokenizer is not None):
        raise UsageError("Data is named but no model. Set model.path, or model.preset for random weights.")
    return not has_model


def _model(section: dict[str, Any]) -> ModelOptions:
    if (lora := section.get("lora")) is None:
        return validate(ModelOptions, section, "model")
    if not isinstance(lora, Mapping):
        raise UsageError(f"model.lora={lora!r}: it is a section. Set a key in it, as model.lora.rank=16.")
    return validate(ModelOptions, section | {"lora": validate(Lora, lora, "model.lora")}, "model")


def _split(cls: type[T], section: dict[str, Any], where: str) -> tuple[T, dict[str, Any]]:
    """A section's own options, and the rest, which belong to the entry that its `type` names."""
    own = {each.name for each in option_fields(cls)}
    rest = {key: value for key, value in section.items() if key not in own}
    return validate(cls, {key: section[key] for key in section if key in own}, where), rest


def _plugins(value: Any) -> tuple[str, ...]:
    plugins = [value] if isinstance(value, str) else value or []
    if not isinstance(plugins, list | tuple) or not all(isinstance(plugin, str) for plugin in plugins):
        raise UsageError(f"plugins={value!r}: expected a list of module names or paths of .py files.")
    return tuple(plugins)


def _output(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise UsageError(f"output={value!r}: expected the path of a folder, as text.")
    return value
