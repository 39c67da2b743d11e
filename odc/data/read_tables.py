"""Streams CSV and TSV. The `csv` module reads them, because pyarrow's reader cannot name lines."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

from odc.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row, RowError, check_decoded
from odc.errors import UsageError

MAX_ROW_LINES = 2**20
"""With the blank rows above it. A spreadsheet can save this many rows, less its header."""
HEADER_LINES = 20

_QUOTING = "Put quotes around a cell that holds the separator or a line break, and double the quotes in it."
_TITLE = "skipped as a title above the table's header"
_REPEATED = "skipped as a repeat of the table's header"
_UNNAMED = "with a cell that is not used, since its column has no name"


class _Header(NamedTuple):
    """A row near the top of the file, read as if it were the header."""

    line: int
    delimiter: str
    padded: bool
    """Whether a space follows the separator. Only then is such a space padding in other rows too."""
    known: int
    """How many of its cells name a column that ODC knows."""
    widths: dict[str, int]
    """How many cells it fills, under each separator."""
    is_comment: bool
    titles: int
    """How many rows stand above it."""
    blanks: int
    """How many blank rows do."""

    @property
    def width(self) -> int:
        return self.widths[self.delimiter]

    @property
    def may_be_prose(self) -> bool:
        """Whether it is written as tables inside text are, with a space after each bar."""
        return self.delimiter == "|" and self.padded


def read_csv(
    text: TextIO, name: str, usual_delimiter: str, is_column: Callable[[str], bool], notes: dict[str, int]
) -> Iterator[Row]:
    """The rows under the header. Whatever else holds text is counted in `notes`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))

    def fits(header: _Header) -> bool:
        try:
            list(itertools.islice(_rows(text, name, header, {}), HEADER_LINES))
        except UsageError:
            return False
        return True

    if candidates := _candidates(text.read(2**20), usual_delimiter, is_column):
        header = _choose(candidates, fits, name)
        if header.titles:
            notes[_TITLE] = notes.get(_TITLE, 0) + header.titles
        yield from _rows(text, name, header, notes)
    elif text.seek(0) == 0 and text.read(MAX_ROW_SIZE).strip() + text.read(1):
        raise UsageError(f"{name}: there is no header in the first {HEADER_LINES} lines, which is the limit.")


def _candidates(top: str, usual_delimiter: str, is_column: Callable[[str], bool]) -> list[_Header]:
    """Each row of the first lines, under the separator that makes the most known columns of it."""
    lines = list(itertools.islice(io.StringIO(top), HEADER_LINES))
    delimiters = dict.fromkeys(usual_delimiter + ",\t;|")
    if lines and (hint := re.fullmatch(r'"?sep=([^"\n])"?[\s,;]*', lines[0])):  # Excel's convention
        lines[0], delimiters = "\n", {hint[1]: None}
    rows: dict[int, dict[str, list[str]]] = {}
    for delimiter in delimiters:
        reader, line = csv.reader(lines, delimiter=delimiter), 1
        for cells in reader:
            rows.setdefault(line, {})[delimiter] = cells
            line = reader.line_num + 1
    candidates: list[_Header] = []
    blanks = 0
    for line, readings in rows.items():
        widths = {each: sum(bool(cell.strip()) for cell in cells) for each, cells in readings.items()}
        blanks += not all(widths.values())
        # A line that some separator puts inside a quoted cell is no header, and neither is a blank row.
        if len(readings) < len(delimiters) or not all(widths.values()):
            continue
        known = {each: sum(is_column(cell.strip(' "')) for cell in cells) for each, cells in readings.items()}
        best = max(readings, key=lambda each: (known[each], len(readings[each])))
        padded = any(cell.startswith(" ") for cell in readings[best][1:])
        is_comment = lines[line - 1].startswith("#")
        candidates.append(
            _Header(line, best, padded, known[best], widths, is_comment, len(candidates), blanks)
        )
    return candidates


