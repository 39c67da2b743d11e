"""Brings the many spellings of a conversation to one list of messages."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from odc.data.keys import Findings, is_switch, read_switches, refuse_if_meaningful
from odc.data.parts import Call, Part, as_text, read_call, read_parts, read_result
from odc.data.rows import RowError, brief, unpack
from odc.errors import suggest

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_KEYS = {
    **{key: key for key in ("role", "content", "tool_calls", "function_call")},
    "from": "role",
    "value": "content",
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning"),
}


@dataclass(slots=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    """If it came as a list of parts, the pieces of `content` and `reasoning` in their order."""
    trained: bool | None = None
    """None unless it has a switch."""
    others: dict[str, Any] = field(default_factory=dict)
    """The keys that only the template may read."""
    calls_may_be_text: bool = False
    """Whether its calls came as the text of messages with the role `tool_call`."""

    def says_the_same(self, other: "Message") -> bool:
        return replace(self, parts=[]) == replace(other, parts=[])

    def leaves_thought_open(self) -> bool:
        return self.content.rfind("<think>") > self.content.rfind("</think>")

    def as_parts(self) -> list[Part]:
        if self.parts:
            return self.parts
        return [Part(self.reasoning, True)] * bool(self.reasoning) + [Part(self.content)] * bool(self.content)


def parse_messages(value: Any, name: str, findings: Findings) -> list[Message]:
    """The messages in the column `name`: a list of them, or one."""
    value = unpack(value, name)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not value:
        raise RowError(f"{name} must be a list of one or more messages, got {brief(value)}.")
    messages: list[Message] = []
    only_thought = False
    for index, item in enumerate(value):
        place = f"{name}[{index}]"
        if not isinstance(item, dict):
            raise RowError(f"{place} must be an object with `role` and `content`, got {brief(item)}.")
        # ms-swift and OpenAI's Responses give one turn's reasoning, text and calls as separate items.
        is_call = item.get("role") == "tool_call" or item.get("type") == "function_call"
        for given in _as_messages(item):
            message = _message(given, place, findings)
            if (is_call or only_thought) and messages and messages[-1].role == message.role == "assistant":
                _join(messages[-1], message, place)
            else:
                messages.append(message)
        only_thought = item.get("type") == "reasoning"
    _check_switches(messages, name, findings)
    return messages


def _as_messages(item: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Rewrite an item of OpenAI's Responses, or a message with Anthropic's tool results, as messages."""
    kind, content = item.get("type"), item.get("content")
    if kind is None and not isinstance(content, list):
        yield item
        return
    rest = {key: value for key, value in item.items() if key != "type"}
    if kind == "function_call" and "name" in item:
        call = {key: rest.pop(key) for key in ("call_id", "name", "arguments") if key in rest}
        yield {"role": "assistant", **rest, "tool_calls": [call]}
    elif kind == "function_call_output":
        link, output = rest.pop("call_id", None), rest.pop("output", "")
        yield {"role": "tool", "tool_call_id": link, "content": output, **rest}
    elif kind == "reasoning" and "role" not in item:
        thought = rest.pop("content", None) or rest.pop("summary", None) or []
        parts = [{"type": "reasoning", "text": thought}] if isinstance(thought, str) else thought
        yield {**rest, "role": "assistant", "content": parts}
    elif isinstance(content, list) and item.get("role") == "user" and any(map(_is_result, content)):
        for part in filter(_is_result, content):
            result = {key: value for key, value in part.items() if key not in ("type", "tool_use_id")}
            link = {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": ""}
            yield rest | link | result
        if said := [part for part in content if not _is_result(part)]:
            yield {**rest, "content": said}
    else:
        yield rest if kind == "message" else item


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _message(given: dict[str, Any], name: str, findings: Findings) -> Message:
    known, switches, others = _sort_keys(given, name, findings)
    if "role" not in known:
        raise RowError(f"{name} has no `role`. Its keys are {brief(list(given))}.")
    spelled = str(known["role"]).strip().lower()
    if spelled not in _ROLES:
        raise RowError(f"{name} has the unknown role {brief(known['role'])}. {suggest(spelled, _ROLES)}")
    message = Message(_ROLES[spelled], "", known.get("reasoning", ""), others=others)
    if not isinstance(message.reasoning, str):
        raise RowError(f"{name}: reasoning must be text, got {brief(message.reasoning)}.")

    calls = known.get("tool_calls") or known.pop("function_call", None)
    if known.get("function_call"):
        findings.unused_keys.append("function_call")
    if spelled in ("function_call", "tool_call"):
        calls = calls or known.pop("content", None)
        message.calls_may_be_text = spelled == "tool_call"
    if calls := unpack(calls or None, f"{name}.tool_calls"):
        listed = calls if isinstance(calls, list) else [calls]
        message.calls = [read_call(call, name, findings) for call in listed]
    elif "content" not in known and not (message.role == "tool" and "content" in given):
        raise RowError(f"{name} has neither `content` nor `tool_calls`.")
    _read_content(message, known.get("content", ""), name, findings)
    if message.calls and message.role != "assistant":
        raise RowError(f"{name} has tool calls, but its role is {spelled}. Only an assistant calls tools.")

    if switches:
        if len(switches) > 1 and type(switches.get("loss")) is float:  # Beside a switch, it is a measurement.
            del switches["loss"]
            findings.unused_keys.append("loss")
        message.trained = read_switches(switches, name)
    if message.trained is False and any(part.trained for part in message.parts):
        raise RowError(f"{name} is switched off, but one of its parts is switched on. Switch only its parts.")
    if message.parts and not message.calls and all(part.trained is False for part in message.parts):
        message.trained = False
    return message


def _sort_keys(given: dict[str, Any], name: str, findings: Findings) -> tuple[dict[str, Any], ...]:
    """A message's known keys by their main names, its switches, and its other keys."""
    known: dict[str, Any] = {}
    switches, others = {}, {}
    for spelling, value in given.items():
        if value is None:
            continue
        if findings.ignores(spelling):
            findings.unused_keys.append(spelling)
        elif key := _KEYS.get(spelling.strip().lower()):
            if known.setdefault(key, value) != value:
                raise RowError(f"{name} gives its {key} twice, with different values.")
        elif is_switch(spelling):
            switches[spelling] = value
        else:
            refuse_if_meaningful(spelling, value, name)
            others[spelling] = value
    return known, switches, others


def _read_content(message: Message, content: Any, name: str, findings: Findings) -> None:
    if message.role == "tool":
        content = read_result(content, name)
    if not isinstance(content, list):
        message.content = as_text(content, f"{name}.content")
        return
    parts, calls = read_parts(content, name, findings)
    message.calls += calls
    _set_parts(message, message.as_parts() + parts)


def _set_parts(message: Message, parts: list[Part]) -> None:
    message.parts = parts
    message.content = "".join(part.text for part in parts if not part.is_reasoning)
    message.reasoning = "".join(part.text for part in parts if part.is_reasoning)


def _join(turn: Message, more: Message, name: str) -> None:
    if (turn.trained is False) != (more.trained is False):
        raise RowError(
            f"{name} and the item before it make one turn, but only one of them is switched off. "
            "Give both the same switch."
        )
    if parts := more.as_parts():
        _set_parts(turn, turn.as_parts() + parts)
    turn.calls += more.calls
    turn.calls_may_be_text |= more.calls_may_be_text
    turn.others |= more.others


def _check_switches(messages: list[Message], name: str, findings: Findings) -> None:
    """Some trainers would train a user's or a tool's message that is switched on."""
    for index, message in enumerate(messages):
        if message.role != "assistant" and (message.trained or any(part.trained for part in message.parts)):
            # An exporter that fills in a default gives every message a switch, and turns no prompt off.
            if not all(
                each.trained or (each.role == "assistant" and each.trained is False) for each in messages
            ):
                raise RowError(
                    f"{name}[{index}] is switched on, but its role is {message.role}, and only an "
                    "assistant's turns are trained. Remove the switch, or give the row as `text`."
                )
            findings.note("with a switch on every message, though only the assistant's are trained")
            return
