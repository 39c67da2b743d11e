"""Turns a conversation into text with trained spans, or into a prompt."""

import dataclasses
import json
import re
from collections.abc import Iterator

from odc.data.chat import ChatTemplate, Located, Span
from odc.data.keys import Findings
from odc.data.layouts import Chat
from odc.data.omissions import check_answer, check_render
from odc.data.parts import Part
from odc.data.rows import RowError, brief

MAX_TURNS = 1024
"""For `data.turns=each`, where every sample repeats the turns before it."""

_TAG = re.compile(r"<[^<>\s]+>")
_OPENS_A_TAG = re.compile(r"<\w+>\s*$")


def prompt_of(template: ChatTemplate, chat: Chat, findings: Findings) -> str:
    """The text that the model continues: up to the generation prompt, or to the end of a prefill."""
    chat = _with_calls_as_text(template, chat, findings)
    located = template.locate(chat, generate=not chat.prefilled)
    check_render(template, located, findings, generate=not chat.prefilled)
    if not chat.prefilled:
        return located.text
    prefill, end = chat.messages[-1].content, located.positions[str(len(chat.messages) - 1)]
    # Templates rewrite finished answers: they strip a thought, or put an empty one in front.
    if chat.messages[-1].leaves_thought_open() or not located.text.endswith(prefill.strip(), 0, end):
        prompt = template.render(chat._replace(messages=chat.messages[:-1]), generate=True)
        if prompt.rstrip().endswith("<think>") and prefill.startswith("<think>"):
            prompt = prompt.rstrip().removesuffix("<think>")
        return prompt + prefill
    spaces = prefill[len(prefill.rstrip()) :]
    return located.text[:end] + spaces * located.text.startswith(spaces, end)


def all_turns(template: ChatTemplate, chat: Chat, findings: Findings) -> tuple[str, list[Span]]:
    """The whole render, and the characters of every trained answer."""
    chat = _with_calls_as_text(template, chat, findings)
    located = template.locate(chat)
    check_render(template, located, findings)
    text, spans = located.text, []
    for index in chat.trained_turns():
        turn = template.turn(located, index)
        check_answer(template, located, index, turn, findings)
        text += turn.appended
        spans += _without_parts_switched_off(located, index, turn.spans)
    return text, spans


def each_turn(template: ChatTemplate, chat: Chat, findings: Findings) -> Iterator[tuple[str, list[Span]]]:
    """Each trained answer, after the prompt from which the model would generate it."""
    chat = _with_calls_as_text(template, chat, findings)
    turns = chat.trained_turns()
    if len(turns) > MAX_TURNS:
        raise RowError(
            f"the row has {len(turns):,} turns to train, and data.turns=each takes at most {MAX_TURNS:,}. "
            "Split the conversation, or set data.turns=together."
        )
    if not turns:
        yield all_turns(template, chat, findings)
        return
    findings.unused_keys += [key for message in chat.messages[turns[-1] + 1 :] for key in message.others]
    for index in turns:
        so_far = chat._replace(messages=chat.messages[: index + 1])
        located = template.locate(so_far)
        check_render(template, located, findings, check_keys=index == turns[-1])
        turn = template.turn(located, index)
        check_answer(template, located, index, turn, findings)
        spans = _without_parts_switched_off(located, index, turn.spans)
        start, text = turn.spans[0][0], (located.text + turn.appended)
        if index:
            prompt = template.render(chat._replace(messages=chat.messages[:index]), generate=True)
            if "add_generation_prompt" in template.source(chat) and prompt != text[:start]:
                if _can_follow(prompt, text, start):
                    shift = len(prompt) - start
                    text, spans = prompt + text[start:], [(a + shift, b + shift) for a, b in spans]
                else:
                    findings.note(
                        "with an answer that does not continue the template's generation prompt",
                        f"the prompt ends with {brief(prompt[-24:])}. Check that data.chat_template_kwargs "
                        "turns thinking on just where the answers have reasoning",
                    )
        yield text, spans


def _with_calls_as_text(template: ChatTemplate, chat: Chat, findings: Findings) -> Chat:
    """Rows in ms-swift's layout count on the trainer to write calls where the template has no way to."""
    if "tool_calls" in template.source(chat) or not any(each.calls_may_be_text for each in chat.messages):
        return chat
    findings.note("with tool calls written as text between <tool_call> tags, since the template has none")
    messages = []
    for message in chat.messages:
        if message.calls_may_be_text:
            bodies = [json.dumps(call["function"], ensure_ascii=False) for call in message.calls]
            text = "\n" * bool(message.content) + "\n".join(
                f"<tool_call>\n{each}\n</tool_call>" for each in bodies
            )
            parts = [*message.parts, Part(text)] if message.parts else []
            message = dataclasses.replace(
                message, content=message.content + text, parts=parts, calls=[], calls_may_be_text=False
            )
        messages.append(message)
    return chat._replace(messages=messages)


def _can_follow(prompt: str, text: str, start: int) -> bool:
    """Whether the answer at `start` can follow a prompt that differs from the text before it.

    It cannot if the prompt opens a thought that the answer never closes, or holds one that it repeats.
    """
    ending, answer = prompt[-64:], text[start:]
    if ending[-16:] == text[:start][-16:]:  # Only earlier turns differ.
        return True
    repeats = any(tag in answer[:64] for tag in _TAG.findall(ending.rpartition(text[:start][-8:])[2]))
    return not repeats and not _OPENS_A_TAG.search(ending)


def _without_parts_switched_off(located: Located, index: int, spans: list[Span]) -> list[Span]:
    if all(part.trained is not False for part in located.chat.messages[index].parts):
        return spans
    cuts, kept = sorted(_parts_switched_off(located, index, spans[0][0], spans[-1][1])), []
    for start, end in spans:
        for cut_start, cut_end in cuts:
            if start < cut_end and cut_start < end:
                kept.append((start, cut_start))
                start = cut_end
        kept.append((start, end))
    return [(start, end) for start, end in kept if start < end]


def _parts_switched_off(located: Located, index: int, start: int, end: int) -> Iterator[Span]:
    """Where they are in the answer that reaches from `start` to `end`."""
    parts, text = located.chat.messages[index].parts, located.text
    # The last text ends at the message's mark, so parts are looked for from there backwards.
    before = located.positions.get(str(index), end)
    reasoning_first = sorted(parts, key=lambda part: not part.is_reasoning)
    for part in reversed(reasoning_first):
        core = part.text.strip()
        if (at := text.rfind(core, start, before)) >= 0:
            before = at
        elif part.is_reasoning:  # It may stand between the texts, or after them.
            at = text.find(core, start, end)
        if part.trained is not False or not core or (at < 0 and part.is_reasoning):
            continue
        if at < 0:
            raise RowError(
                f"the chat template rewrites the part {brief(core)} of message {index}, so it cannot be "
                "switched off alone. Give reasoning as a part of type `thinking`."
            )
        begins = at - (len(part.text) - len(part.text.lstrip()))
        yield (
            (begins, begins + len(part.text)) if text.startswith(part.text, begins) else (at, at + len(core))
        )
