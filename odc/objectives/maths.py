"""The built-in reward: whether a maths answer is right."""

import ast
import contextlib
import json
import logging
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from odc.data import Prompt, Tokenizer
from odc.data.rows import brief
from odc.errors import UsageError
from odc.objectives.rewards import REWARDS, Answer, Reward

_NEGATIVE_AMOUNT = re.compile(r"-\$(?=\d)")  # math-verify would take the sign for LaTeX's.
_ANSWER = re.compile("answer", re.IGNORECASE)  # math-verify would take the number after it, and not the last.
# math-verify finds no number after a plus sign.
_PLUS_SIGN = re.compile(r"(^\s*|(?<!\S)[^\W\d_]{2,}:?\s+)\+(?=\d)")
# Text with a number in it is no unit. math-verify would drop the "or 6" of a hedge, and keep the unit after a
# bold number.
_TEXT_WITH_NUMBER = re.compile(
    r"\\(?:text|textbf|mathbf|mathrm|mbox)\{(?=[^{}]*?(?<![\w^])(?<!\^-)\d)([^{}]*)\}"
)
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?=[,.:]?(?:\s|$))")
_MOST_WORDS = 10  # A ground truth with more is an explanation, which no answer would repeat to the letter.
_MOST_CHARACTERS = 10_000  # Of a list of accepted answers.


@REWARDS.register("math")
@dataclass(frozen=True)
class Math(Reward):
    """1 if the final answer equals the row's ground truth, else 0.

    It is the last `\\boxed{}`, else what follows the last `####`, else the last number. math-verify reads
    and compares the two.
    """

    runs_in_threads = False
    zero_after_s = 5.0  # math-verify's own limit. It would work for ever on a tower of powers.

    score_cut_off: bool = False
    """Whether an answer that was cut off can be right. Its last number is seldom meant as the result."""

    def __call__(self, answer: Answer) -> float:
        if answer.cut_off and not self.score_cut_off:
            return 0.0
        return float(is_right(answer.text, answer.row["ground_truth"]))

    def check(self, prompt: Prompt, tokenizer: Tokenizer | None) -> None:
        truth = prompt.extras.get("ground_truth")
        if tokenizer is None:
            raise UsageError("objective.reward=math reads text. Set model.tokenizer.")
        _as_latex("1")  # Loads math-verify now, which would take much of the first answer's time.
        is_number = type(truth) is int or (type(truth) is float and math.isfinite(truth))
        if not (is_number or isinstance(truth, str)) or not _can_be_met(truth):
            raise UsageError(
                f"objective.reward=math needs a ground truth, as text or a number, and got {brief(truth)}. "
                "Name its column with data.columns.ground_truth."
            )
        if all(len(_WORD.findall(_final(each))) > _MOST_WORDS for each in _alternatives(truth) or [truth]):
            raise UsageError(
                f"the ground truth {brief(truth)} is prose, with no short result in \\boxed{{}} or after "
                "####, so objective.reward=math would give every answer 0. Name the result's column with "
                "data.columns.ground_truth, or choose another reward."
            )


def is_right(text: str, truth: str | float) -> bool:
    return any(_equals(text, _final(each)) for each in (truth, *_alternatives(truth)))


def _can_be_met(truth: object) -> bool:
    written = _written_value(truth)
    if isinstance(written, dict) and written:
        return False
    return any(_final(each).strip() for each in _alternatives(truth) or [truth])


def _alternatives(truth: object) -> list[object]:
    """The accepted answers in text such as `["7", "seven"]`. Several bare numbers are an interval instead."""
    written = _written_value(truth)
    if isinstance(written, str):
        return [written]
    if not isinstance(written, list):
        return []
    is_one_number = len(written) == 1 and type(written[0]) in (int, float)
    return written if is_one_number or all(isinstance(each, str) for each in written) else []


def _written_value(truth: object) -> object:
    """The value of a ground truth that an exporter wrote as JSON or as a Python literal, or None."""
    text = truth.strip() if isinstance(truth, str) else ""
    if len(text) > _MOST_CHARACTERS or not text.startswith(("[", '"', '{"', "{'")):
        return None
    # Exporters escape backslashes, but people do not, and "\frac" would then hold a form feed.
    text = re.sub(r"""\\(u[0-9a-fA-F]{4}|[\\"'/])|\\""", lambda match: match[0] if match[1] else "\\\\", text)
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None


def _equals(text: str, expected: str) -> bool:
    from math_verify import verify

    def matches(given: list[Any]) -> bool:
        return bool(verify(_as_latex(expected), given, timeout_seconds=None))

    boxed, marked, word = _boxed(text), _after_hashes(text) or "", expected.strip().casefold()
    if word.isalpha() and word not in (boxed or marked or text).casefold():
        return False  # math-verify reads a word as a product of letters, which any anagram equals.
    if boxed is not None:
        return matches(_as_latex(boxed))
    if marked and matches(_as_latex(marked)):
        return True
    # A Markdown heading starts with #### too, so a line without a result does not count as a mark.
    prose = _PLUS_SIGN.sub(r"\1", _ANSWER.sub("result", text))
    given = _parsed(marked.partition(" ")[0]) or _parsed(marked) or _parsed(prose)
    return matches(given or [(marked or text).strip()])


def _as_latex(text: str) -> list[Any]:
    return _parsed(f"\\boxed{{{text}}}")


@lru_cache(maxsize=256)  # The answers of a group have one ground truth.
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    # It would warn that it has no time limit. The caller keeps one.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    text = _NEGATIVE_AMOUNT.sub("-", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ""))
    parsed: list[Any] = parse(_TEXT_WITH_NUMBER.sub(r"\1", text), parsing_timeout=None)
    return parsed


def _final(truth: object) -> str:
    """A ground truth may be a worked solution."""
    text = np.format_float_positional(truth, trim="-") if isinstance(truth, float) else str(truth)
    return _boxed(text) or _after_hashes(text) or text


def _boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if found else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return None


def _after_hashes(text: str) -> str | None:
    _, found, rest = text.rpartition("####")
    return rest.strip().partition("\n")[0].rstrip().rstrip("!") if found else None
