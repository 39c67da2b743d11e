"""Renders a conversation and finds the assistant's turns in the text.

Note [Finding the answers]
Few templates mark what the assistant wrote, and many render a turn differently once another follows it, so
comparing the renders of ever longer prefixes goes wrong. Searching for headers is fooled by text that quotes
one. Instead the conversation is rendered a second time with a mark near the end of each message's text and
after the name of each call, which gives their positions in the real render. An answer then starts after what
the template writes between the previous message's mark and a generation prompt, and ends with what it writes
after the answer's own last mark, up to the end-of-turn token. Tool results that stand between the marks of
one answer are cut out of it.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from odc.data.layouts import Chat
from odc.data.messages import Message
from odc.data.rendering import MARK, PROBE, Renderer, Spelled, mark
from odc.data.rows import RowError
from odc.data.tokenizer import Tokenizer

Span = tuple[int, int]

_UNFINISHED_TAG = re.compile(r"<[^<>\s]{0,32}\Z")


class Located(NamedTuple):
    """A rendered conversation."""

    chat: Chat
    text: str
    marked: list[Spelled]
    positions: dict[str, int]
    """Where in `text` each mark falls. A message's key is its index, and its first call's is "index.0"."""


class Turn(NamedTuple):
    spans: list[Span]
    """The characters that the model writes, with the token that ends the turn."""
    has_stop: bool
    appended: str = ""
    """The stop token of a last turn that the template leaves open. `spans` reach into it."""


class ChatTemplate(Renderer):
    """Finds where a template puts each message, and which characters belong to each answer."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        super().__init__(tokenizer, variables)
        self._eos = tokenizer.special_tokens.get("eos_token")
        controls = sorted(tokenizer.control_tokens, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._next_control = re.compile(rf"\s*(?:{self._control.pattern})")
        self._longest_control = len(controls[0]) if controls else 0

    def render(self, chat: Chat, generate: bool = False) -> str:
        return self._render([self._spell(message) for message in chat.messages], chat, generate)

    def locate(self, chat: Chat, generate: bool = False) -> Located:
        text = self.render(chat, generate)
        following = [*(message.role for message in chat.messages[1:]), None]
        marked = [
            self._spell(message, index, following[index] == "assistant")
            for index, message in enumerate(chat.messages)
        ]
        pieces = MARK.split(self._render(marked, chat, generate))
        if "".join(pieces[::2]) != text:
            raise RowError(f"cannot tell where the chat template puts each message. {self.advice}")
        positions: dict[str, int] = {}
        position = 0
        for piece, key in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(piece)
            positions.setdefault(key, position)
        return Located(chat, text, marked, positions)

    def turn(self, located: Located, index: int) -> Turn:
        """The answer in message `index`, whose calls, or else whose text, must be in the render."""
        messages, positions = located.chat.messages, located.positions
        own = [f"{index}.{number}" for number in range(len(messages[index].calls))]
        own = sorted([*own, str(index)] if str(index) in positions else own, key=positions.__getitem__)
        start, spans, last_result = self._start(located, index), [], index
        results = [each for each in _results(messages, index) if str(each) in positions]
        inside = [each for each in results if positions[str(each)] <= positions[own[-1]]]
        for key, following in itertools.pairwise(own):
            between = [
                each for each in inside if positions[key] <= positions[str(each)] <= positions[following]
            ]
            if between and "." in key:
                last_result = between[-1]
                end, resumed = self._around_results(located, index, key, last_result)
                spans.append((start, end))
                start = resumed
        key = own[-1]
        if index == len(messages) - 1:
            closing = located.text[positions[key] :]
        else:
            answered = located.marked[index + 1 : last_result + 1] if "." not in key else []
            closing = self._closing(located, _window(located.marked, index) + answered, key)
        end, has_stop = self._end(located, key, closing)
        if self._has_no_closing_token and not located.text.endswith(self._stop or "", 0, end):
            return self._ended_by_header(located, index, key, closing, [*spans, (start, end)])
        return Turn([*spans, (start, end)], has_stop)

    def _start(self, located: Located, index: int) -> int:
        chat, text, marked, positions = located
        previous = _key(marked, index - 1) if index and _key(marked, index - 1) in positions else None
        anchor = positions[previous] if previous else 0
        if previous and "add_generation_prompt" in self.source(chat):
            header = _after(self._render(_window(marked, index)[:-1], chat, generate=True), previous)
            if header is not None and text.startswith(header, anchor):
                return anchor + len(header)
        # There is no generation prompt, or it holds more than a header: see what precedes a plain answer.
        probe = self._render([*marked[:index], {"role": "assistant", "content": PROBE}], chat)
        before = probe.partition(PROBE)[0]
        header = _after(before, previous) if previous else MARK.sub("", before)
        shared = _shared(header or "", text, anchor)
        start = anchor + len(shared if shared == header else _UNFINISHED_TAG.sub("", shared))
        if (content := chat.messages[index].content.strip()) and str(index) in positions:
            own = positions[str(index)] - len(content)
            if own >= anchor and text.startswith(content, own):
                return min(start, own)
        return start

    def _closing(self, located: Located, marked: list[Spelled], key: str) -> str:
        """What follows the mark `key` both in the real render and in that of `marked`."""
        alone = _after(self._render(marked, located.chat), key) or ""
        return _shared(alone, located.text, located.positions[key])

    def _end(self, located: Located, key: str, closing: str) -> tuple[int, bool]:
        """Where an answer ends whose last mark is `key`, and whether a stop token ends it."""
        text, anchor, quoted = located.text, located.positions[key], 0
        index, is_call, number = key.partition(".")
        if is_call and self._stop:  # The arguments follow the mark, and may quote the stop token.
            arguments = located.chat.messages[int(index)].calls[int(number)]["function"]["arguments"]
            quoted = repr(arguments).count(self._stop)
        # What the two renders share may stop inside a token, and some templates end only non-final turns.
        end = anchor + len(closing.rstrip())
        controls = [
            control
            for control in self._control.finditer(text, anchor, anchor + len(closing) + self._longest_control)
            if control.start() < end or control.start() == anchor
        ]
        if stops := [control for control in controls if control[0] == self._stop][quoted:]:
            return stops[0].end(), True
        if controls and is_call:  # A call may hold control tokens of its own.
            return max(end, controls[-1].end()), True
        return (controls[0].end(), True) if controls else (end, False)

    def _around_results(self, located: Located, index: int, key: str, last_result: int) -> Span:
        """Where the model stops after the call `key`, and where it goes on after the results."""
        message, positions = located.chat.messages[index], located.positions
        calls = message.calls[: int(key.partition(".")[2]) + 1]
        so_far = dataclasses.replace(message, content="", parts=[], calls=calls)
        calling = [*_window(located.marked, index)[:-1], self._spell(so_far, index)]
        end, _ = self._end(located, key, self._closing(located, calling, key))
        answered = calling + located.marked[index + 1 : last_result + 1]
        closing = self._closing(located, answered, str(last_result))
        # The text may begin like the token that would stand there without it.
        kept = max((control.end() for control in self._control.finditer(closing)), default=len(closing))
        return end, positions[str(last_result)] + kept

    def _ended_by_header(
        self, located: Located, index: int, key: str, closing: str, spans: list[Span]
    ) -> Turn:
        """Under a template with no closing token, the model stops by writing the next turn's header."""
        text, closing = located.text, closing.rstrip()
        end = located.positions[key] + len(closing)
        if index == len(located.marked) - 1:
            calls = located.chat.messages[index].calls
            link = {"tool_call_id": calls[0].get("id")} if calls else {}
            reply = self._spell(Message("tool" if calls else "user", "a", others=link))
            continued = self._render([*_window(located.marked, index), reply], located.chat)
            text = text[:end] + (_after(continued, key) or "")[len(closing) :]
        if not (header := self._next_control.match(text, end)):
            return Turn(spans, has_stop=False)
        return Turn([*spans[:-1], (spans[-1][0], header.end())], True, text[len(located.text) : header.end()])

    @cached_property
    def _between_turns(self) -> str:
        """What stands between an ordinary answer and the next question."""
        turns = [("user", "a"), ("assistant", PROBE), ("user", PROBE)]
        pieces = self._try(*({"role": role, "content": content} for role, content in turns)).split(PROBE)
        return pieces[1] if len(pieces) == 3 else ""

    @cached_property
    def _with_last_answer(self) -> str:
        """The render of a question and an answer that is PROBE."""
        return self._try({"role": "user", "content": "a"}, {"role": "assistant", "content": PROBE})

    @cached_property
    def stops_only_last_turn(self) -> bool:
        """Whether a last answer ends with a token that earlier ones lack, as under gpt-oss's template."""
        stop = self._control.search(self._with_last_answer.partition(PROBE)[2])
        return stop is not None and bool(self._between_turns) and stop[0] not in self._between_turns

    @cached_property
    def _stop(self) -> str | None:
        """The token that ends an ordinary turn: EOS if it stands between an answer and the next question."""
        between = self._control.findall(self._between_turns)
        return self._eos if self._eos in between else next(iter(between), None)

    @cached_property
    def _has_no_closing_token(self) -> bool:
        """Whether the template writes nothing after a last answer, and a token before a next question."""
        last = self._with_last_answer
        return last.rstrip().endswith(PROBE) and self._next_control.match(self._between_turns) is not None


def _results(messages: list[Message], index: int) -> list[int]:
    """The tool messages that directly follow message `index`."""
    later = range(index + 1, len(messages))
    return list(itertools.takewhile(lambda each: messages[each].role == "tool", later))


def _key(messages: list[Spelled], index: int) -> str:
    """The mark of a message's last call, or else of its text."""
    calls = len(messages[index].get("tool_calls", ()))
    return f"{index}.{calls - 1}" if calls else str(index)


def _window(messages: list[Spelled], index: int) -> list[Spelled]:
    """A short valid conversation that ends with message `index`, so that long ones take linear time."""
    previous = next((i for i in range(index - 1, -1, -1) if messages[i]["role"] == "assistant"), None)
    if previous is None:
        return messages[: index + 1]
    first = next(i for i, message in enumerate(messages) if message["role"] == "assistant")
    return messages[:first] + messages[previous : index + 1]


def _after(rendered: str, key: str) -> str | None:
    _, found, rest = rendered.partition(mark(key))
    return MARK.sub("", rest) if found else None


def _shared(expected: str, text: str, at: int) -> str:
    return os.path.commonprefix([expected, text[at : at + len(expected)]])  # noqa: RUF071
