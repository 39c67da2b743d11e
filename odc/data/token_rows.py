"""Rows that were tokenized elsewhere: their ids, labels and masks."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np

from odc.data.columns import Fields, fold
from odc.data.dataset import IGNORE
from odc.data.keys import as_number, ignoring, may_be_mask, words
from odc.data.rows import RowError, brief, unpack

# Tokenizers write these, and they say nothing about what is trained.
FROM_TOKENIZERS = ("attention_mask", "special_tokens_mask", "token_type_ids")
_SAMPLE_NUMBERS = re.compile("doc|seq|segment|sample|example")
_ANSWER_START = re.compile(
    r"(^|_)(prompt|prefix|context|source|response|completion|answer|target)_(len|start|tokens)"
)


class Ids(NamedTuple):
    """Without padding. Whether the ids are in the vocabulary has not been checked."""

    input_ids: np.ndarray
    labels: np.ndarray


def read_ids(row: Fields, as_prompt: bool = False) -> Ids:
    """A token is trained if its label and every one of the row's masks say so."""
    ids = _integers(row.take("input_ids")[0], "input_ids")
    labels, real = ids.copy(), np.ones(len(ids), bool)
    if "attention_mask" in row:
        real = _mask(row.take("attention_mask")[0], "attention_mask", len(ids))
    if not as_prompt:
        if "labels" in row:
            labels = _integers(row.take("labels")[0], "labels", len(ids))
        for mask, name in row.take_all("loss_mask"):
            labels[~_mask(mask, name, len(ids))] = IGNORE
        for name, value in row.unused().items():
            if fold(name) not in FROM_TOKENIZERS and not row.findings.ignores(name):
                _refuse_structure(name, value, real, row.typed)
                if _ANSWER_START.search(words(name)) and as_number(value) and IGNORE not in labels:
                    raise may_be_mask(name, value, "the row")
    if not real.any():
        raise RowError("input_ids holds no token.")
    return Ids(ids[real], labels[real])


def _refuse_structure(name: str, value: Any, real: np.ndarray, typed: bool) -> None:
    """Refuse a column that has the shape of a mask, or that divides the row into samples."""
    if not typed and isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(RowError):
            value = unpack(value, name)
    if not isinstance(value, list) or len(value) < 2 or not set(map(type, value)) <= {int, bool, float}:
        return
    try:
        numbers = np.array(value, np.float64)
    except OverflowError:
        return
    ends = (len(real), real.sum())
    if len(numbers) == len(real):  # One for each token. Padding often repeats a position.
        numbers = numbers[real]
        steps = np.diff(numbers)
        if "pos" in fold(name):
            packed = (numbers[1:] == 0).any() or (steps < 0).any()
        elif IGNORE in numbers or (
            0 in numbers and np.isin(numbers, (0, 1)).all() and "id" not in fold(name)
        ):
            raise may_be_mask(name, value, "the row")
        else:  # Each token has the number of its sample.
            packed = set(steps) == {0, 1} or (bool(_SAMPLE_NUMBERS.search(fold(name))) and steps.any())
    else:
        are_lengths = np.count_nonzero(numbers) > 1 and numbers.min() >= 0 and numbers.sum() in ends
        are_offsets = np.count_nonzero(numbers) > 1 and (np.diff(numbers) > 0).all() and numbers[-1] in ends
        packed = type(value[0]) is int and (are_lengths or are_offsets)
    if packed:
        # As one sample, the samples of a packed row would attend to each other.
        raise RowError(
            f"{brief(name)} divides the row into several samples. Give each sample a row: ODC packs them. "
            f"To train the row as one sample, {ignoring(name)}"
        )


def _integers(value: Any, name: str, length: int | None = None, bools: bool = False) -> np.ndarray:
    value = unpack(value, name)
    if not isinstance(value, list):
        raise RowError(f"{name} must be a list of integers, got {brief(value)}.")
    allowed = {int, bool} if bools else {int}
    if not set(map(type, value)) <= allowed:
        index = next(index for index, each in enumerate(value) if type(each) not in allowed)
        raise RowError(f"{name}[{index}] must be an integer, got {brief(value[index])}.")
    if length is not None and len(value) != length:
        raise RowError(
            f"{name} has {len(value)} entries and input_ids has {length}. They must be equally long."
        )
    try:
        return np.array(value, dtype=np.int64)
    except OverflowError:
        raise RowError(f"{name} holds {brief(max(value, key=abs))}, outside any vocabulary.") from None


def _mask(value: Any, name: str, length: int) -> np.ndarray:
    mask = _integers(value, name, length, bools=True)
    if ((mask != 0) & (mask != 1)).any():
        raise RowError(f"{name} must hold only 0 and 1.")
    return mask.astype(bool)
