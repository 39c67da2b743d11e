"""The config: one tree of typed sections that mirrors the YAML, and the checks that span sections."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from odc.balance import COST_MODELS, POLICIES
from odc.data import DataOptions
from odc.errors import UsageError, hide_passwords, suggest
from odc.launch.options import LaunchOptions
from odc.objectives import OBJECTIVES, Objective
from odc.registry import Registry, find_entry, load_plugins, option_fields, validate
from odc.sharding import SHARDINGS, Sharding
from odc.sharding.engine import check_compatible
from odc.torch_private import tree_map_only
from odc.training.callbacks import CALLBACKS, Callback
from odc.training.config.entries import Entries
from odc.training.config.sections import (
    BalanceOptions,
    CheckpointOptions,
    CommOptions,
    ModelOptions,
    TrainOptions,
)
from odc.training.config.staleness import check_staleness
from odc.training.config.text import RECORD_KEY
from odc.training.metrics import MetricsOptions
from odc.training.optim import OptimOptions
from odc.training.optimizers import OPTIMIZERS, is_import_path
from odc.training.profiling import ProfileOptions

DEMO: dict[str, dict[str, Any]] = {
    "data": {"max_length": 1024},
    "train": {"global_batch_size": 16, "eval_every": 20},
    "optim": {"lr": 3e-3},
}
"""The defaults that differ when neither a model nor data is named."""

_NO_SECTIONS = ("callbacks", "plugins", "output")
_TYPED: dict[str, tuple[Registry[Any], str]] = {
    "objective": (OBJECTIVES, "sft"),
    "optim": (OPTIMIZERS, "adamw"),
    "balance": (POLICIES, "auto"),
    "sharding": (SHARDINGS, "full"),
}
"""The sections whose `type` names an entry, and its default. Keys that the section lacks are the entry's."""
_LATER_KEYS = {"warmup_ratio", "min_lr", "decay_ratio", "share_prefixes"}
"""Those sections' keys since the first release. A user's entry that has an option of that name keeps it."""


@dataclass(frozen=True, init=False)
class Config(Entries):
    """A checked config. `from_dict` makes one."""

    model: ModelOptions
    data: DataOptions
    objective: Objective
    train: TrainOptions
    optim: OptimOptions
    balance: BalanceOptions
    sharding: Sharding
    comm: CommOptions
    checkpoint: CheckpointOptions
    launch: LaunchOptions
    metrics: MetricsOptions
    profile: ProfileOptions
    callbacks: tuple[Callback, ...]
    plugins: tuple[str, ...]
    output: str | None

    @property
    def is_demo(self) -> bool:
        return self.data.path is None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Check `values`, laid out as a config file is, and import the plugins that it names."""
        load_plugins(plugins := _plugins(values.get("plugins")))
        kinds = {field.name: field.type for field in dataclasses.fields(cls)}
        for key in values:
            if key not in kinds and key != RECORD_KEY:
                raise UsageError(f"Unknown key {key}. {suggest(str(key), kinds)}")
        given = {name: _keys_of(name, values.get(name)) for name in kinds if name not in _NO_SECTIONS}
        if _is_demo(*(_read(name, kinds[name], given[name]) for name in ("model", "data"))):
            given = {name: DEMO.get(name, {}) | keys for name, keys in given.items()}
        sections = {name: _read(name, kinds[name], keys) for name, keys in given.items()}
        callbacks, output = _callbacks(values.get("callbacks")), _output(values.get("output"))
        config = cls(**sections, callbacks=callbacks, plugins=plugins, output=output)
        config._check()
        return config

    def to_dict(self) -> dict[str, Any]:
        """The inverse of `from_dict`, with every default written out."""
        names = [field.name for field in dataclasses.fields(self) if field.name not in _NO_SECTIONS]
        return {name: _written(name, getattr(self, name)) for name in names} | {
            "callbacks": [CALLBACKS.describe(callback) for callback in self.callbacks],
            "plugins": list(self.plugins),
            "output": self.output,
        }

    def _check(self) -> None:
        check_compatible(self.transport, self.sharding, self.train.deterministic, self.train.staleness)
        check_staleness(self.train.staleness, self.objective, self.optimizer)
        _ = self.policy  # It refuses what cannot run in lockstep.
        if self.train.deterministic and self.cost.learns:
            raise UsageError(
                f"balance.cost={COST_MODELS.describe(self.cost)['type']} follows measured times, so its "
                "plans cannot repeat as train.deterministic=true needs. Use flops, with balance.speeds or "
                "balance.steal for ranks of unequal speed."
            )


def without_passwords(values: dict[str, Any]) -> dict[str, Any]:
    """A config's values as they may be printed, saved or sent to a tracker."""
    return tree_map_only(str, hide_passwords, values)


