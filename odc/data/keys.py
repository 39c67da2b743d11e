"""Judges the keys that no layout reads, so that none of them changes the meaning of a row unnoticed.

Trainers have many names for a loss mask, so a key is judged by the words in its name and the shape of its
value. A switch, such as `loss_weight`, is honoured. Any other key that may be a mask or a weight is refused,
and so are media. All the rest are named in the report.
"""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from odc.data.rows import RowError, brief

# Under all of these names, 1 means trained. That is not so for `mask`, `masked` or `mask_loss`.
_SWITCH = re.compile(
    r"((is|do|should|compute|use|step|sample|turn|message)_)?"
    r"(weight|loss|train|training|trainable|learn)(_(mask|weight|scale))?"
)
_MASK = re.compile(r"(^|_)(un|no|non)?(mask|weight|loss|train|supervis|grads?(_|$)|gradient)")
# These verbs count where they act on the row or its turns, and so not in `skip_prompt_formatting`.
_VERB = r"(un|no|non)?(learn(ed|able)?|ignored?|skip(ped)?|excluded?)"
_FILLER = r"(is|do|should|to|from|on|in|this|last|first|(row|sample|example|turn|message|token|role)s?)"
_MASKING_VERB = re.compile(rf"({_FILLER}_)*{_VERB}(_({_FILLER}|index|indices|idx|sft))*")
# These are masks whatever they hold, such as `train_on: last`.
_SURELY_MASK = re.compile(r"(^|_)(mask(ing)?$|(train|loss)_on(_|$)|to_(train|mask)$)")
# The last word says what a key is: a `train_id` or a `learning_rate` is no mask.
_NO_MASK = re.compile(r"_(id|step|rate|epoch|time|date|year|at|seed|version|count|score|kg|lbs?)$")
# As the names of columns, these words usually mean something else.
_MASK_IN_MESSAGE = re.compile(
    r"(^|_)(un|no|non)?"
    r"(label|target|includ|exclud|ignor|skip|learn|keep|enabl|disabl|activ|frozen|freeze|omit)"
)
_MEDIA = re.compile(
    r"((input|output|source|chosen|rejected)_)?"
    r"(image|img|picture|photo|screenshot|video|audio|speech_file|wav|media|pixel_value|multi_modal)s?"
    r"(_(url|uri|path|file|filename|bytes|base64|data|list|input|video|grid_thw)s?)?"
)
# Under these names, a value is media if it names such a file.
_MAY_NAME_MEDIA = re.compile(r"image|img|pic|photo|vid|aud|speech|voice|frame|clip|attach|file|path|url|link")
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)$", re.I)
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass
class Findings:
    """What the report is to say of one row."""

    ignored: frozenset[str] = frozenset()
    """The `words` of each of `data.ignored_keys`."""
    notes: dict[str, str] = field(default_factory=dict)
    """Each note, with an example and the remedy if it has them."""
    unused_keys: list[str] = field(default_factory=list)

    def note(self, what: str, example: str = "") -> None:
        self.notes[what] = self.notes.get(what) or example

    def ignores(self, key: str) -> bool:
        return bool(self.ignored) and words(key) in self.ignored

    def pass_over(self, key: str, value: Any, owner: str) -> None:
        """Report a key inside a column that nothing reads, unless it has to be refused."""
        if value is not None:
            if not self.ignores(key):
                refuse_if_meaningful(key, value, owner)
            self.unused_keys.append(key)


def words(key: str) -> str:
    """Makes "lossMask", "Loss mask" and "loss_mask_2" one name."""
    return _words(key[:200])


@functools.lru_cache(maxsize=1024)
def _words(key: str) -> str:
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|(?<=base)64|[^\x00-\x7f]+", key)).lower()


@functools.lru_cache(maxsize=64)
def is_switch(key: str) -> bool:
    return _SWITCH.fullmatch(words(key)) is not None


