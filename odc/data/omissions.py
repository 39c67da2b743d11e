"""Checks what a template leaves out of a conversation. A lost turn or call is refused, and the rest noted."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from odc.data.chat import ChatTemplate, Located, Turn
from odc.data.keys import Findings, may_be_mask, words
from odc.data.layouts import Chat
from odc.data.messages import Message
from odc.data.rendering import has_text_mark
from odc.data.rows import RowError, brief

_LOST_REASONING = "with reasoning that the template leaves out"
_LOST_TEXT = "with text that the template leaves out"
# Templates rewrite the tags around a thought, change white space, and escape text as JSON.
_MAY_BE_REWRITTEN = re.compile(r"""</?\w+>|[\x00-\x1f"\\]""")
_ARGUMENT_WORD = re.compile(r"[A-Za-z0-9]+")
# Corpora such as WildChat describe each message with these.
_ANNOTATION = re.compile(r"(^|_)(toxic|redacted|flagged|edited|truncated|synthetic)$")
# These tie a result to its call, which most templates do by their order alone.
_LINKS = ("tool_call_id", "name")


def check_render(
    template: ChatTemplate,
    located: Located,
    findings: Findings,
    generate: bool = False,
    check_keys: bool = True,
) -> None:
    """Check that every message, and everything else in the row, has a part in the render."""
    chat, text, _, positions = located
    for index, message in enumerate(chat.messages):
        if any(f"{index}.{call}" not in positions for call in range(len(message.calls))):
            raise RowError(
                f"the chat template would drop the tool call in message {index}. {template.advice}"
            )
        if str(index) not in positions and has_text_mark(message, _precedes_answer(chat, index)):
            if not message.calls and message.role != "system":
                raise RowError(
                    f"the chat template would drop message {index} ({message.role}). {template.advice}"
                )
            if message.role == "system":
                findings.note(_LOST_TEXT, f"the system message. {template.advice}")
        if not message.calls and message.role in ("user", "assistant") and not message.content:
            findings.note(f"with an empty {message.role} message")
        never_trained = index < chat.context or message.trained is False or message.role != "assistant"
        if message.reasoning and (never_trained or generate) and message.reasoning.strip() not in text:
            findings.note(_LOST_REASONING)
    source = template.source(chat)
    if chat.tools and "tools" not in source:
        findings.note("with tool definitions that the template leaves out")
    for name in (*template.configured, *chat.variables):
        if not re.search(rf"\b{re.escape(name)}\b", source):
            findings.note("with chat_template_kwargs that the template does not read", brief(name))
    if check_keys:
        _check_keys(template, located, findings, generate)


def _precedes_answer(chat: Chat, index: int) -> bool:
    return index + 1 < len(chat.messages) and chat.messages[index + 1].role == "assistant"


def _check_keys(template: ChatTemplate, located: Located, findings: Findings, generate: bool) -> None:
    """A message's other keys are unused if the render is the same without them."""
    chat = located.chat
    keys = dict.fromkeys(key for message in chat.messages for key in _other_keys(message))
    if not keys:
        return

    def is_unused(names: list[str]) -> bool:
        messages = [_without(message, names) for message in chat.messages]
        try:
            return template.render(chat._replace(messages=messages), generate) == located.text
        except RowError:
            return False

    # A template can read only the keys that it names, which bounds the number of renders.
    named = [key for key in keys if key.strip().lower() in template.source(chat)]
    read = [] if not named or is_unused(named) else [key for key in named if not is_unused([key])]
    answers = [chat.messages[index].others for index in chat.trained_turns()]
    for key in keys:
        if key not in read:
            findings.unused_keys.append(key)
    # Whatever its name, a key that is false on only some of the answers may be there to switch them off.
    off = Counter(key for others in answers for key, value in others.items() if value is False)
    for key, count in off.items():
        if count < len(answers) and key not in read and not generate and not _ANNOTATION.search(words(key)):
            raise may_be_mask(key, False, "one of the answers")


def _other_keys(message: Message) -> list[str]:
    return [key for key in message.others if message.role != "tool" or key not in _LINKS]


def _without(message: Message, names: list[str]) -> Message:
    removed = set(_other_keys(message)).intersection(names)
    others = {key: value for key, value in message.others.items() if key not in removed}
    return dataclasses.replace(message, others=others) if removed else message


def check_answer(
    template: ChatTemplate, located: Located, index: int, turn: Turn, findings: Findings
) -> None:
    """Note whatever the trained message `index` says that is not among its targets."""
    if not turn.has_stop:
        findings.note("with an answer that the template does not end with a stop token")
    chat, message = located.chat, located.chat.messages[index]
    if index < len(chat.messages) - 1 and not message.calls and template.stops_only_last_turn:
        findings.note(
            "with an earlier answer that lacks the token on which generation stops",
            f"message {index}. The template writes that token only after a last turn. Set data.turns=each.",
        )
    targets = "".join(located.text[start:end] for start, end in turn.spans)
    for note, said in ((_LOST_REASONING, message.reasoning), (_LOST_TEXT, message.content)):
        if said.strip() in targets or findings.notes.get(note):
            continue
        pieces = [part.text for part in message.as_parts() if part.is_reasoning == (note == _LOST_REASONING)]
        if lost := _first_missing(pieces, targets):
            findings.note(note, f"{brief(lost)} in message {index}. {_remedy(template, chat, index, pieces)}")
    at = 0
    for value in _texts([call["function"]["arguments"] for call in message.calls]):
        for word in _ARGUMENT_WORD.findall(value):
            # Most templates keep the order, so searching on from the last word takes linear time.
            if (at := targets.find(word, at)) < 0 and (at := targets.find(word)) < 0:
                example = f"{brief(value)} in message {index}. {template.advice}"
                findings.note("with arguments of a call that the template leaves out", example)
                return


def _first_missing(texts: list[str], rendered: str) -> str | None:
    """The first piece of `texts` that is not found in `rendered` after the pieces before it."""
    at = 0
    for text in texts:
        for piece in filter(None, map(str.strip, _MAY_BE_REWRITTEN.split(text))):
            found = rendered.find(piece, at)
            if found < 0:
                return piece
            at = found + len(piece)
    return None


def _remedy(template: ChatTemplate, chat: Chat, index: int, texts: list[str]) -> str:
    if index < len(chat.messages) - 1:
        try:
            as_last = template.render(chat._replace(messages=chat.messages[: index + 1]))
        except RowError:
            as_last = ""
        if not _first_missing(texts, as_last):
            return "The template keeps it only in the latest turns. Set data.turns=each."
    return (
        f"The template drops it even from a last turn, so data.turns=each would not help. {template.advice}"
    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts(child)
