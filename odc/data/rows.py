"""What every reader yields, and the limits on it."""

import json
import reprlib
from typing import Any, NamedTuple

MAX_ROW_SIZE = 32 * 2**20
MAX_DEPTH = 64
MAX_BRACKETS = 2**21

TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, which is the limit."


class Row(NamedTuple):
    values: dict[str, Any]
    place: str
    """For messages, such as "train.jsonl, line 7"."""
    size: int
    """About how many characters it holds."""
    typed: bool = True
    """False for CSV, where a list can only be written as text."""


class RowError(Exception):
    """What is wrong with a row. Whoever knows the row's place turns this into a `UsageError`."""


def brief(value: Any) -> str:
    """A value, short enough for a message."""
    return "null" if value is None else reprlib.repr(value)


def check_depth(value: Any, room: int = MAX_DEPTH) -> None:
    if room == 0:
        raise RowError(TOO_DEEP)
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, dict | list):
            check_depth(child, room - 1)


def count_brackets(text: str, start: int = 0) -> int:
    """The most lists and objects that JSON text can hold. Each takes far more memory than its brackets."""
    count = text.count("{", start) + text.count("[", start)
    if count > MAX_BRACKETS:
        raise RowError(
            f"the row is over the limit of {MAX_BRACKETS:,} opening brackets. Split it into several."
        )
    return count


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        last = {key: index for index, (key, _) in enumerate(pairs)}
        repeated = next(key for index, (key, _) in enumerate(pairs) if last[key] != index)
        raise RowError(f"the key {brief(repeated)} appears twice in one object. Keep one.")
    return values


JSON = json.JSONDecoder(object_pairs_hook=_unique_keys)


def unpack(value: Any, name: str) -> Any:
    """`value`, parsed if it is a string: tables, and many exporters, store lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    count_brackets(value)
    try:
        parsed = JSON.decode(value)
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        raise RowError(f"{name} is text that is not valid JSON ({error}): {brief(value)}.") from None
    if isinstance(parsed, dict | list):
        check_depth(parsed)
    return parsed


def check_decoded(text: str) -> None:
    """Refuse the escapes that stand for bytes which did not decode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte = ord(text[error.start]) & 0xFF
        raise RowError(f"the byte 0x{byte:02X} is not valid UTF-8. Save the file as UTF-8.") from None
