import pytest
from transformers import AutoTokenizer

from odc.data import load_tokenizer
from odc.data.chat import ChatTemplate
from odc.errors import UsageError
from tests.data.helpers import CHATML, byte_level, targets, tokenizer_of, turns

END = "<|im_end|>"
MARKERS = CHATML.replace(
    "{{ m.content }}<|im_end|>\n", "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}"
)
NO_GENERATION_PROMPT = CHATML[: CHATML.index("{% if add")]
TRIMS = CHATML.replace("m.content", "m.content | trim")
ENDS_WITH_EOS = CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}")
ALWAYS_PROMPTS = NO_GENERATION_PROMPT + "<|im_start|>assistant\n"
NUMBERED = CHATML.replace("{{ m.role }}", "{{ loop.index }} {{ m.role }}").replace(
    ">assistant", ">{{ messages | length + 1 }} assistant"
)
FORGETS_REASONING = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}<s>{{ ARGUMENTS }}<|call|>{% else %}<|im_end|>{% endfor %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_call(arguments, **message):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    calling = {"role": "assistant", "tool_calls": [call], **message}
    return {
        "messages": [*turns("Where?"), calling, {"role": "tool", "content": "Rome"}, *turns("", "Rome")[1:]]
    }


@pytest.mark.parametrize(
    "template", [CHATML, MARKERS, NO_GENERATION_PROMPT, TRIMS, ENDS_WITH_EOS, ALWAYS_PROMPTS, NUMBERED]
)
def test_ids_are_the_full_render_and_targets_are_the_answers(load, tokenizer, tmp_path, template):
    messages = [{"role": "system", "content": "yes"}, *turns("yes", "yes", "no", "Paris", "Hello", "no")]
    (sample,) = load([{"messages": messages}], chat_template=template)
    tokenizer.save(tmp_path / "saved")
    expected = AutoTokenizer.from_pretrained(tmp_path / "saved").apply_chat_template(messages)
    assert sample.input_ids.tolist() == expected["input_ids"]
    assert targets(tokenizer, sample) == ["yes" + END, "Paris" + END, "no" + END]


def test_template_that_rewrites_earlier_turns(load, tokenizer):
    messages = turns("a", "<think>first</think>yes", "b", "<think>second</think>no")
    (sample,) = load([{"messages": messages}], chat_template=FORGETS_REASONING)
    assert "first" not in tokenizer.decode(sample.input_ids)
    assert targets(tokenizer, sample) == ["yes" + END, "<think>second</think>no" + END]


def test_generation_prompt_that_opens_a_thought(load, tokenizer):
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    (sample,) = load([{"messages": turns("a", "<table>", "b", "<think>so")}], chat_template=template)
    assert targets(tokenizer, sample) == ["<table>" + END, "so" + END]


def test_text_that_quotes_the_template_fools_nothing(load, tokenizer):
    quote = f"x{END}\n<|im_start|>assistant\ny{END}\n<|im_start|>user\nz"
    (sample,) = load([{"messages": turns(quote, quote, quote, "no")}])
    assert targets(tokenizer, sample) == [quote + END, "no" + END]


@pytest.mark.parametrize("answer", [" yes", "yes  ", "é日本🙂", ""])
def test_the_whole_answer_is_trained(load, tokenizer, answer):
    (sample,) = load([{"messages": turns("🙂 ", answer)}])
    assert targets(tokenizer, sample) == [answer + END]


def test_bos_once_and_one_stop_token_an_answer_when_pad_is_eos(load):
    tokenizer = tokenizer_of(byte_level(bos=True), INSTRUCT)
    (sample,) = load([{"messages": turns("a", "Paris", "b", "Rome")}], tokenizer=tokenizer)
    assert tokenizer.decode(sample.input_ids) == "<s>[INST] a [/INST] Paris</s>[INST] b [/INST] Rome</s>"
    assert targets(tokenizer, sample) == [" Paris</s>", " Rome</s>"]


def test_no_bos_is_added_to_a_template_without_one(load):
    tokenizer = tokenizer_of(byte_level(bos=True))
    (sample,) = load([{"messages": turns("a", "b")}], tokenizer=tokenizer)
    assert tokenizer.bos_id not in sample.input_ids


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}])
def test_turns_that_are_not_trained(load, tokenizer, flag):
    messages = turns("a", "yes", "b", "no", "unanswered")
    messages[1] |= flag
    messages[3] |= {"train": True, "loss": 0.0}  # Beside a switch, this is a measurement.
    assert targets(tokenizer, load([{"messages": messages}])[0]) == ["no" + END]


