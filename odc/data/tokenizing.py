"""Tokenizes text and masks it, in bounded memory however long the text is."""

import bisect
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from odc.data.chat import Span
from odc.data.dataset import IGNORE, Sample
from odc.data.rows import RowError
from odc.data.tokenizer import Tokenizer

# The tokenizer takes some hundred bytes of memory for each byte of text, so of a longer text than
# _WHOLE_BYTES only the start is tokenized: as much as `data.max_length` can keep, and a margin of tokens
# that lets the cut change none of those.
_WHOLE_BYTES = 2**20
_MARGIN = 1024
MAX_BYTES = 2**23
MAX_TOKENS = 2**21


class Tokenized(NamedTuple):
    sample: Sample
    beyond: int = 0
    """An estimate of how many more tokens the text has. If any, `sample` is over the length limit itself."""
    trains_beyond: bool = False


def tokenize(tokenizer: Tokenizer, text: str, spans: list[Span], max_length: int) -> Tokenized:
    """Trains each token that overlaps a span, such as one that joins a prompt's space to the answer."""
    try:
        data = text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            f"the text holds {text[error.start]!r}, half of a surrogate pair. Remove it."
        ) from None
    if len(data) <= _WHOLE_BYTES:
        encoding, beyond = tokenizer.encode(text), 0
    else:
        encoding, beyond = _encode_start(tokenizer, data, max_length + _MARGIN)
    ids = np.array(encoding.ids, dtype=np.int64)
    labels = np.full_like(ids, IGNORE)
    tokens = range(len(ids))
    characters: Any = encoding.token_to_chars
    for start, end in spans:
        if start < end:
            first = bisect.bisect_right(tokens, start, key=lambda token: characters(token)[1])
            last = bisect.bisect_left(tokens, end, key=lambda token: characters(token)[0])
            labels[first:last] = ids[first:last]
    return Tokenized(Sample(ids, labels), beyond, bool(beyond and spans))


def _encode_start(tokenizer: Tokenizer, data: bytes, wanted: int) -> tuple[tokenizers.Encoding, int]:
    """At least the first `wanted` tokens, if there are so many, and about how many follow."""
    size = _WHOLE_BYTES
    while True:
        encoding = tokenizer.encode(data[:size].decode(errors="ignore"))
        if size >= len(data):
            return encoding, 0
        per_byte = max(len(encoding), 1) / size
        if len(encoding) >= wanted:
            return encoding, max(1, round((len(data) - size) * per_byte))
        del encoding
        needed = min(len(data), round(wanted / per_byte))
        if size == MAX_BYTES or needed > MAX_BYTES or needed * per_byte > MAX_TOKENS:
            raise RowError(
                f"the sample would keep about {needed:,} bytes of text, or {round(needed * per_byte):,} "
                f"tokens. The limits are {MAX_BYTES:,} bytes and {MAX_TOKENS:,} tokens. Lower "
                "data.max_length, or split the row."
            )
        size = min(MAX_BYTES, max(needed, size) * 9 // 8)
