"""Generated conversations under generated templates, against a rendering that knows its own targets."""

import itertools
from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from odc.data import IGNORE, DataOptions
from odc.data.encode import Encoder
from odc.data.rows import Row
from tests.data.helpers import byte_level, tokenizer_of

# Without merges no token spans the edge of an answer, so the expected targets are exact.
BACKEND = byte_level(merges=False)
PIECES = ["yes", "no", " ", "\n", "é🙂", '"', "<", "<|im_end|>", "<|im_start|>assistant\n", "{{ x }}", "<s>"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
SAID = TEXTS.map(lambda text: text if text.strip() else f"{text}a")


class Style(NamedTuple):
    start: str
    after_role: str
    stop: str
    """If empty, the next header ends a turn."""
    gap: str
    trims: bool
    forgets: bool
    """Whether only the last message keeps its reasoning."""
    has_prompt: bool

    def template(self):
        header = f"<|im_start|>assistant{self.after_role}"
        return (
            f"{self.start}{{% for m in messages %}}<|im_start|>{{{{ m.role ~ {self.after_role!r} }}}}"
            f"{{% if m.reasoning_content and (loop.last or not {self.forgets}) %}}"
            "({{ m.reasoning_content }}){% endif %}"
            f"{{{{ m.content{' | trim' * self.trims} }}}}"
            "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments.x }}]{% endfor %}"
            f"{{{{ {self.stop + self.gap!r} }}}}{{% endfor %}}"
        ) + self.has_prompt * f"{{% if add_generation_prompt %}}{{{{ {header!r} }}}}{{% endif %}}"

    def render(self, messages, trained):
        """Pieces of text, each with whether it is trained."""
        pieces, stops = [(self.start, False)], False
        for index, message in enumerate(messages):
            keeps = "reasoning" in message and (index == len(messages) - 1 or not self.forgets)
            body = f"({message['reasoning']})" if keeps else ""
            body += message["content"].strip() if self.trims else message["content"]
            body += "".join(f"[f {call['arguments']['x']}]" for call in message.get("tool_calls", ()))
            pieces += [("<|im_start|>", stops), (message["role"] + self.after_role, False)]
            stops = index in trained and not self.stop
            pieces += [(body + self.stop, index in trained), (self.gap, stops)]
        return pieces + [("<|im_start|>", True)] * stops


STYLES = st.builds(
    Style,
    *map(st.sampled_from, (["", "<s>"], ["\n", ": "], ["<|im_end|>", "</s>", ""], ["", "\n"])),
    *[st.booleans()] * 3,
)
CALLS = st.lists(SAID.map(lambda text: {"name": "f", "arguments": {"x": text}}), min_size=1, max_size=2)
ANSWERS = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": SAID},
    optional={"reasoning": st.sampled_from(["since", "hence"]), "tool_calls": CALLS, "train": st.booleans()},
)


@st.composite
def conversations(draw):
    messages = [{"role": "system", "content": draw(SAID)}] * draw(st.booleans())
    for answer in draw(st.lists(ANSWERS, min_size=1, max_size=4)):
        role = "tool" if messages and "tool_calls" in messages[-1] else "user"
        messages += [{"role": role, "content": draw(SAID)}, answer]
    return messages + [{"role": "user", "content": draw(SAID)}] * draw(st.booleans())


def runs(pairs, join):
    grouped = itertools.groupby(pairs, lambda pair: bool(pair[1]))
    return [(join([each for each, _ in group]), trained) for trained, group in grouped]


@settings(deadline=None, derandomize=True, max_examples=200)
@given(STYLES, conversations(), st.sampled_from(["together", "each"]))
def test_targets_are_exactly_the_trained_answers_and_any_loss_is_noted(style, messages, turns):
    tokenizer = tokenizer_of(BACKEND, style.template())
    row = Encoder("sft", DataOptions(turns=turns), tokenizer, None)(Row({"messages": messages}, "here", 0))
    trained = [
        i for i, each in enumerate(messages) if each["role"] == "assistant" and each.get("train", True)
    ]
    by_turn = turns == "each" and trained
    expected = [(messages[: i + 1], [i]) for i in trained] if by_turn else [(messages, trained)]
    assert len(row.items) == len(expected)
    for item, (shown, indices) in zip(row.items, expected, strict=True):
        ((ids, labels),) = item.samples
        pieces = [piece for piece in style.render(shown, indices) if piece[0]]
        assert runs(zip(ids, labels != IGNORE, strict=True), tokenizer.decode) == runs(pieces, "".join)
    lost = (
        style.forgets
        and not by_turn
        and any("reasoning" in messages[i] for i in trained if i < len(messages) - 1)
    )
    assert lost == ("Set data.turns=each" in str(row.findings.notes))
