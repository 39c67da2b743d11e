import csv
import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from odc.data import files, read_json, read_parquet, read_tables
from odc.data.columns import is_column
from odc.data.files import read_rows
from odc.data.rows import MAX_BRACKETS, MAX_DEPTH, MAX_ROW_SIZE
from odc.errors import UsageError
from tests.data.helpers import turns

ROWS = [
    {"question": 'Say "é", twice;\nthen stop', "answer": "é\té 🙂"},
    {"question": "007", "answer": " NA\u2028b"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink, row_group_size=1)
    return sink.getvalue()


SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n").rstrip(),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "lines.json": LINES,
    "no-suffix": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "rows.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "rows.parquet": parquet(ROWS),
    "rows.parquet.gz": gzip.compress(parquet(ROWS), mtime=0),
    "plain.csv": table(),
    "ROWS.CSV.GZ": gzip.compress(table().encode(), mtime=0),
    "tabs.tsv": table("\t"),
    "excel.csv": ("sep=;\n" + table(";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": table("\t").encode("utf-16"),
    "headers.csv": table(header=("Question ", "ANSWER"), quoting=csv.QUOTE_ALL),
    "title.csv": "Questions, final\n\nExported today,\n" + table(),
    "title-is-a-column.csv": "Question\n" + table(";"),
    "blank-rows.csv": "\n" + table() + ",\n\n",
    "joined.csv": table() + "question,answer\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(load, name):
    assert load(SAVED[name], name).fingerprint == load(ROWS).fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n{"text": "c"}', "line 3: invalid JSON"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}', "line 1: invalid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: invalid JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' appears twice"),
        ("a.jsonl", '{"text": "a"}\n"b"', "line 2: a row must be an object"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"text": "é"}'.encode("cp1252"),
            "line 2: the byte 0xE9 is not valid UTF-8",
        ),
        ("a.jsonl", '{"text": []}\n{', "line 1: text must be text"),
        ("a.jsonl", '{"text": ' + "1" * 5000 + "}", "line 1: invalid JSON"),
        ("a.jsonl", " \n", "has no rows"),
        ("a.json", '[{"text": "a"},\n {"text": []}]', r"line 2 \(row 2\)"),
        ("a.json", '[{"text": "a"}', "ends before the array's closing"),
        ("a.json", '[{"text": "a"} {"text": "a"}]', "expected `,`"),
        ("a.csv", 'text,id\n"a\nb",1\nc,d,2\n', "line 4: the row has 3 cells and the header has 2"),
        ("a.csv", "text,id\na\n", "line 2: the row has 1 cells"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: broken quoting"),
        ("a.csv", "text,text\na,b\n", "'text' appears twice"),
        ("a.csv", "a;b\n1;2\n", "columns are: a, b"),
        ("a.csv", "text\né\n".encode("cp1252"), "line 2: the byte 0xE9"),
        ("a.csv", "text\n", "has no rows"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
        ("a.txt", "Once upon a time", "is not JSON Lines"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Cannot read"),
        ("a.parquet", parquet(ROWS)[:-9], "as Parquet"),
        ("a.parquet", parquet([{"text": "a"}, {"text": None}]), r"row 2: .*text \(null\)"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_names_the_cause(load, name, content, message):
    with pytest.raises(UsageError, match=rf"{name}.*{message}|{message}.*{name}"):
        load(content, name)


def test_rows_may_straddle_any_read(tmp_path, monkeypatch):
    rows = [{"text": "🙂\n" * n, "more": [True, None, -1.5e-7, {}]} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    for block in range(1, 40):
        monkeypatch.setattr(read_json, "_BLOCK", block)
        assert [row.values for row in read_rows(tmp_path / "a.json", bool)] == rows


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", 'text\n"')])
def test_the_limit_on_size(load, name, start):
    with pytest.raises(UsageError, match="over the limit of 33,554,432 characters"):
        load(start + "a" * (MAX_ROW_SIZE + 1), name)


def test_the_limit_on_nesting(load):
    def nested(depth):
        return '{"text": "a b", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert len(load(nested(MAX_DEPTH))) == 1
    for content in (nested(MAX_DEPTH + 1), nested(10**6), [{"messages": "[" * 10**6}]):
        with pytest.raises(UsageError, match=r"line 1: .*more than 64 levels"):
            load(content)


def test_long_cells_and_json_in_cells(load):
    assert load('text\n"' + "a," * 70_000 + '"\n', "a.csv").report.longest == 140_001
    assert load('input_ids\n"[1, 2]"\n', "a.csv")[0].input_ids.tolist() == [1, 2]
    cell = json.dumps(turns("a")).replace('"', '""')
    expected = load([{"messages": turns("a", "b")}]).fingerprint
    assert load(f'prompt,completion\n"{cell}",b\n', "a.csv").fingerprint == expected
    with pytest.raises(UsageError, match="not valid JSON"):
        load(f'prompt,completion\n"{turns("a")}",b\n', "a.csv")


def test_a_header_is_told_from_a_title_and_from_data(load):
    assert load("My notes\n\ntext\na b\n", "a.csv").fingerprint == load([{"text": "a b"}]).fingerprint
    expected = load([{"text": "question"}]).fingerprint
    assert load("text,label\nquestion,answer\n", "a.csv").fingerprint == expected


def read(path, content):
    """The values of a file's rows, and what else was counted."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    notes = {}
    return [row.values for row in read_rows(path, lambda name: is_column(name, {}), notes)], notes


@pytest.mark.parametrize(
    ("name", "separator"), [("sentence", " | "), *(("text", s) for s in (" | ", *"|;\t"))]
)
@pytest.mark.parametrize("above", [["One.", "Two."], ["One.", "Two.", "Three."]])
def test_a_row_that_looks_like_a_header_stays_a_row(tmp_path, name, separator, above):
    lines = [*above, f"Question{separator}Answer", f"What is 3+4?{separator}7"]
    assert read(tmp_path / "a.csv", "\n".join([name, *lines])) == ([{name: line} for line in lines], {})


def test_the_first_row_may_look_like_a_header(tmp_path):
    assert read(tmp_path / "a.csv", "text\nQuestion | Answer\n")[0] == [{"text": "Question | Answer"}]
    with pytest.raises(UsageError, match="either line 1 or line 2 could be the header"):
        read(tmp_path / "a.csv", "Text\nprompt;completion\na;b\n")
    with pytest.raises(UsageError, match="line 3: the row has 2 cells"):
        read(tmp_path / "a.csv", "text\nOne.\nquestion,answer\na,b\n")


@pytest.mark.parametrize("names", [("prompt", "completion"), ("ask", "reply")])
def test_a_table_in_a_cell_stays_in_it(tmp_path, names):
    cell = "Here:\n| Question | Context | Answer |\n|---|---|---|"
    rows, notes = read(tmp_path / "a.csv", f'{",".join(names)}\nShow it.,"{cell}"\n3+4?,7\n')
    assert rows == [dict(zip(names, cells, strict=True)) for cells in (("Show it.", cell), ("3+4?", "7"))]
    assert not notes


def test_the_separator_of_one_column_follows_the_name_or_the_hint(tmp_path):
    for name, top in (("a.tsv", ""), ("a.csv", "sep=;\n")):
        assert read(tmp_path / name, f"{top}text\nYes, and,\n") == ([{"text": "Yes, and,"}], {})


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("text\na b\ntext\n", "1 skipped as a repeat of the table's header"),
        ("Notes\nToday\n\ntext\na b\n", "2 skipped as a title"),
        ("Notes\nToday\nid;text\n1;a b\n", "2 skipped as a title"),
        ("# one\n# two\nid;text\n1;a b\n", "2 skipped as a title"),
        (",text\n0,a b\n", "1 with a cell that is not used, since its column has no name"),
    ],
)
def test_what_a_table_holds_besides_its_rows_is_reported(load, content, note):
    dataset = load(content, "a.csv")
    assert dataset.fingerprint == load([{"text": "a b"}]).fingerprint
    assert note in str(dataset.report)


def test_the_limits_on_blank_space(tmp_path, monkeypatch):
    monkeypatch.setattr(read_tables, "MAX_ROW_LINES", 100)
    assert len(read(tmp_path / "a.csv", "text\n" + ("\n" * 99 + "a\n") * 3)[0]) == 3
    for filler in ("\n", ",\n", "text\n"):
        with pytest.raises(UsageError, match="over the limit of 100 lines"):
            read(tmp_path / "a.csv", "text\n" + filler * 101)
    with pytest.raises(UsageError, match="no header in the first 20 lines"):
        read(tmp_path / "a.csv", "\n" * 20 + "text\na\n")
    with pytest.raises(UsageError, match="blank space goes on for over the limit of 33,554,432"):
        read(tmp_path / "a.jsonl.gz", gzip.compress(b"\n" * 2**20) * 33)


def test_the_limit_on_what_gzip_unpacks_to(tmp_path):
    mebibyte = gzip.compress(b'{"text": "a"}\n'.ljust(2**20))
    with pytest.raises(UsageError, match="unpacks to over the limit of 256 MiB"):
        read(tmp_path / "a.jsonl.gz", mebibyte * (files.MAX_GZIP_RATIO + 1))


@pytest.mark.parametrize("end", ["]}", ""])
def test_the_limit_on_brackets(tmp_path, end):
    with pytest.raises(UsageError, match="over the limit of 2,097,152 opening brackets"):
        read(tmp_path / "a.jsonl", '{"x": ["' + "[" * MAX_BRACKETS + '"' + end)


def test_a_small_parquet_file_cannot_take_much_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(read_parquet, "DECODER_MEMORY", 2**27)
    # A kilobyte that stands for 4 GiB, though its metadata says 1 MiB.
    repeats = pyarrow.DictionaryArray.from_arrays(np.zeros(2**12, np.int32), ["a" * 2**20])
    table = pyarrow.table({"text": pyarrow.ListArray.from_arrays([0, len(repeats)], repeats)})
    sink = io.BytesIO()
    pyarrow.parquet.write_table(table, sink, compression="zstd", store_schema=False, write_statistics=False)
    with pytest.raises(UsageError, match=r"row 1: .*limit of 128 MiB of memory"):
        read(tmp_path / "a.parquet", sink.getvalue())


def test_the_limit_on_a_parquet_row(tmp_path, monkeypatch):
    monkeypatch.setattr(read_parquet, "MAX_ROW_SIZE", 100)
    with pytest.raises(UsageError, match="row 2: the row is over the limit"):
        read(tmp_path / "a.parquet", parquet([{"text": "a"}, {"text": "a" * 101}]))


def test_a_parquet_column_that_appears_twice_is_refused(tmp_path):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], names=["text", "text"]), sink)
    with pytest.raises(UsageError, match="'text' appears twice"):
        read(tmp_path / "a.parquet", sink.getvalue())


def test_parquet_does_not_mix_the_arguments_of_different_calls(load):
    rows = [
        {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": given}]}]}
        for given in ({"x": 1}, {"y": "z"})
    ]
    expected = load(rows, chat_template="chatml").fingerprint
    assert load(parquet(rows), "a.parquet", chat_template="chatml").fingerprint == expected


def test_folders_and_globs_are_read_in_name_order(load, tmp_path):
    folder = tmp_path / "set [1]"
    (folder / "b").mkdir(parents=True)
    (folder / "b" / "train.parquet").write_bytes(parquet(ROWS[1:]))
    (folder / "a-train.jsonl").write_text(json.dumps(ROWS[0]))
    for other in ("README.md", "dataset_info.json", "._a.jsonl"):
        (folder / other).write_text("not data")
    assert load(folder).fingerprint == load(ROWS).fingerprint

    (folder / "test.jsonl").write_text(LINES)
    with pytest.raises(UsageError, match="both train and test files"):
        load(folder)
    assert load(tmp_path / "set*/**/*train*").fingerprint == load(ROWS).fingerprint


def test_paths_without_data(load, tmp_path):
    with pytest.raises(UsageError, match=r"data\.path: .*nope\.jsonl does not exist"):
        load(tmp_path / "nope.jsonl")
    with pytest.raises(UsageError, match="holds no data file"):
        load(tmp_path)


def test_stray_quotes_in_a_tsv_file_do_not_merge_rows(load):
    with pytest.raises(UsageError, match="line 2: a quote opens here and closes on a later line"):
        load('text\tlabel\n"Hi she said\t1\nfoo\t0\nbar"\t1\nz\t1\n', name="rows.tsv")
    assert len(load('text\tlabel\n"Hi she said\nfoo"\t1\nz\t1\n', name="rows.tsv")) == 2
