"""Recognises a row by its fields and turns it into a conversation, text or token ids."""

import math
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from odc.data.columns import Fields, fold
from odc.data.dataset import label_as_truth
from odc.data.keys import Findings
from odc.data.messages import Message, parse_messages
from odc.data.parts import as_text, parse_tools
from odc.data.rows import RowError, brief, unpack
from odc.data.templates import check_variables
from odc.data.token_rows import Ids, read_ids

_TRANSCRIPT_TURN = "\n\nAssistant:"
# Messages in a table's cell. Python's quotes count too, so that they are refused and not trained as text.
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*(?:["']content["']\s*:.*?)?"""
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)\b""",
    re.DOTALL,
)
_ENDS_WITH_OPENING_TAG = re.compile(r"<(thinking|thought|reasoning|answer|solution)>\s*$")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    context: int = 0
    """How many leading messages are never trained."""
    variables: Mapping[str, Any] = MappingProxyType({})
    """The row's `chat_template_kwargs`."""
    prefilled: bool = False
    """Whether it is a prompt whose last message the model is to continue."""

    def trained_turns(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self.messages)
            if message.role == "assistant" and index >= self.context and message.trained is not False
        ]


class Text(NamedTuple):
    prompt: str
    completion: str


Example = Chat | Text | Ids


def as_sample(row: Fields, has_template: bool) -> Example:
    """The row as one sample to train on."""
    if "input_ids" in row:
        return read_ids(row)
    if "chosen" in row and "rejected" in row and "completion" not in row:
        raise RowError(
            "the row is a preference pair. Set objective.type=dpo, or train on its better side with "
            f"data.columns.completion={row.peek('chosen')[1]}."
        )
    if "messages" in row:
        chat = _context(row)
        answered = any(message.role == "assistant" for message in chat.messages)
        if "completion" not in row or (answered and "completion" not in row.mapped):
            _refuse_undesirable(row, "messages")
            return chat
    if "completion" in row and ("messages" in row or "prompt" in row):
        _refuse_undesirable(row, "completion")
        answered_row = _answered(row, "completion", has_template)
        if isinstance(answered_row, Chat) and ("history" in row or "messages" in row):
            return answered_row._replace(context=0)
        if isinstance(answered_row, Chat):
            _refuse_trained_context(answered_row)
        return answered_row
    if "completion" in row.mapped:
        if _is_whole(answer := _answer(row, "completion")):
            return _chat(row, answer)
        raise RowError(f"the answer has no prompt. Set data.columns.prompt=COLUMN. {row.listing()}")
    if "text" in row:
        return Text("", as_text(*row.take("text")))
    if "prompt" in row:
        raise RowError(
            "the row has a prompt but no answer. Set objective.type=grpo to train on prompts, or name "
            f"the answer with data.columns.completion=COLUMN (or COLUMN.KEY). {row.listing()}"
        )
    raise row.unrecognised("messages, text, input_ids, or prompt and completion")


def as_pair(row: Fields, has_template: bool) -> tuple[Example, Example]:
    """The row's chosen and rejected sides."""
    if "rejected" in row and "chosen" not in row:  # In ms-swift's layout, it stands beside an ordinary row.
        if "messages" in row and (pair := _with_other_ending(row)):
            return pair
        if "completion" in row and ("messages" in row or "prompt" in row):
            return _answered(row, "completion", has_template), _answered(row, "rejected", has_template)
    if "chosen" not in row or "rejected" not in row:
        raise RowError(
            "a preference pair needs `chosen` and `rejected`. Name them with data.columns.chosen=COLUMN "
            f"and data.columns.rejected=COLUMN. {row.listing()}"
        )
    chosen, rejected = _answer(row, "chosen"), _answer(row, "rejected")
    if _is_whole(chosen) or _is_whole(rejected):  # A `prompt` beside them only repeats their start.
        return _split_chats(_chat(row, chosen), _chat(row, rejected))
    if "messages" in row or "prompt" in row:
        return _answered(row, "chosen", has_template), _answered(row, "rejected", has_template)
    texts = chosen[0].content, rejected[0].content
    common = os.path.commonprefix(texts)  # noqa: RUF071
    turn = common.rfind(_TRANSCRIPT_TURN)
    split = turn + len(_TRANSCRIPT_TURN) if turn >= 0 else max(common.rfind(" "), common.rfind("\n"))
    if split <= 0:
        raise RowError(f"the pair has no prompt. Set data.columns.prompt=COLUMN. {row.listing()}")
    return Text(common[:split], texts[0][split:]), Text(common[:split], texts[1][split:])


