import json

import pytest

from odc.cli.data_report import show
from odc.data import DataOptions, load_dataset
from tests.data.helpers import byte_level, tokenizer_of, turns


@pytest.fixture
def printed(tmp_path, capsys):
    def call(rows, as_json=False, kind="sft", **options):
        tokenizer = None if "input_ids" in rows[0] else tokenizer_of(byte_level())
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        options = DataOptions(cache_dir=str(tmp_path), **options)
        dataset = load_dataset(str(tmp_path / "rows.json"), options, tokenizer, None, kind=kind)
        show(dataset, tokenizer, as_json=as_json, samples=2)
        return capsys.readouterr().out

    return call


def test_trained_tokens_are_marked_without_colour(printed):
    out = printed([{"messages": turns("[/bold]\x1b[2J", "yes", "b", "no")}])
    assert "[/bold]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[yes<|im_end|>]]\n" in out
    assert "[[no<|im_end|>]]" in out


def test_statistics_and_what_was_cut(printed):
    out = printed([{"input_ids": [7] * length, "id": 1} for length in (2, 200, 400)], max_length=300)
    assert out.splitlines()[1].split() == ["all", "502", "167", "2", "200", "280", "298", "300"]
    for expected in ("1 cut to 300 tokens", "not used: id", " 7 [[ 7 ]]", "...(119 tokens)..."):
        assert expected in out
    assert "Sample 2" not in out


def test_json_has_one_line_a_row(printed):
    rows = [{"input_ids": [1, 2, n], "labels": [-100, -100, n]} for n in range(5)]
    assert [json.loads(line) for line in printed(rows, as_json=True).splitlines()] == rows


def test_pairs_and_prompts(printed):
    rows = [{"prompt": "a", "chosen": "yes", "rejected": "no", "answer": "42"}]
    assert "[[no<|im_end|>]]" in printed(rows, kind="pairs").partition("Rejected 0")[2]
    assert set(json.loads(printed(rows, True, "pairs"))["chosen"]) == {"input_ids", "labels"}
    assert '"ground_truth": "42"' in printed(rows, kind="prompts")
    assert "trained" not in printed(rows, kind="prompts")
    assert json.loads(printed(rows, True, "prompts"))["ground_truth"] == "42"


def test_names_and_examples_from_the_file_stay_text(printed):
    hostile = "[/bold]\x1b]0;x\x07\n\u202e:smile:$x$"
    messages = turns("a", "b")
    messages[1] |= {f"k{hostile}": "v", "reasoning_content": "[red]\x9bso"}
    out = printed([{"messages": messages, hostile: "v"}])
    shown = "[/bold]\\x1b]0;x\\x07\\n\\u202e:smile:$x$"
    assert f"Columns not used: {shown}\n" in out
    assert f"Keys in messages not used: k{shown}\n" in out
    assert ": '[red]\\x9bso' in message 1." in out
    assert not set(out) & set("\x1b\x07\x9b\u202e")


def test_turns_are_counted_beside_rows(printed):
    assert "Rows: 1 read. Their turns: 2 read, 2 kept" in printed(
        [{"messages": turns(*"abcd")}], turns="each"
    )
