"""Reads what a message holds: its text, reasoning and tool calls, whole or as a list of parts."""

import json
from typing import Any, NamedTuple

from odc.data.keys import Findings, is_switch, read_switches, words
from odc.data.rows import RowError, brief, unpack

Call = dict[str, Any]
"""A tool call as templates expect it: `type`, `function` with `name` and `arguments`, and perhaps `id`."""

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning", "reasoning_text", "summary_text")
_CALLS = ("tool_call", "tool_use", "function_call")
_MEDIA_WORDS = {"image", "audio", "video"}
_MEDIA_KEYS = {"source", "data", "image", "image_url", "input_audio"}
_TEXT_KEYS = ("text", "thinking", "value", "reasoning", "refusal", "content")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


class Part(NamedTuple):
    text: str
    is_reasoning: bool = False
    trained: bool | None = None
    """None unless the part has a switch of its own."""


def as_text(value: Any, name: str) -> str:
    """Text as it is. Whole numbers are taken too, since exporters turn the answer "18" into one."""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise RowError(f"{name} must be text, got {brief(value)}.")


def read_parts(content: list[Any], name: str, findings: Findings) -> tuple[list[Part], list[Call]]:
    parts, calls = [], []
    for given in content:
        if isinstance(given, str):
            parts.append(Part(given))
            continue
        if not isinstance(given, dict) or not given.keys() & {"type", "text"}:
            raise RowError(f"{name}.content must be text or a list of parts, got {brief(content)}.")
        part = {key: value for key, value in given.items() if value is not None}
        kind = part.pop("type", "text")
        if kind in _CALLS:
            call = unpack(part.pop("value"), f"{name}: a tool call") if "value" in part else part
            calls.append(read_call(call, name, findings))
            if call is part:
                continue
        else:
            text = part.pop(next((key for key in _TEXT_KEYS if key in part), ""), None)
            if kind not in (*_TEXT, *_REASONING) or not isinstance(text, str):
                raise RowError(f"{name} has a part of type {brief(kind)} with no text. Only text is trained.")
            switches = {
                key: part.pop(key) for key in list(part) if is_switch(key) and not findings.ignores(key)
            }
            parts.append(Part(text, kind in _REASONING, read_switches(switches, f"a part of {name}")))
        for key, value in part.items():
            findings.pass_over(key, value, f"a part of {name}")
    return parts, calls


def read_result(content: Any, name: str) -> Any:
    """A tool's result as text or text parts. Any other value is data, which the model sees as JSON."""
    if isinstance(content, str):
        return content
    items = content if isinstance(content, list) else [content]
    kinds = [item.get("type") if isinstance(item, dict) else None for item in items]
    if isinstance(content, list) and kinds and all(kind in _TEXT for kind in kinds):
        return content
    # A lone object is usually data, whose `type` may be anything.
    are_parts = isinstance(content, list) or (isinstance(content, dict) and content.keys() & _MEDIA_KEYS)
    for kind in kinds if are_parts else ():
        if isinstance(kind, str) and _MEDIA_WORDS.intersection(words(kind).split("_")):
            raise RowError(f"{name} has a part of type {brief(kind)} with no text. Only text is trained.")
    return json.dumps(content, ensure_ascii=False, default=str)


def read_call(call: Any, name: str, findings: Findings) -> Call:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(f"{name} has a tool call without a function name: {brief(call)}.")
    spelling = next((key for key in _ARGUMENT_KEYS if key in function), "")
    given = function.get(spelling)
    arguments = unpack(given or {}, f"{name}: `arguments` of {function['name']}")
    if not isinstance(arguments, dict):
        raise RowError(f"{name}: `arguments` of {function['name']} must be an object, got {brief(given)}.")
    for key, value in (call | function).items():
        if key not in ("id", "call_id", "index", "type", "function", "name", spelling):
            findings.pass_over(key, value, f"a tool call of {name}")
    identity = next(({"id": call[key]} for key in ("call_id", "id") if call.get(key) is not None), {})
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def parse_tools(value: Any, name: str) -> list[dict[str, Any]] | None:
    """Tool definitions, each as `{"type": "function", "function": ...}`."""
    tools = unpack(value or None, name)
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError(f"{name} must be a list of tool definitions, got {brief(tools)}.")
    return [{"type": "function", "function": tool.get("function", tool)} for tool in tools]
