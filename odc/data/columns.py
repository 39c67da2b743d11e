"""Which of a row's columns holds which field."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

from odc.data.keys import Findings
from odc.data.rows import Row, RowError
from odc.errors import UsageError, suggest

# Each field, with the other column names that hold it. Of several in one row, the first is taken.
_FIELDS = {
    "input_ids": (),
    "labels": (),
    "attention_mask": (),
    "loss_mask": (
        "completion_mask",
        "assistant_masks",
        "assistant_mask",
        "assistant_tokens_mask",
        "response_mask",
    ),
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction", "question", "query", "problem"),
    "input": ("context",),
    "completion": ("output", "response", "solution", "answer"),
    "system": ("system_prompt",),
    "history": (),
    "tools": ("functions",),
    "text": (),
    "chosen": ("chosen_response", "response_chosen", "preferred_output", "chosen_messages"),
    "rejected": ("rejected_response", "response_rejected", "non_preferred_output", "rejected_messages"),
    "group": (),
    "reward": (),
    "ground_truth": (),
    "chat_template_kwargs": (),
}
_FIELD_OF = {name: field for field, others in _FIELDS.items() for name in (field, *others)}
_SOURCES = ("input_ids", "messages", "prompt", "text")
_MAY_BE_NULL = ("input", "system", "history", "tools", "chat_template_kwargs")


@functools.lru_cache(maxsize=256)
def fold(name: str) -> str:
    """Makes "Input IDs " and "input_ids" one name."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def mapped_fields(columns: Mapping[str, str]) -> dict[str, str]:
    """`data.columns`, checked, and keyed by each field's main name."""
    mapped: dict[str, str] = {}
    for name, column in columns.items():
        if name not in _FIELD_OF:
            raise UsageError(
                f"Unknown key data.columns.{name}. Keys are fields and values are your columns, "
                f"as in data.columns.prompt=article. {suggest(name, _FIELDS)}"
            )
        if mapped.setdefault(_FIELD_OF[name], column) != column:
            raise UsageError(f"data.columns names two columns for the field {_FIELD_OF[name]}. Keep one.")
    return mapped


def is_column(name: str, mapped: Mapping[str, str]) -> bool:
    return fold(name) in _FIELD_OF or fold(name) in map(fold, mapped.values())


class Fields:
    """One row, read by field. A null counts as absent. What was never read can be reported afterwards."""

    def __init__(self, row: Row, mapped: Mapping[str, str], ignored: frozenset[str] = frozenset()) -> None:
        self.findings = Findings(ignored)
        self.typed = row.typed
        self.mapped = mapped
        self.used: list[str] = []
        self._values = values = row.values
        self._columns: dict[str, str] = {}
        for column in itertools.filterfalse(self.findings.ignores, values):
            other = self._columns.setdefault(fold(column), column)
            if other != column and is_column(column, mapped):
                raise RowError(f"the columns {other!r} and {column!r} have the same name. Rename one.")
        self._found = {field: self._follow(field, path) for field, path in mapped.items()}
        # Mapping one source of tokens rules out the others, and a mapped column serves no second field.
        ruled_out = _SOURCES if any(source in mapped for source in _SOURCES) else ()
        taken = {fold(path) for path in mapped.values()}
        for name in filter(self._columns.__contains__, _FIELD_OF):
            field, column = _FIELD_OF[name], self._columns[name]
            if values[column] is not None and name not in taken and field not in ruled_out:
                self._found.setdefault(field, (values[column], column))
        if "input" in self and not any(source in self for source in _SOURCES):
            self._found["prompt"] = self._found.pop("input")

    def __contains__(self, field: str) -> bool:
        return field in self._found and self._found[field][0] is not None

    def peek(self, field: str) -> tuple[Any, str]:
        """A field's value, or None, and the name of its column."""
        return self._found.get(field, (None, field))

    def take(self, field: str) -> tuple[Any, str]:
        """`peek`, for a value that will be used."""
        value, column = self.peek(field)
        if value is not None and column not in self.used:
            self.used.append(column)
        return value, column

    def take_all(self, field: str) -> list[tuple[Any, str]]:
        """`take`, for every column that holds the field under one of its names."""
        found = [self.take(field)] if field in self else []
        for name in (field, *_FIELDS[field]):
            value, column = self.other(name), self._columns.get(name, "")
            if value is not None and column not in self.used:
                self.used.append(column)
                found.append((value, column))
        return found

    def other(self, name: str) -> Any:
        """The value, or None, of a column that is no field."""
        return self._values[self._columns[name]] if name in self._columns else None

    def unused(self, keep: str | None = None) -> dict[str, Any]:
        """The columns that were not taken, and the column `keep`."""
        return {name: value for name, value in self._values.items() if name not in self.used or name == keep}

    def listing(self) -> str:
        """A sentence for error messages."""
        names = [f"{key[:40]} (null)" if value is None else key[:40] for key, value in self._values.items()]
        return f"Its columns are: {', '.join(names[:30]) or 'none'}."

    def unrecognised(self, expected: str) -> RowError:
        for column, value in self._values.items():
            first = value[0] if isinstance(value, list) and value else None
            if isinstance(first, dict) and any(_FIELD_OF.get(fold(key)) in _SOURCES for key in first):
                return RowError(f"the rows are wrapped in an object, under {column!r}. Save that list alone.")
        return RowError(
            f"expected the columns {expected}. {self.listing()} Name yours with data.columns, as in "
            "data.columns.text=COLUMN, or data.columns.prompt=COLUMN data.columns.completion=COLUMN."
        )

    def _follow(self, field: str, path: str) -> tuple[Any, str]:
        """The value at COLUMN or COLUMN.KEY.KEY."""
        first, *keys = [path] if fold(path) in self._columns else path.split(".")
        column = self._columns.get(fold(first))
        value = self._values[column] if column is not None else None
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if column is None or (value is None and field not in _MAY_BE_NULL):
            raise RowError(f"data.columns.{field}={path}, but the row has no such value. {self.listing()}")
        return value, path if keys else column
