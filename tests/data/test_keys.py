"""Every key of a row, a message or a part is used, named in the report, or refused."""

import pytest

from odc.data import IGNORE
from odc.errors import UsageError
from tests.data.helpers import CHATML, targets, turns

END = "<|im_end|>"
IDS = [11, 12, 13, 14, 15, 16]


def retried(**first):
    messages = turns("a", "no", "b", "yes")
    messages[1] |= first
    return {"messages": messages}


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


@pytest.mark.parametrize(
    "name",
    ["loss", "loss_mask", "trainable", "loss_weight", "train", "stepLossMask", "is_trainable", "loss_scale"],
)
def test_switches_of_other_trainers_are_honoured(load, tokenizer, name):
    rows = [retried(**{name: value}) for value in (0, 0.0, False, "false", 1, 1.0, True, None)]
    assert [targets(tokenizer, sample) for sample in load(rows)] == [["yes" + END]] * 4 + [
        ["no" + END, "yes" + END]
    ] * 4


@pytest.mark.parametrize(
    "keys",
    [
        {"masked": True},
        {"mask": 0},
        {"mask_loss": True},
        {"ignore": True},
        {"noLoss": True},
        {"label": False},
        {"loss_weight": 0.5},
        {"train": "last"},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"meta": {"loss_mask": 0}},
        {"good_for_sft": False},
        {"images": ["a.png"]},
        {"attachments": [{"name": "a", "url": "b.JPG"}]},
        {"mask": "all"},
        {"metadata": {"mask": True}},
    ],
    ids=str,
)
def test_a_key_of_a_message_that_may_change_its_meaning_is_refused_until_ignored(load, keys):
    (name,) = keys
    with pytest.raises(UsageError, match=rf"line 1: .*'{name}'.*data\.ignored_keys=\[{name}\]"):
        load([retried(**keys)])
    dataset = load([retried(**keys)], ignored_keys=(name,))
    assert (dataset.fingerprint, dataset.report.unused_keys) == (load([retried()]).fingerprint, [name])


def test_other_keys_are_named_unless_the_template_reads_them(load):
    row = retried(Author="x", name="Ann", learning_rate=0.1, content=[text("no", cache_control={"a": "b"})])
    assert str(load([row]).report).endswith("not used: cache_control, Author, name, learning_rate")
    with_names = CHATML.replace("m.role }}", "m.role }}{{ m.name }}")
    assert "name" not in load([row], chat_template=with_names).report.unused_keys


def test_keys_of_calls_are_judged_and_links_to_results_are_understood(load):
    def row(**keys):
        calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}, **keys}]}
        return {"messages": [*turns("a"), calling, {"role": "tool", "tool_call_id": "1", "content": "b"}]}

    assert load([row(status="done")], chat_template="chatml").report.unused_keys == ["status"]
    with pytest.raises(UsageError, match=r"a tool call of messages\[1\] has 'train'"):
        load([row(train=False)], chat_template="chatml")


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([text("no\n", train=False), text("yes")], ["yes" + END]),
        ([text("yes"), text(" yes", weight=0), text(" yes")], ["yes", " yes" + END]),
        (
            [{"type": "thinking", "thinking": "yes", "loss": 0}, text("yes")],
            ["<think>\n", "\n</think>\n\nyes" + END],
        ),
        ([text("no", train=False)], []),
    ],
)
def test_parts_that_are_switched_off(load, tokenizer, parts, expected):
    sample = load([{"messages": turns("a", parts)}, retried()], chat_template="chatml")[0]
    assert targets(tokenizer, sample) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (retried(train=True, weight=0), "both on and off"),
        (retried(train=False, content=[text("no", train=True)]), "one of its parts is switched on"),
        (retried(content=[text("no", masked=True)]), "a part of .* may be a mask"),
        (
            {"messages": [{"role": "user", "content": "a", "train": True}, *turns("b", "c")]},
            "only an assistant's turns",
        ),
        ({**retried(), "sample_weight": 2.5}, "'sample_weight' must be 0 or 1"),
        ({**retried(), "loss_mask": [0, 0, 0, 1]}, "'loss_mask'.* may be a mask"),
        ({**retried(), "message_weights": [0, 1, 0, 1]}, "may be a mask"),
        ({**retried(), "labels": [0, 0, 0, 1]}, "may be a mask"),
        ({**retried(), "train_on": "last"}, "may be a mask"),
        ({**retried(), "roles_to_train": ["user"]}, "may be a mask"),
        ({**retried(), "skip_turns": [1]}, "may be a mask"),
        ({**retried(), "metadata": {"weight": 0}}, "may be a mask"),
        ({**retried(), "extra_info": {"loss_mask": [0, 1]}}, "may be a mask"),
        ({"prompt": retried(weight=1)["messages"][:3], "completion": "yes"}, "prompt is switched on"),
        ({**retried(), "kto_tag": 0}, "an answer to avoid"),
        ({**retried(), "label": False}, "an answer to avoid"),
        ({"input_ids": IDS, "from_model": [0, 0, 1, 1, 0, 1]}, "'from_model'.* may be a mask"),
        ({"input_ids": IDS, "shifted": [IGNORE, 13, 14, 15, 16, IGNORE]}, "may be a mask"),
        ({"input_ids": IDS, "prompt_length": 2}, "may be a mask"),
        ({"input_ids": IDS, "seq_lengths": [3, 3]}, "Give each sample a row"),
        ({"input_ids": IDS, "cu_seqlens": [0, 2, 6]}, "Give each sample a row"),
        ({"input_ids": IDS, "document_ids": [0, 0, 0, 1, 1, 1]}, "Give each sample a row"),
        ({"input_ids": IDS, "document_ids": [7, 7, 7, 3, 3, 3]}, "Give each sample a row"),
        ({"messages": [{"role": "tool", "content": {"type": "image", "source": {}}}]}, "Only text"),
        ({"messages": [{"role": "tool", "content": [{"type": "image", "data": "x"}]}]}, "Only text"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, row, message):
    with pytest.raises(UsageError, match=message):
        load([row])


