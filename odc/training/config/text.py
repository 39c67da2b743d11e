"""Configs as text: a YAML file, and `a.b=value` settings on top of it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from odc.errors import UsageError

# Taken as typed: YAML would read `output=001` as a number, and a template's braces as a mapping.
_TEXT_KEYS = re.compile(r"output|model\.(path|tokenizer)|data\.(\w*path|cache_dir|chat_template|columns\..+)")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # PyYAML would keep the last and say nothing.
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


# PyYAML reads 1e-5, which has no dot, as text.
for _each in (_Loader, _Dumper):
    _each.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The values of `[CONFIG.yaml] [a.b=value ...]`, unchecked."""
    values: dict[str, Any] = {}
    for position, argument in enumerate(arguments):
        if position == 0 and not re.match(r"[\w.-]*=", argument):
            values = _read_file(Path(argument))
        elif re.match(r"[^=.]+(\.[^=.]+)*=", argument):
            _assign(values, *argument.split("=", 1))
        else:
            raise UsageError(
                f"Cannot read {argument!r}. Give a config file first, then settings as a.b=value."
            )
    return values


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(json.loads(json.dumps(values, default=str)), Dumper=_Dumper, sort_keys=False)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} is not a config: it should hold sections such as `model:` and `data:`.")
    return values or {}


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = (
            f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        )
        raise UsageError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{where} is not YAML: {str(error).splitlines()[0]}.") from None


def _assign(values: dict[str, Any], key: str, text: str) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        inner = values.get(parent)
        # A bare name, as in `cost: flops`, is short for {type: name}.
        values[parent] = inner = {"type": inner} if isinstance(inner, str) else inner or {}
        if not isinstance(inner, dict):
            raise UsageError(f"Cannot set {key}: {parent} is {inner!r}, which has no keys.")
        values = inner
    is_text = _TEXT_KEYS.fullmatch(key) and text != "null"
    values[last] = text if is_text else _parse(text, f"{key}={text}")
