"""Describes the public surface as JSON. Run in a release's checkout, it prints what that release promises."""

import dataclasses
import importlib
import inspect
import json

import typer.main

from odc.cli import app
from odc.registry import Registry, option_fields
from odc.training import Config

MODULES = [
    "odc",
    *(f"odc.{name}" for name in ("balance", "cli", "comm", "data", "errors", "models", "objectives")),
    *(f"odc.{name}" for name in ("registry", "schedule", "sharding", "testing", "training")),
    "odc.balance.conformance",
    "odc.comm.conformance",
]


def parameters_of(function):
    """Each as "name", "name=" if it has a default, with "*" in front if it cannot be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [
        "*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def members_of(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("odc")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def describe():
    calls, abstract, names = {}, {}, []
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            names.append(path)
            if inspect.isfunction(value):
                calls[path] = parameters_of(value)
            elif inspect.isclass(value) and value.__module__.startswith("odc"):
                calls[path] = parameters_of(value)
                abstract[path] = sorted(getattr(value, "__abstractmethods__", ()))
                for member in members_of(value):
                    names.append(f"{path}.{member}")
                    if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
                        calls[f"{path}.{member}"] = parameters_of(method)
            elif isinstance(value, Registry):
                for entry, cls in value.entries().items():
                    names.append(f"{path}[{entry}]")
                    names += [f"{path}[{entry}].{field.name}" for field in option_fields(cls)]
    for name, command in typer.main.get_command(app).commands.items():
        names += [f"odc {name} {flag}" for each in command.params for flag in each.opts + each.secondary_opts]
    named = {"model": {"preset": "tiny", "lora": {}}, "data": {"path": "rows.jsonl"}}
    config = json.loads(json.dumps(Config.from_dict(named).to_dict(), default=dataclasses.asdict))
    return {"names": names, "calls": calls, "abstract": abstract, "config": config}


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
