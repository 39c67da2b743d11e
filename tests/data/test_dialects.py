"""Other trainers' and APIs' spellings of conversations, pairs and prompts."""

import json

import pytest

from odc.errors import UsageError
from tests.data.helpers import CHATML, targets, turns

END = "<|im_end|>"
CALL = {"name": "look", "arguments": {"x": 1}}
ASKED, ANSWER = turns("Where?", "Rome")
CALLING = {"role": "assistant", "content": "Wait", "reasoning_content": "so", "tool_calls": [CALL, CALL]}
RESULT = {"role": "tool", "content": "Paris"}


def values(role, **parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts.items()]}


def llama_factory():
    calling = values("assistant", reasoning="so", text="Wait", tool_call=json.dumps(CALL))
    calling["content"].append(calling["content"][-1])
    asked = values("user", text="Where?") | {"loss_weight": 0.0}
    return {"messages": [asked, calling | {"loss_weight": 1.0}, values("tool", text="Paris"), ANSWER]}


def swift():
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    said = {"role": "assistant", "content": "Wait", "reasoning_content": "so"}
    return {"messages": [ASKED, said, call, call, {"role": "tool_response", "content": "Paris"}, ANSWER]}


def responses():
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": '{"x":1}'}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]}
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "so"}]}
    result = {"type": "function_call_output", "call_id": "1", "output": "Paris"}
    return {"prompt": [ASKED], "completion": [thought, said, call, call, result, ANSWER]}


def anthropic():
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {"x": 1}}
    parts = [{"type": "thinking", "thinking": "so"}, {"type": "text", "text": "Wait"}, use, use]
    return {"messages": turns("Where?", parts, [{"type": "tool_result", "content": "Paris"}], "Rome")}


@pytest.mark.parametrize("row", [llama_factory, swift, responses, anthropic])
def test_one_conversation_with_tools_gives_the_same_tokens_in_every_dialect(load, row):
    dataset = load([row()], chat_template="chatml")
    expected = load([{"messages": [ASKED, CALLING, RESULT, ANSWER]}], chat_template="chatml")
    assert dataset.fingerprint == expected.fingerprint
    assert (dataset.report.notes, dataset.report.unused_keys) == ({}, [])


def test_calls_of_ms_swift_become_text_under_a_template_without_calls(load, tokenizer):
    dataset = load(
        [{"messages": [ASKED, {"role": "tool_call", "content": json.dumps(CALL)}, RESULT, ANSWER]}]
    )
    assert targets(tokenizer, dataset[0]) == [
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>{END}",
        "Rome" + END,
    ]
    assert "tool calls written as text" in str(dataset.report)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("a", "b", "c", "yes"), "rejected_response": "no"},
        {"messages": turns("a", "b", "c", "yes"), "rejected_messages": turns("a", "b", "c", "no")},
        {"chosen_messages": turns("a", "b", "c", "yes"), "rejected_messages": turns("a", "b", "c", "no")},
        {"history": [["a", "b"]], "query": "c", "response": "yes", "rejected_response": "no"},
    ],
)
def test_pairs_of_ms_swift_and_llama_factory(load, row):
    expected = {"prompt": turns("a", "b", "c"), "chosen": "yes", "rejected": "no"}
    assert load([row], kind="pairs").fingerprint == load([expected], kind="pairs").fingerprint


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("m.content", "m.content | trim")])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns("a", "So <think>"), "reward_model": {"ground_truth": "7"}},
        {"prompt": turns("a", "So <think>"), "label": "7"},
        {"messages": turns("a", "So <think>"), "answer": "7"},
    ],
)
def test_a_prompt_ends_with_its_prefill(load, tokenizer, row, template):
    (prompt,) = load([row], kind="prompts", chat_template=template)
    assert (
        tokenizer.decode(prompt.input_ids) == f"<|im_start|>user\na{END}\n<|im_start|>assistant\nSo <think>"
    )
    assert prompt.extras["ground_truth"] == "7"