def as_prompt(row: Fields, has_template: bool) -> tuple[Example, dict[str, Any]]:
    """The row as a prompt to continue, and its other columns."""
    example: Example
    answer = None
    if "input_ids" in row:
        example = read_ids(row, as_prompt=True)
    elif "messages" in row or "prompt" in row:
        example = _context(row)
        last = example.messages[-1]
        if last.role == "assistant" and _is_prefill(row, last):
            example = example._replace(prefilled=True)
        elif last.role == "assistant":
            answer = example.messages.pop().content
        if len(example.messages) <= example.prefilled:
            raise RowError("the row has an answer but no prompt.")
        if not has_template and _is_bare(row):
            example = Text(example.messages[0].content, "")
    elif "text" in row:
        example = Text(as_text(*row.take("text")), "")
    else:
        raise row.unrecognised("prompt, messages, text or input_ids")
    extras = row.unused(keep=row.peek("chat_template_kwargs")[1])
    others = {fold(column): value for column, value in extras.items()}
    rule = others.get("reward_model")
    truths = [
        row.peek("ground_truth")[0],
        rule.get("ground_truth") if isinstance(rule, dict) else None,
        others.get("answer"),  # Ahead of a worked `solution`.
        row.peek("completion")[0],
        # With nothing else to choose from, `Dataset.extras` takes the label.
        None if answer is None else label_as_truth(extras),
        answer,
    ]
    if found := [truth for truth in truths if truth is not None]:
        extras["ground_truth"] = found[0]
    if answer and len(found) > 1:
        row.findings.note(
            "with a final assistant turn that is left out of the prompt",
            f"{brief(answer)}. If the model is to continue it, set data.columns.prompt="
            f"{row.peek('messages')[1]}",
        )
    return example, extras


def _is_prefill(row: Fields, last: Message) -> bool:
    """Whether the model is to continue a final assistant turn. In `messages`, it is usually the answer."""
    asked = [last.others.pop(key, None) for key in ("prefix", "partial")]
    if not last.content.strip() or last.calls:
        if "messages" not in row and (last.calls or last.reasoning):
            raise RowError("the prompt ends with a tool call or reasoning, which the model cannot continue.")
        return False
    if "messages" not in row or True in (*asked, row.other("continue_final_message")):
        return True
    if is_open := last.leaves_thought_open() or bool(_ENDS_WITH_OPENING_TAG.search(last.content[-100:])):
        row.findings.note(
            "with a final assistant turn that leaves a tag open, and so is continued",
            brief(last.content[-60:]),
        )
    return is_open


def rollout(row: Fields) -> dict[str, Any]:
    """`group` and `reward`, where the row has them."""
    extras = {
        field: row.take(field)[0] for field in ("group", "reward") if row.peek(field)[0] not in (None, "")
    }
    if "reward" not in extras:
        return extras
    try:
        reward = float(extras["reward"])
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not math.isfinite(reward):
        raise RowError(f"reward must be a finite number, got {brief(extras['reward'])}.")
    return {**extras, "reward": reward}


def _refuse_trained_context(chat: Chat) -> None:
    context = chat.messages[: chat.context]
    # A switch on every message is an exporter's default.
    if any(each.trained for each in context) and not all(each.trained for each in context):
        raise RowError(
            "a turn of the prompt is switched on, but only the completion is trained. Remove the switch, or "
            "give the whole conversation as `messages`."
        )


def _refuse_undesirable(row: Fields, field: str) -> None:
    """Unpaired preference data marks the answers that a model should avoid with `label: false`."""
    for name, refused in (("label", ("false",)), ("kto_tag", ("false", "0"))):
        if field not in row.mapped and str(row.other(name)).lower() in refused:
            raise RowError(
                f"`{name}` is false, which marks an answer to avoid. Remove such rows, or train on them "
                f"anyway with data.columns.{field}={row.peek(field)[1]}."
            )


def _context(row: Fields) -> Chat:
    """The conversation before any separate answer."""
    value, name = row.take("messages" if "messages" in row else "prompt")
    if isinstance(value, dict) and "messages" in value:  # A whole request, as in OpenAI's preference files.
        for key in value:
            if key not in ("messages", "tools"):
                row.findings.pass_over(key, value[key], name)
        messages = parse_messages(value["messages"], name, row.findings)
        return Chat(messages, parse_tools(value.get("tools"), name), variables=_variables(row))
    if "messages" in row or _holds_messages(row, value):
        return _chat(row, parse_messages(value, name, row.findings))
    parts = [as_text(value, name), as_text(*row.take("input")) if "input" in row else ""]
    return _chat(row, [*_history(row), Message("user", "\n\n".join(filter(None, parts)))])


