"""The built-in chat templates, and the meaning of `data.chat_template` and its variables."""

from pathlib import Path
from typing import Any

from odc.data.rows import RowError, brief
from odc.errors import UsageError

# Tools are written in the Hermes convention, which inference servers can parse.
_BODY = r"""
{%- set has_system = messages and messages[0].role == 'system' -%}
{{- start -}}
{%- if has_system or tools -%}
    {{- header('system') ~ (messages[0].content if has_system else '') -}}
    {%- if tools -%}
        {{- ('\n\n' if has_system else '') ~ 'You may call these tools:\n<tools>\n' -}}
        {%- for tool in tools %}{{ tool | tojson ~ '\n' }}{% endfor -%}
        {{- '</tools>' -}}
    {%- endif -%}
    {{- other_end -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {{- header(message.role) -}}
    {%- if message.reasoning_content -%}
        {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' -}}
    {%- endif -%}
    {{- message.content or '' -}}
    {%- for call in message.tool_calls or [] -%}
        {{- '\n' if message.content or not loop.first else '' -}}
        {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} -%}
        {{- '<tool_call>\n' ~ body | tojson ~ '\n</tool_call>' -}}
    {%- endfor -%}
    {{- answer_end if message.role == 'assistant' else other_end -}}
{%- endfor -%}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif -%}
"""
_CHATML = r"""{%- macro header(role) %}{{ '<|im_start|>' ~ role ~ '\n' }}{% endmacro -%}
{%- set start, answer_end, other_end = '', '<|im_end|>\n', '<|im_end|>\n' -%}"""
_PLAIN = r"""{%- macro header(role) %}{{ role | capitalize ~ ':\n' }}{% endmacro -%}
{%- set start = bos_token if bos_token and bos_token != eos_token else '' -%}
{%- set answer_end, other_end = eos_token ~ '\n\n', '\n\n' -%}"""

_BUILT_IN = {"chatml": _CHATML + _BODY, "plain": _PLAIN + _BODY, "none": None}
# These are arguments of transformers' rendering, which follow from the row.
_RESERVED = (
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
)


def resolve_template(choice: str) -> str | None:
    """The Jinja source that a value of `data.chat_template` stands for."""
    if choice in _BUILT_IN:
        return _BUILT_IN[choice]
    if "{{" in choice or "{%" in choice:
        return choice
    try:
        source = Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UsageError(
            f"data.chat_template={choice!r} is not {', '.join(_BUILT_IN)}, Jinja source "
            f"or a file that can be read ({getattr(error, 'strerror', error)})."
        ) from None
    if choice.endswith(".json") or ("{{" not in source and "{%" not in source):
        raise UsageError(f"data.chat_template: {choice} must hold a Jinja template and nothing else.")
    return source


def check_variables(variables: Any, name: str) -> None:
    if not isinstance(variables, dict):
        raise RowError(f"{name} must be an object of the template's variables, got {brief(variables)}.")
    if reserved := [key for key in _RESERVED if key in variables]:
        raise RowError(f"{name} cannot set `{reserved[0]}`, which follows from each row. Remove it.")