def _choose(candidates: list[_Header], fits: Callable[[_Header], bool], name: str) -> _Header:
    """The first row that names known columns, if the rows above it can only be titles. Else the first row.

    `fits` tells whether the rows below a header can be read under it.
    """
    # A row of data may hold a column's name too, so a header is wider than any title, or all names.
    named = [
        each
        for each in candidates
        if each.known == each.width
        or (each.known and all(up.widths[each.delimiter] < each.width for up in candidates[: each.titles]))
    ]
    header, *later = named or candidates[:1]
    if later and (below := later[0]).titles == header.titles + 1 and below.width > header.width:
        if not fits(header):
            return below  # The title itself holds a column's name.
        if below.known > 1 and not below.may_be_prose and fits(below):
            raise UsageError(
                f"{name}: either line {header.line} or line {below.line} could be the header. "
                "Delete the first if it is a title, or put quotes around the second if it is one cell."
            )
    above = [each for each in candidates[: header.titles] if not each.is_comment]
    # Several rows that lead to this one without a gap, and make a table with it, are that table.
    no_gap = len(above) > 1 and above[0].blanks == header.blanks
    if no_gap and (header.may_be_prose or header.width <= above[0].width) and fits(above[0]):
        return above[0]
    return header


def _rows(text: TextIO, name: str, header: _Header, notes: dict[str, int]) -> Iterator[Row]:
    line, size, line_count = header.line, 0, 0

    def lines() -> Iterator[str]:
        nonlocal size, line_count
        while each := text.readline(MAX_ROW_SIZE + 1):
            size, line_count = size + len(each), line_count + 1
            if size > MAX_ROW_SIZE:
                raise RowError(f"{TOO_LARGE} Blank rows above it count too. Or is a quote left open?")
            if line_count > MAX_ROW_LINES:
                raise RowError(
                    f"the row, with the blank rows above it, is over the limit of {MAX_ROW_LINES:,} lines. "
                    "Remove blank rows, or close a quote that is left open."
                )
            check_decoded(each)
            yield each

    text.seek(0)
    body = itertools.islice(lines(), header.line - 1, None)
    reader = csv.reader(body, delimiter=header.delimiter, strict=True, skipinitialspace=header.padded)
    try:
        names = _names(next(reader, []))
        line, size, line_count = header.line + reader.line_num, 0, 0
        unnamed = [index for index, each in enumerate(names) if not each]
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                    raise RowError(
                        f"the row has {len(cells)} cells and the header has {len(names)}. {_QUOTING}"
                    )
                if header.delimiter == "\t" and _are_several_rows(cells):
                    raise RowError(
                        "a quote opens here and closes on a later line, but each line between could be a row "
                        f"of its own. {_QUOTING} If it is one row, save the file as CSV."
                    )
                # Files that were joined with `cat` repeat their header and their byte-order mark.
                if all(
                    cell.strip().lstrip("\ufeff") == each for cell, each in zip(cells, names, strict=False)
                ):
                    notes[_REPEATED] = notes.get(_REPEATED, 0) + 1
                else:
                    if any(cells[index].strip() for index in unnamed):
                        notes[_UNNAMED] = notes.get(_UNNAMED, 0) + 1
                    values = {each: cell for each, cell in zip(names, cells, strict=False) if each}
                    yield Row(values, f"{name}, line {line}", size, typed=False)
                    size = line_count = 0
            line = header.line + reader.line_num
    except csv.Error as error:
        raise UsageError(f"{name}, line {line}: broken quoting ({error}). {_QUOTING}") from None
    except RowError as error:
        raise UsageError(f"{name}, line {line}: {error}") from None


def _are_several_rows(cells: list[str]) -> bool:
    """Whether every line of a row is as wide as the row. Many programs write TSV without quoting."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _names(cells: list[str]) -> list[str]:
    """The header's names, without the empty cells that a spreadsheet saves after them."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    if repeated := [each for each, count in Counter(names).items() if each and count > 1]:
        raise RowError(f"the column {repeated[0]!r} appears twice. Rename one.")
    return names