def _history(row: Fields) -> list[Message]:
    value, name = row.take("history")
    turns = unpack(value or [], name)
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise RowError(f"{name} must be a list of [question, answer] pairs, got {brief(turns)}.")
    return [
        Message(role, as_text(text, name))
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _chat(row: Fields, messages: list[Message]) -> Chat:
    if messages[0].role != "system" and "system" in row and (text := as_text(*row.take("system"))):
        messages = [Message("system", text), *messages]
    return Chat(messages, parse_tools(*row.take("tools")), variables=_variables(row))


def _variables(row: Fields) -> dict[str, Any]:
    value, name = row.take("chat_template_kwargs")
    variables = unpack(value or {}, name) or {}
    check_variables(variables, name)
    return {key: value for key, value in variables.items() if value is not None}


def _answer(row: Fields, field: str) -> list[Message]:
    value, name = row.take(field)
    if _holds_messages(row, value):
        return parse_messages(value, name, row.findings)
    is_number = type(value) is float and math.isfinite(value)
    return [Message("assistant", str(value) if is_number else as_text(value, name))]


def _answered(row: Fields, field: str, has_template: bool) -> Example:
    answer = _answer(row, field)
    if _is_whole(answer) and not _continues(row, answer):
        return _chat(row, answer)
    chat = _context(row)
    if not has_template and _is_bare(row) and not _holds_messages(row, row.peek(field)[0]):
        return Text(chat.messages[0].content, answer[0].content)
    return chat._replace(messages=chat.messages + answer, context=len(chat.messages))


def _with_other_ending(row: Fields) -> tuple[Chat, Chat] | None:
    """`messages` is the chosen side, and `rejected` replaces all that follows the last user message."""
    chosen, rejected = _context(row), _answer(row, "rejected")
    if chosen.messages[-1].role != "assistant":
        return None
    if _is_whole(rejected):
        return _split_chats(chosen, _chat(row, rejected))
    asked = max((i + 1 for i, message in enumerate(chosen.messages) if message.role == "user"), default=0)
    if not asked:
        raise RowError("the pair has no prompt, since `messages` has no user message.")
    chosen = chosen._replace(context=asked)
    return chosen, chosen._replace(messages=chosen.messages[:asked] + rejected)


def _split_chats(chosen: Chat, rejected: Chat) -> tuple[Chat, Chat]:
    shared, most = 0, min(len(chosen.messages), len(rejected.messages)) - 1
    while shared < most and chosen.messages[shared].says_the_same(rejected.messages[shared]):
        shared += 1
    if not shared or any(side.messages[shared].role != "assistant" for side in (chosen, rejected)):
        raise RowError("`chosen` and `rejected` must be the same conversation until an assistant's turn.")
    return chosen._replace(context=shared), rejected._replace(context=shared)


def _is_whole(answer: list[Message]) -> bool:
    """Whether an answer's column holds the conversation from its start."""
    return answer[0].role != "assistant"


def _continues(row: Fields, answer: list[Message]) -> bool:
    """Whether `answer` follows the row's prompt, though it opens with a turn that is not an assistant's."""
    if answer[0].role == "tool":
        return True
    value, name = row.peek("messages" if "messages" in row else "prompt")
    if answer[0].role != "user" or not ("messages" in row or _holds_messages(row, value)):
        return False
    listed = value.get("messages", value) if isinstance(value, dict) else value
    prompt = parse_messages(listed, name, Findings(row.findings.ignored))
    return all(message.content.strip() != answer[0].content.strip() for message in prompt)


def _is_bare(row: Fields) -> bool:
    """Whether the row's prompt is plain text to continue. An instruction or a question needs a template."""
    value, column = row.peek("prompt")
    if _holds_messages(row, value) or any(
        row.peek(field)[0] for field in ("messages", "system", "history", "tools")
    ):
        return False
    return "prompt" in row.mapped or fold(column) == "prompt"


def _holds_messages(row: Fields, value: Any) -> bool:
    if isinstance(value, str):
        return not row.typed and _MESSAGES_AS_TEXT.match(value) is not None
    return isinstance(value, dict | list)
