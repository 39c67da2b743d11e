"""Reads and writes the YAML of config files, settings and flags, within limits."""

import json
import re
from typing import Any

import yaml

from odc.errors import UsageError
from odc.limits import MAX_NESTING, MAX_WHOLE_NUMBER

MAX_CHARACTERS = 2**20
MAX_VALUES = 20_000
MAX_DIGITS = 100


class _Loader(yaml.SafeLoader):
    """An alias counts as what it stands for, since whoever copies or prints the result pays for that."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0
        self._open: set[str | None] = set()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if event.anchor in self._open:
                raise _error(f"the alias *{event.anchor} is part of what it stands for", event)
            self._count_copy(node, self._depth, event)
            return node
        self._count(getattr(event, "value", ""), self._depth, event)
        self._depth += 1
        self._open.add(event.anchor)
        node = super().compose_node(parent, index)
        self._open.discard(event.anchor)
        self._depth -= 1
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return node

    def _count_copy(self, node: Any, depth: int, alias: yaml.Event) -> None:
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._count(node.value if is_scalar else "", depth, alias)
        for entry in () if is_scalar else node.value:
            for child in entry if isinstance(entry, tuple) else (entry,):
                self._count_copy(child, depth + 1, alias)

    def _count(self, text: str, depth: int, event: yaml.Event) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_NESTING:
            raise _error(f"it is nested over the limit of {MAX_NESTING} levels", event)
        for count, limit, what in (
            (self._values, MAX_VALUES, "keys and values"),
            (self._characters, MAX_CHARACTERS, "characters"),
        ):
            if count > limit:
                raise _error(f"with any aliases written out, it is over the limit of {limit:,} {what}", event)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind in ("int", "float") and len(node.value) > MAX_DIGITS:
            raise _error(f"a number is over the limit of {MAX_DIGITS} digits", node)
        try:
            value = super().construct_object(node, deep)
        # PyYAML's constructors assume text that fits the tag, and `!!bool maybe` does not.
        except (ValueError, LookupError, AttributeError, TypeError):
            raise _error(f"this is not a valid {kind}. If it is text, put it in quotes", node) from None
        if isinstance(value, int) and abs(value) > MAX_WHOLE_NUMBER:
            raise _error(f"{value} is over the limit of {MAX_WHOLE_NUMBER:,} for a whole number", node)
        return value


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


# PyYAML reads 1e-5, which has no dot, as text.
for _each in (_Loader, _Dumper):
    _each.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """PyYAML would keep the last and say nothing."""
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise _error(f"{key.value!r} is set twice", key)
            seen.add(key.value)


def _error(problem: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


def parse_yaml(text: str | bytes, where: str) -> Any:
    """The value of a file's bytes, or of an argument's text. `where` names it in messages."""
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{where} is over the limit of {MAX_CHARACTERS:,} characters.")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = (
            f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        )
        raise UsageError(f"{where}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(f"{where} is not YAML: {str(error).splitlines()[0]}.") from None


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(json.loads(json.dumps(values, default=str)), Dumper=_Dumper, sort_keys=False)