@pytest.mark.parametrize("kind", ["sft", "prompts"])
@pytest.mark.parametrize(
    "media",
    [
        {"images": ["a.png"]},
        {"Video": "a.mp4"},
        {"audio_path": "a.wav"},
        {"x": {"bytes": "", "path": "a"}},
        {"image_name": "a.jpg"},
        {"speech": "a.wav"},
        {"extra_info": {"images": ["a/b"]}},
    ],
)
def test_media_are_refused(load, kind, media):
    with pytest.raises(UsageError, match="has media under"):
        load([retried() | media], kind=kind)


def test_columns_that_only_resemble_masks_or_media_are_reported(load):
    columns = {"images": [], "image_id": 3, "train_id": 0, "constraints": [1], "weight": "heavy", "label": 0}
    columns |= {"skip_prompt_formatting": False, "tests_skipped": 0, "learner_level": 3, "media": "NYT"}
    columns |= {"image": "None", "file": "a.py", "metadata": {"loss": 1.3}}
    assert load([retried() | columns]).report.unused_columns == list(columns)
    ids = {"input_ids": IDS, "seq_lengths": [6], "position_ids": list(range(6)), "token_type_ids": [0] * 6}
    assert load([ids]).trained.tolist() == [5]


def test_annotations_of_messages_are_reported(load):
    assert load([retried(toxic=False, redacted=False)]).report.unused_keys == ["toxic", "redacted"]
    unanswered = {"messages": [*turns("a", "b"), {"role": "user", "content": "c", "author": "d"}]}
    assert load([unanswered], turns="each").report.unused_keys == ["author"]


def test_a_switch_on_every_message_is_a_default(load):
    dataset = load([{"messages": [message | {"weight": 1} for message in retried()["messages"]]}])
    assert dataset.fingerprint == load([retried()]).fingerprint
    assert "only the assistant's are trained" in str(dataset.report)


def test_a_row_that_is_switched_off(load):
    dataset = load([{"input_ids": IDS, "weight": weight} for weight in (0, 1.0)])
    assert (dataset.trained.tolist(), dataset.report.untrained) == ([0, 5], 1)
    assert len(load([{"prompt": "a", "weight": weight} for weight in (0, 1)], kind="prompts")) == 1


def test_every_mask_of_a_row_counts(load):
    row = {"input_ids": IDS, "completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [0, 1, 1, 0, 0, 1]}
    assert load([row])[0].labels.tolist() == [IGNORE, IGNORE, 13, IGNORE, IGNORE, 16]


def test_reference_log_probabilities_are_reported_as_unused(load):
    row = {"prompt": "a", "chosen": "yes", "rejected": "no", "ref_chosen_logps": -1.0}
    assert load([row], kind="pairs").report.unused_columns == ["ref_chosen_logps"]


def test_the_report_and_errors_hold_no_control_codes(load):
    report = load([{"text": "a b", "\x1b[2J\nx": "b"}]).report
    assert str(report).endswith("columns not used: \\x1b[2J\\nx")
    with pytest.raises(UsageError, match=r"\\x07\.jsonl, line 1: .*columns are: \\x1b\[2J"):
        load([{"\x1b[2J": "b"}], name="\x07.jsonl")