def as_number(value: Any) -> float | None:
    """A number or a truth value, also as the text that a table's cell holds."""
    if isinstance(value, str):
        return float(value) if _NUMBER.fullmatch(value.strip()) else _TRUTH.get(value.strip().lower())
    return value if isinstance(value, int | float) else None


def read_switches(switches: dict[str, Any], owner: str) -> bool | None:
    """Whether the switches of a row, a message or a part leave it trained. None if there are none."""
    settings = set()
    for key, value in switches.items():
        if as_number(value) not in (0, 1):
            raise RowError(
                f"{owner}: {brief(key)} must be 0 or 1, got {brief(value)}. Trained tokens all have the "
                f"same weight. If it is no weight, {ignoring(key)}"
            )
        settings.add(bool(as_number(value)))
    if len(settings) > 1:
        raise RowError(f"{owner} is switched both on and off, by {brief(switches)}. Keep one of them.")
    return settings.pop() if settings else None


def refuse_media(key: str, value: Any, owner: str) -> None:
    if _holds_media(key, value):
        raise RowError(
            f"{owner} has media under {brief(key)}, and only text is trained. Remove such rows. To train "
            f"on the text without the media, {ignoring(key)}"
        )


def _holds_media(key: str, value: Any) -> bool:
    first, name = value[0] if isinstance(value, list) and value else value, words(key)
    if isinstance(first, str):
        if first.startswith(("data:image/", "data:audio/", "data:video/")):
            return True
        if _MEDIA.fullmatch(name):  # A path, an address or encoded bytes, and not "None" or "newspaper".
            return as_number(first) is None and not re.fullmatch(r"[A-Za-z ]{0,32}|\[\]|N/A|-", first)
        return bool(_MAY_NAME_MEDIA.search(name) and _MEDIA_FILE.search(first[-8:]))
    if isinstance(first, dict):
        # The `datasets` library stores an image or a recording as its bytes and its path.
        is_stored = "bytes" in first and first.keys() <= {"bytes", "path"}
        if is_stored or any(_holds_media(str(inner), each) for inner, each in first.items()):
            return True
    return bool(_MEDIA.fullmatch(name) and first) and as_number(first) is None


def refuse_if_meaningful(key: str, value: Any, owner: str, *, is_column: bool = False) -> None:
    """Refuse a key that nothing reads if it holds media, or may be a mask or a weight."""
    refuse_media(key, value, owner)
    name = words(key)
    named = (
        _MASK.search(name)
        or _MASKING_VERB.fullmatch(name)
        or (not is_column and _MASK_IN_MESSAGE.search(name))
    )
    if _surely_masks(key, value) or (named and not _NO_MASK.search(name) and _holds_numbers(value)):
        raise may_be_mask(key, value, owner)
    for inner, each in value.items() if isinstance(value, dict) else ():
        # In a row's metadata, a weight or a loss is usually a measurement, unless it would switch it off.
        is_measured = is_column and bool(as_number(each))
        if _surely_masks(str(inner), each) or (
            is_switch(str(inner)) and _holds_numbers(each) and not is_measured
        ):
            raise may_be_mask(key, value, owner)


def _surely_masks(key: str, value: Any) -> bool:
    return _SURELY_MASK.search(words(key)) is not None and value not in (None, "", [], {})


def may_be_mask(key: str, value: Any, owner: str) -> RowError:
    return RowError(
        f"{owner} has {brief(key)}: {brief(value)}, which may be a mask or a weight of unknown meaning. "
        "Say what is trained with `weight` (0 or 1) on a message or a part, or with `loss_mask` beside "
        f"input_ids. If it is neither, {ignoring(key)}"
    )


def ignoring(key: str) -> str:
    """The remedy for a key that was refused by mistake."""
    return f"set data.ignored_keys=[{key[:60]}]."


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_numbers, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str) and value.startswith("["):  # A list in a table's cell.
        value = re.split(r"[,\]]", value[1:40])[0]
    return as_number(value) is not None
