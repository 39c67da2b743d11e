"""The built-in reward: whether a maths answer is right."""

import ast
import contextlib
import json
import math
import re
from dataclasses import dataclass
from fractions import Fraction

from odc.data import Prompt, Tokenizer
from odc.data.rows import brief
from odc.errors import UsageError
from odc.objectives.rewards import REWARDS, Answer, Reward

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash that follows a word, a number or a bracket is no sign: "10-3", "pages 4-5".
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)\]])-)?(?P<top>{_DECIMAL})(?:[eE](?P<power>[-+]?\d{{1,3}})(?!\d))?"
    rf"(?: ?/ ?(?P<bottom>-?(?:{_DECIMAL})))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{(-?[\d.,]+)\}|(\d))\s*(?:\{(-?[\d.,]+)\}|(\d))")
_MIXED = re.compile(r"(?<![\w.,/^])(\d{1,9}) ?\\[dt]?frac\s*(?:\{(\d{1,9})\}|(\d))\s*(?:\{(\d{1,9})\}|(\d))")
_DECORATION = re.compile(r"\\?[$%€£]|\\[,!;]|\\left|\\right|\^\{?\\circ\}?|\*\*")
_TEXT = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\{([^{}]*)\}")
_LEAD = re.compile(r"^\s*(?:[A-Za-z]\s*=)?\s*\+?")
_UNITS = re.compile(r"(\s+[A-Za-z]{2,})*\s*\.?")
# Inside \text, even one letter is a unit and no variable: "5\text{ m}", "9\text{ cm}^2".
_TEXT_UNIT = re.compile(r"\\(?:text|mbox)\{[A-Za-z/ ]+\}(?:\^[23]|\^\{[23]\})?\s*\.?$")
_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?=[,.:]?(?:\s|$))")
_MOST_WORDS = 10  # A ground truth with more is an explanation, which no answer would repeat to the letter.
_MOST_CHARACTERS = 10_000  # Of a list of accepted answers.
_MOST_DIGITS = 1000  # Python refuses to read far longer integers.


@REWARDS.register("math")
@dataclass(frozen=True)
class Math(Reward):
    """1 if the final answer equals the row's ground truth, else 0.

    It is the last `\\boxed{}`, else what follows the last `####`, else the last number.
    """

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
    return any(_equals(text, _expected(each)) for each in (truth, *_alternatives(truth)))


def _can_be_met(truth: object) -> bool:
    written = _written_value(truth)
    if isinstance(written, dict) and written:
        return False
    return any(_expected(each) != "" for each in _alternatives(truth) or [truth])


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


def _equals(text: str, expected: Fraction | str) -> bool:
    if expected == "":
        return False
    if (boxed := _boxed(text)) is not None:
        return _value(boxed) == expected
    marked = _after_hashes(text)
    if isinstance(expected, str):
        return _value(marked or text) == expected
    # A Markdown heading starts with #### too, so a line without a number does not count as a mark.
    numbers = list(_NUMBER.finditer(_plain(marked or "")))[:1] or list(_NUMBER.finditer(_plain(text)))
    return bool(numbers) and _number(numbers[-1]) == expected


def _expected(truth: object) -> Fraction | str:
    return _value(_final(truth))


def _final(truth: object) -> str:
    """A ground truth may be a worked solution."""
    text = str(truth)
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


def _plain(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\ ", " ")
    text = _MIXED.sub(_improper, text)
    text = _FRACTION.sub(lambda match: "/".join(filter(None, match.groups())), text)
    return _DECORATION.sub("", _TEXT.sub(r" \1", text))


def _improper(mixed: re.Match[str]) -> str:
    """Two and a half is 5/2. With its digits run together, it would be 21/2."""
    whole, top, bottom = map(int, filter(None, mixed.groups()))
    return f"{whole * bottom + top}/{bottom}"


def _value(text: str) -> Fraction | str:
    """The number that `text` is, with or without units. Anything else is compared as text, without spaces."""
    text, bare = (_LEAD.sub("", _plain(each)) for each in (text, _TEXT_UNIT.sub("", text)))
    match = _NUMBER.match(bare)
    if match and _UNITS.fullmatch(bare, match.end()) and (number := _number(match)) is not None:
        return number
    return re.sub(r"\\[dt]frac", r"\\frac", "".join(text.split())).removesuffix(".")


def _number(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MOST_DIGITS:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match["top"], match["bottom"] or "1"))
    sign = -1 if match["minus"] else 1
    return sign * top * Fraction(10) ** int(match["power"] or 0) / bottom if bottom else None
