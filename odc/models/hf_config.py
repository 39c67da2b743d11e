"""Checked reading of Hugging Face config files."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from odc.errors import UsageError
from odc.limits import MAX_JSON_BYTES, MAX_JSON_VALUES

UNQUANTISE = (
    "Set model.path to the unquantised release, or to a copy that transformers has dequantised and saved "
    "with save_pretrained(folder, save_original_format=False)."
)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file of a model's folder."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes.")
        if sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
            raise ValueError(f"it is over the limit of {MAX_JSON_VALUES:,} values.")
        values = json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise UsageError(f"Cannot read {path}: it must hold a JSON object.")
    return values


class Settings:
    """Typed values of a config. Null counts as absent, and a key with no default is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise bad_value(key, value, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 0 < value <= sys.float_info.max
        ):
            raise bad_value(key, value, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise bad_value(key, value, "true or false")
        return value

    def choice(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise bad_value(key, value, f"one of those supported: {', '.join(choices)}")
        return value


def bad_value(key: str, value: object, expected: str) -> UsageError:
    found = f"no {key}" if value is None else f"{key}={value!r}"
    return UsageError(f"The model's config has {found}; it must be {expected}.")


def refuse_quantised(config: Mapping[str, Any]) -> None:
    text = config.get("text_config")
    for section in (config, text if isinstance(text, Mapping) else {}):
        if key := next(filter(section.get, ("quantization_config", "quantization")), None):
            raise UsageError(
                f"The model is quantised (its config has {key}), so it cannot be trained. {UNQUANTISE}"
            )


def with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """A copy of `config` which says that the text model's weights are stored as `dtype`."""
    keys = ("torch_dtype", "dtype")  # transformers 4 reads the first, and 5 the second.
    changed = {**config, **dict.fromkeys(keys, dtype)}
    if isinstance(text := config.get("text_config"), Mapping):
        changed["text_config"] = {**text, **{key: dtype for key in keys if text.get(key)}}
    return changed