def test_a_prefill_is_never_the_ground_truth(load, tokenizer):
    asked = {"messages": [ASKED, {"role": "assistant", "content": "It is ", "prefix": True}]}
    for prompt in load([{"prompt": turns("Where?", "It is ")}, asked], kind="prompts"):
        assert tokenizer.decode(prompt.input_ids).endswith("assistant\nIt is ")
        assert "ground_truth" not in prompt.extras
    with pytest.raises(UsageError, match="ends with a tool call"):
        load([{"prompt": [ASKED, CALLING]}], kind="prompts")


def test_a_prefill_survives_a_template_that_strips_thoughts(load, tokenizer):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    (prompt,) = load([{"prompt": turns("a", "<think>so</think>It")}], kind="prompts", chat_template=template)
    assert tokenizer.decode(prompt.input_ids).endswith("assistant\n<think>so</think>It")


def test_a_turn_before_the_answer_is_no_prefill(load, tokenizer):
    (prompt,) = load([{"messages": [*turns("a", "b"), ANSWER]}], kind="prompts")
    assert tokenizer.decode(prompt.input_ids).endswith(f"b{END}\n<|im_start|>assistant\n")


def test_an_answer_that_is_neither_prompt_nor_ground_truth_is_counted(load):
    dataset = load([{"messages": [ASKED, ANSWER], "label": "7"}], kind="prompts")
    assert dataset[0].extras["ground_truth"] == "7"
    assert "left out of the prompt" in str(dataset.report)
    assert "data.columns.prompt=messages" in str(dataset.report)


@pytest.mark.parametrize("answer", ["std::vector<int>", "#include <vector>"])
def test_an_answer_that_ends_like_a_tag_is_no_prefill(load, tokenizer, answer):
    (prompt,) = load([{"messages": turns("a", answer)}], kind="prompts")
    assert tokenizer.decode(prompt.input_ids).endswith("assistant\n")
    assert prompt.extras["ground_truth"] == answer


@pytest.mark.parametrize("opened", ["", "<think>\n"])
def test_a_thinking_prefill_follows_the_generation_prompt(load, tokenizer, opened):
    template = CHATML.replace("{{ m.content", "{{ '<think></think>' * (m.role == 'assistant') + m.content")
    template = template.replace("assistant\n{% endif", f"assistant\n{opened}{{% endif")
    dataset = load([{"messages": turns("a", "<think>\nSo")}], kind="prompts", chat_template=template)
    assert tokenizer.decode(dataset[0].input_ids).endswith("assistant\n<think>\nSo")
    assert "leaves a tag open" in str(dataset.report)


@pytest.mark.parametrize(
    "chosen",
    [
        [{"role": "assistant", "content": "no", "weight": 0}, *turns("again", "yes")],
        [{"role": "assistant", "content": [{"text": "no ", "weight": 0}, {"text": "\nyes"}]}],
    ],
)
def test_a_pair_trains_nothing_that_is_switched_off(load, tokenizer, chosen):
    (pair,) = load([{"prompt": turns("a"), "chosen": chosen, "rejected": [ANSWER]}], kind="pairs")
    assert [each.strip() for each in targets(tokenizer, pair.chosen)] == ["yes" + END]
    assert targets(tokenizer, pair.rejected) == ["Rome" + END]
    assert tokenizer.decode(pair.chosen.input_ids[: pair.prompt_length]).endswith(
        f"a{END}\n<|im_start|>assistant\n"
    )


def test_earlier_answers_without_the_real_stop_token_are_counted(load):
    template = CHATML.replace(
        END, "{{ '<|call|>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
    )
    row = {"messages": turns("a", "no", "b", "yes")}
    assert "lacks the token on which generation stops" in str(load([row], chat_template=template).report)
    assert "lacks the token" not in str(load([row], chat_template=template, turns="each").report)
    assert "lacks the token" not in str(load([row], chat_template=CHATML).report)