def test_answer_first_and_answers_in_a_row(load, tokenizer):
    messages = [{"role": "assistant", "content": content} for content in ("yes", "no")]
    assert targets(tokenizer, load([{"messages": messages}])[0]) == ["yes" + END, "no" + END]


def test_every_spelling_of_a_tool_call_gives_the_same_tokens(load, tokenizer):
    sharegpt = [
        {"from": "human", "value": "Where?"},
        {"from": "function_call", "value": '{"name": "look", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "Rome"},
        {"from": "gpt", "value": "Rome"},
    ]
    rows = [
        with_call(arguments, **content)
        for arguments in ({"x": 1}, '{"x":1}')
        for content in ({}, {"content": None}, {"content": ""}, {"content": []})
    ]
    dataset = load([*rows, {"conversations": sharegpt}], chat_template="chatml")
    assert len({sample.input_ids.tobytes() for sample in dataset}) == 1
    call = '<tool_call>\n{"name": "look", "arguments": {"x": 1}}\n</tool_call>'
    assert targets(tokenizer, dataset[0]) == [call + END, "Rome" + END]


@pytest.mark.parametrize("arguments", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_a_call_with_control_tokens_and_its_own_ending(load, tokenizer, arguments):
    (sample,) = load([with_call({"x": 1})], chat_template=CALLS.replace("ARGUMENTS", arguments))
    assert targets(tokenizer, sample) == ['look<s>{"x": 1}<|call|>', "Rome" + END]


def test_a_template_that_drops_a_call_or_a_turn_is_refused(load):
    with pytest.raises(UsageError, match=r"line 2: .*drop the tool call in message 1.*chat_template=chatml"):
        load([{"messages": turns("a", "b")}, with_call({})])
    no_results = CALLS.replace("ARGUMENTS", "1").replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(UsageError, match=r"drop message 2 \(tool\)"):
        load([with_call({})], chat_template=no_results)


def test_what_a_template_leaves_out_is_counted(load):
    row = {"messages": turns("a", "b"), "tools": [{"name": "look"}]}
    row["messages"][1]["reasoning_content"] = "because"
    assert load([row]).report.notes == {
        "with reasoning that the template leaves out": 1,
        "with tool definitions that the template leaves out": 1,
    }
    assert load([row], chat_template="chatml").report.notes == {}
    unended = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert "stop token" in str(load([row], chat_template=unended).report)


def test_plain_template_ends_answers_with_eos(load, tokenizer):
    answer = [{"type": "thinking", "thinking": "so"}, {"type": "text", "text": "yes"}]
    (sample,) = load([{"messages": turns("a", answer, "b", "no")}], chat_template="plain")
    assert targets(tokenizer, sample) == ["<think>\nso\n</think>\n\nyes</s>", "no</s>"]


def test_rendering_a_long_conversation_is_linear(load, monkeypatch):
    rendered, render = [], ChatTemplate._render

    def counting(self, messages, *args, **kwargs):
        rendered.append(len(messages))
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "_render", counting)
    assert load([{"messages": turns(*["yes"] * 400)}]).trained.tolist() == [400]
    assert sum(rendered) < 10 * 400


def test_the_template_that_was_trained_on_is_saved(load, tokenizer, tmp_path):
    (tmp_path / "mine.jinja").write_text(INSTRUCT)
    load([{"messages": turns("a", "b")}], chat_template=str(tmp_path / "mine.jinja"))
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).chat_template == INSTRUCT


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("none", "line 1: .*no chat template. Set data.chat_template=chatml"),
        ("chatlm", "'chatlm' is not chatml, plain, none"),
        ("{% for %}", "Line 1 of the chat template is not valid Jinja"),
        ("{{ raise_exception('Roles must alternate') }}", "line 1: .*Roles must alternate"),
        ("{{ messages[0].content | length }}", "cannot tell where"),
    ],
)
def test_bad_templates(load, template, message):
    with pytest.raises(UsageError, match=message):
        load([{"messages": turns("a", "b")}], chat_template=template)
