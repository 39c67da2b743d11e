"""What is written is what is read, for generated rows. Every run generates the same ones."""

import contextlib
import csv
import io
import json
import re

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from odc.data import read_json
from odc.errors import UsageError
from tests.data.test_files import parquet, read

quick = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

PIECES = [",", ";", "|", "\t", '"', "\n", " ", "#", "a", "é🙂", "text", "Question", "Answer", "sep=;"]
cells = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(cells, inner, max_size=3),
    max_leaves=6,
)


@settings(quick, max_examples=300)
@given(
    names=st.sampled_from([["text"], ["id", "text"], ["prompt", "completion"], ["question", "a", "answer"]]),
    table=st.lists(st.tuples(cells, cells, cells), max_size=6),
    delimiter=st.sampled_from(",;|\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=encodings,
)
def test_a_table_is_read_as_written(tmp_path, names, table, delimiter, ending, encoding):
    rows = [list(row[: len(names)]) for row in table]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter if len(names) > 1 else ",", lineterminator=ending)
    writer.writerows([names, *rows])
    filled = [row for row in rows if "".join(row).strip()]
    # A lone name above a row of names is refused, since it may be a title.
    assume(len(names) > 1 or not filled or len(re.findall("text|Question|Answer", filled[0][0])) < 2)
    found, notes = read(tmp_path / "a.csv", text.getvalue().encode(encoding))
    kept = [row for row in filled if [cell.strip() for cell in row] != names]
    assert found == [dict(zip(names, row, strict=True)) for row in kept]
    assert sum(notes.values()) == len(filled) - len(kept)


@quick
@given(
    rows=st.lists(st.dictionaries(cells, values, max_size=3), min_size=1, max_size=4),
    as_array=st.booleans(),
    style=st.fixed_dictionaries({"indent": st.sampled_from([None, 1]), "ensure_ascii": st.booleans()}),
    encoding=encodings,
    block=st.integers(1, 50),
)
def test_json_is_read_as_written(tmp_path, monkeypatch, rows, as_array, style, encoding, block):
    monkeypatch.setattr(read_json, "_BLOCK", block)
    text = "".join(json.dumps(each, **style) + "\n" for each in ([rows] if as_array else rows))
    assert read(tmp_path / "a.json", text.encode(encoding))[0] == rows


@settings(quick, max_examples=4)
@given(st.lists(st.fixed_dictionaries({"text": st.text(), "ids": st.lists(st.integers(0, 9))}), min_size=2))
def test_parquet_is_read_as_written(tmp_path, rows):
    assert read(tmp_path / "a.parquet", parquet(rows))[0] == rows


@quick
@given(at=st.integers(0, 40), cut=st.integers(0, 4), junk=st.binary(max_size=3) | cells.map(str.encode))
def test_damaged_json_lines_are_refused_or_read_as_the_json_module_does(tmp_path, at, cut, junk):
    whole = b'{"text": "a\\n", "x": [1.5, null]}\n{"y": {}}\n'
    content = whole[:at] + junk + whole[at + cut :]
    with contextlib.suppress(UsageError):
        rows, _ = read(tmp_path / "a.jsonl", content)
        text, decoder = content.decode().strip(), json.JSONDecoder()
        for row in rows:
            expected, end = decoder.raw_decode(text)
            assert row == expected
            text = text[end:].strip()
        assert not text
