"""Configs as text: a YAML file, and `a.b=value` settings on top of it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from odc.errors import UsageError
from odc.limits import MAX_NESTING
from odc.yaml_text import MAX_CHARACTERS, parse_yaml

RECORD_KEY = "resolved"
"""Under it, a run's config.yaml records what each `auto` became. Checking a config passes over it."""

# Taken as typed: YAML would read `output=001` as a number, and a template's braces as a mapping.
_TEXT_KEYS = re.compile(r"output|model\.(path|tokenizer)|data\.(\w*path|cache_dir|chat_template|columns\..+)")
_PATH_LIST = re.compile(r"data\.\w*path=\s*(\[.*\]|\{.*\})\s*", re.DOTALL)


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


def with_settings(values: dict[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    """A copy of `values`, with each `a.b=value` on top."""
    values = dict(values)
    for setting in settings:
        _assign(values, *setting.split("=", 1))
    return values


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            values = parse_yaml(stream.read(MAX_CHARACTERS + 1), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} is not a config: it should hold sections such as `model:` and `data:`.")
    return values or {}


def _assign(values: dict[str, Any], key: str, text: str) -> None:
    *parents, last = key.split(".")
    where = f"{key}={text}"[:200]
    if len(parents) >= MAX_NESTING:
        raise UsageError(f"{where}: the key is nested over the limit of {MAX_NESTING} levels.")
    for parent in parents:
        inner = values.get(parent)
        # A bare name, as in `cost: flops`, is short for {type: name}.
        inner = {"type": inner} if isinstance(inner, str) else inner or {}
        if not isinstance(inner, dict):
            raise UsageError(f"Cannot set {key}: {parent} is {inner!r}, which has no keys.")
        values[parent] = dict(inner)  # A copy, since an alias may share it with another key.
        values = values[parent]
    is_list = _PATH_LIST.fullmatch(f"{key}={text}") and not os.path.exists(text)
    is_text = _TEXT_KEYS.fullmatch(key) and text != "null" and not is_list
    values[last] = text if is_text else parse_yaml(text, where)
