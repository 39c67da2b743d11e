"""Runs a chat template, and gives it each message in the form that it reads."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from odc.data.layouts import Chat
from odc.data.messages import Message
from odc.data.parts import Call, Part
from odc.data.rows import RowError
from odc.data.tokenizer import Tokenizer
from odc.errors import UsageError

Spelled = dict[str, Any]
"""A message as a template is given it."""

# Unicode keeps these two code points for a program's internal use.
MARK = re.compile("\ufdd0([0-9.]+)\ufdd1")
PROBE = "\ufdd0\ufdd1"


def mark(key: str) -> str:
    return f"\ufdd0{key}\ufdd1"


class Renderer:
    """A tokenizer's chat template, with `data.chat_template_kwargs` as its variables."""

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        # Not in `_render`, since transformers' lazy imports are unsafe from several threads at once.
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        self._jinja, self._syntax_error = render_jinja_template, TemplateSyntaxError
        source = tokenizer.chat_template
        assert source is not None
        self._sources = source if isinstance(source, dict) else {"default": source}
        if "default" not in self._sources:
            raise UsageError("The tokenizer has no chat template named default. Set data.chat_template.")
        self.advice = tokenizer.template_advice()
        self.configured = variables
        # One clock for all renders, which are compared with each other.
        self._variables = {**tokenizer.special_tokens, "strftime_now": datetime.now().strftime, **variables}

    def source(self, chat: Chat) -> str:
        return self._sources.get("tool_use" if chat.tools else "default", self._sources["default"])

    def _render(self, messages: list[Spelled], chat: Chat, generate: bool = False) -> str:
        """Render `messages` with the tools and variables of `chat`."""

        def render(spelled: list[Spelled]) -> str:
            options = {**self._variables, **chat.variables, "tools": chat.tools}
            source = self.source(chat)
            return self._jinja([spelled], chat_template=source, add_generation_prompt=generate, **options)[0][
                0
            ]

        try:
            try:
                return render(messages)
            except TypeError:  # Some templates join a call's arguments to a string.
                return render([_with_text_arguments(message) for message in messages])
        except self._syntax_error as error:
            raise UsageError(
                f"Line {error.lineno} of the chat template is not valid Jinja: {error.message} {self.advice}"
            ) from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise RowError(f"the chat template refuses this conversation ({error}). {self.advice}") from None

    def _try(self, *messages: Spelled) -> str:
        """The render of a made-up conversation, or nothing if the template refuses it."""
        try:
            return self._render(list(messages), Chat([], None))
        except RowError:
            return ""

    def _spell(self, message: Message, index: int | None = None, mark_empty: bool = False) -> Spelled:
        """With an `index`, the end of its text and the name of each call get a mark."""
        spelled: Spelled = {key.strip().lower(): value for key, value in message.others.items()}
        spelled["role"] = message.role
        if message.calls:
            spelled["tool_calls"] = message.calls if index is None else _marked_calls(message.calls, index)
        tag = mark(str(index)) if index is not None and has_text_mark(message, mark_empty) else ""
        in_parts = bool(message.reasoning) and self._wants_reasoning_parts(message)
        if message.reasoning and not in_parts:  # Templates know it by any of these names.
            spelled |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
        if in_parts or (message.parts and message.role in self._roles_with_parts):
            parts = [part for part in message.as_parts() if in_parts or not part.is_reasoning]
            spelled["content"] = _spell_parts(parts, message, tag)
        else:
            spelled["content"] = _with_tag(message.content, message.role, tag)
        return spelled

    def _wants_reasoning_parts(self, message: Message) -> bool:
        reads_parts, reads_key = self._reads_reasoning
        return reads_parts and (not reads_key or any(part.is_reasoning for part in message.parts))

    @cached_property
    def _reads_reasoning(self) -> tuple[bool, bool]:
        """Whether the template renders reasoning from a part of the content, and from the message's key."""
        asked, thought = {"role": "user", "content": "a"}, mark("0")
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": mark("1")}]
        keys = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought)
        from_part = self._try(asked, {"role": "assistant", "content": parts})
        from_key = self._try(asked, {"role": "assistant", "content": "b", **keys})
        return _shows_both_parts(from_part), thought in from_key

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """The roles whose lists of text parts the template joins itself."""
        parts = [{"type": "text", "text": mark(key)} for key in "01"]
        conversations = {
            "system": ["system", "user"],
            "user": ["user"],
            "assistant": ["user", "assistant"],
        }
        return {
            role
            for role, roles in conversations.items()
            if _shows_both_parts(
                self._try(*({"role": each, "content": parts if each == role else "a"} for each in roles))
            )
        }


def has_text_mark(message: Message, mark_empty: bool) -> bool:
    """Templates test whether text is empty, so empty text is marked only where its position is needed."""
    text = message.content.rstrip()
    if message.calls:
        return bool(text) and not text.endswith("</think>")
    return bool(text) or mark_empty or message.role == "assistant"


def _shows_both_parts(rendered: str) -> bool:
    """A template that does not know parts drops them, or prints the list itself."""
    before, found, rest = rendered.partition(mark("0"))
    return bool(found) and mark("1") in rest and not before.endswith(('": "', "': '"))


def _with_tag(text: str, role: str, tag: str) -> str:
    if not tag:
        return text
    # Templates trim text, and test whether it ends with a closing tag.
    at = len(text.rstrip())
    if role != "assistant" and text.endswith("</tool_response>"):
        at -= len("</tool_response>")
    return text[:at] + tag + text[at:]


def _spell_parts(parts: list[Part], message: Message, tag: str) -> list[dict[str, str]]:
    if not message.calls and all(part.is_reasoning for part in parts):
        parts = [*parts, Part("")]
    texts = [index for index, part in enumerate(parts) if not part.is_reasoning]
    last = max(texts, key=lambda index: (bool(parts[index].text.strip()), index), default=None)
    return [
        {"type": "thinking", "thinking": part.text}
        if part.is_reasoning
        else {"type": "text", "text": _with_tag(part.text, message.role, tag if index == last else "")}
        for index, part in enumerate(parts)
    ]


def _marked_calls(calls: list[Call], index: int) -> list[Call]:
    return [
        _with_function(call, name=call["function"]["name"] + mark(f"{index}.{number}"))
        for number, call in enumerate(calls)
    ]


def _with_text_arguments(message: Spelled) -> Spelled:
    calls = [
        _with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _with_function(call: Call, **changes: str) -> Call:
    return {**call, "function": call["function"] | changes}
