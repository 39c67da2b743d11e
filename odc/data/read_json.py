"""Streams JSON Lines, JSON arrays and runs of indented objects, whatever the file is called."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from odc.data.rows import (
    JSON,
    MAX_DEPTH,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    RowError,
    brief,
    check_decoded,
    check_depth,
    count_brackets,
)
from odc.errors import UsageError

_BLOCK = 2**20
# Files that were joined with `cat` carry byte-order marks between their rows.
_BLANK = re.compile(r"[\s\ufeff]*")


def read_json(text: TextIO, name: str) -> Iterator[Row]:
    stream = _Stream(text, name)
    try:
        while first := stream.peek():
            if first == "[":
                yield from _array(stream)
            else:
                yield stream.row()
    except RowError as error:
        raise UsageError(f"{name}, line {stream.line}: {error}") from None


def _array(stream: "_Stream") -> Iterator[Row]:
    stream.skip()
    count = 0
    while (following := stream.peek()) != "]":
        if not following:
            raise RowError("the file ends before the array's closing `]`. Was it cut short?")
        count += 1
        row = stream.row()
        yield row._replace(place=f"{row.place} (row {count})")
        if (following := stream.peek()) == ",":
            stream.skip()
        elif following not in ("]", ""):
            raise RowError(f"invalid JSON: expected `,` or `]` after row {count}, got {following!r}.")
    stream.skip()


class _Stream:
    """A window on the text, with the line that it has reached."""

    def __init__(self, text: TextIO, name: str) -> None:
        self.line = 1
        self._text = text
        self._name = name
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        skipped = 0
        while True:
            blank = _BLANK.match(self._buffer, self._at)
            assert blank is not None
            if (skipped := skipped + blank.end() - self._at) > MAX_ROW_SIZE:
                raise RowError(
                    f"blank space goes on for over the limit of {MAX_ROW_SIZE:,} characters. Remove it."
                )
            self._advance(blank.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def row(self) -> Row:
        values, end = self._decode()
        source = self._buffer[self._at : end]
        if len(source) > MAX_ROW_SIZE:
            raise RowError(TOO_LARGE)
        if not isinstance(values, dict):
            raise RowError(f'a row must be an object, such as {{"text": ...}}, got {brief(values)}.')
        check_decoded(source)
        if count_brackets(source) > MAX_DEPTH:
            check_depth(values)
        row = Row(values, f"{self._name}, line {self.line}", len(source))
        self._advance(end)
        return row

    def _decode(self) -> tuple[object, int]:
        while True:
            try:
                return JSON.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise RowError(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A value that the window cuts fails close to the cut, or as an open string.
                cut = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated string")
                if cut and len(self._buffer) - self._at > MAX_ROW_SIZE:
                    raise RowError(TOO_LARGE) from None
                if cut:
                    count_brackets(self._buffer, self._at)
                if not (cut and self._read_more()):
                    raise RowError(self._explain(error)) from None
            except ValueError as error:
                raise RowError(f"invalid JSON: {error}.") from None

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._buffer.count("\n", self._at, error.pos)
        near = self._buffer[max(self._at, error.pos - 20) : error.pos + 20]
        later = f" on line {line}" if line > self.line else ""
        return f"invalid JSON: {error.msg.removesuffix(' at')}{later}, near {near!r}."

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of a large row linear. The last read goes just past the limit.
        held = len(self._buffer) - self._at
        count = held if 2 * held + _BLOCK < MAX_ROW_SIZE else MAX_ROW_SIZE + 1 - held
        if more := self._text.read(max(_BLOCK, count)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