def _keys_of(name: str, section: Any) -> dict[str, Any]:
    if isinstance(section, str) and name in _TYPED:
        return {"type": section}
    if not isinstance(section, Mapping | None):
        raise UsageError(f"{name}={section!r}: {name} is a section. Set a key in it, as {name}.KEY=VALUE.")
    return dict(section or {})


def _read(name: str, kind: Any, keys: dict[str, Any]) -> Any:
    if name in _TYPED:
        (registry, default), has_own_keys = _TYPED[name], dataclasses.is_dataclass(kind)
        own = _own_keys(kind, registry, keys.get("type", default)) if has_own_keys else []
        options = {"type": default} | {key: value for key, value in keys.items() if key not in own}
        entry = registry.create(options, name, siblings=kind if has_own_keys else None)
        if not has_own_keys:
            return entry
        keys = {key: keys[key] for key in keys if key in own} | {"type": entry}
    for field in option_fields(kind):
        inner = next(filter(dataclasses.is_dataclass, get_args(field.type)), None)
        if isinstance(inner, type) and keys.get(field.name) is not None:
            where = f"{name}.{field.name}"
            keys = keys | {field.name: _read(where, inner, _keys_of(where, keys[field.name]))}
    return validate(kind, keys, name)


def _written(name: str, section: Any) -> Any:
    if name not in _TYPED:
        return dataclasses.asdict(section)
    if isinstance(section, Objective | Sharding):
        return _TYPED[name][0].describe(section)
    registry, values = _TYPED[name][0], dataclasses.asdict(section)
    entry = registry.describe(section.type)
    return entry | {key: values[key] for key in _own_keys(section, registry, entry["type"])}


def _own_keys(section: Any, registry: Registry[Any], entry: object) -> list[str]:
    """The keys that a section does not pass on to its entry, which is a name or an import path."""
    name, taken = str(entry), {"type"}
    is_path = registry is OPTIMIZERS and is_import_path(name)
    with suppress(ImportError, AttributeError, TypeError, ValueError):  # `create` names the mistake.
        cls: Any = pkgutil.resolve_name(name) if is_path else find_entry(registry, name)
        taken |= _LATER_KEYS.intersection(inspect.signature(cls).parameters)
    return [field.name for field in option_fields(section) if field.name not in taken]


def _is_demo(model: ModelOptions, data: DataOptions) -> bool:
    has_model, has_data = model.path is not None or model.preset is not None, data.path is not None
    if has_model and not has_data:
        raise UsageError("A model is named but no data. Set data.path.")
    if not has_model and (has_data or data.eval_path is not None or model.tokenizer is not None):
        raise UsageError("Data is named but no model. Set model.path, or model.preset for random weights.")
    return not has_model


def _callbacks(value: Any) -> tuple[Callback, ...]:
    listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(CALLBACKS.create(each, f"callbacks[{index}]") for index, each in enumerate(listed))


def _plugins(value: Any) -> tuple[str, ...]:
    plugins = [value] if isinstance(value, str) else value or []
    if not isinstance(plugins, list | tuple) or not all(isinstance(plugin, str) for plugin in plugins):
        raise UsageError(f"plugins={value!r}: expected a list of module names or paths of .py files.")
    return tuple(plugins)


def _output(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise UsageError(f"output={value!r}: expected the path of a folder, as text.")
    return value
