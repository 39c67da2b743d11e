"""Turns one row into samples: tokenizes it, masks it and fits it to the length limit."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from odc.data.chat import ChatTemplate, Span
from odc.data.columns import Fields, fold, mapped_fields
from odc.data.conversations import all_turns, each_turn, prompt_of
from odc.data.dataset import IGNORE, Kind, Sample, count_targets
from odc.data.keys import (
    Findings,
    as_number,
    is_switch,
    may_be_mask,
    read_switches,
    refuse_if_meaningful,
    refuse_media,
    words,
)
from odc.data.layouts import Chat, Example, Text, as_pair, as_prompt, as_sample, rollout
from odc.data.options import DataOptions
from odc.data.rows import Row, RowError
from odc.data.token_rows import FROM_TOKENIZERS, Ids
from odc.data.tokenizer import Tokenizer
from odc.data.tokenizing import Tokenized, tokenize
from odc.errors import UsageError, printable


@dataclass
class Item:
    """A sample, a pair or a prompt, after fitting. One that was dropped has no samples."""

    samples: list[Sample]
    length: int
    """Of its longest sample, before any cut."""
    counts: list[str] = field(default_factory=list)
    """The fields of the report that count it."""


@dataclass
class Encoded:
    """What became of a row. It has several items only under `data.turns=each`."""

    place: str
    items: list[Item]
    extras: dict[str, Any]
    findings: Findings
    used: list[str]
    unused: list[str]


class Encoder:
    """A function of one row, which several threads may call at once."""

    def __init__(
        self, kind: Kind, options: DataOptions, tokenizer: Tokenizer | None, vocab_size: int | None
    ) -> None:
        self._kind = kind
        self._options = options
        self._mapped = mapped_fields(options.columns)
        self._ignored = frozenset(map(words, options.ignored_keys))
        self._tokenizer = tokenizer
        self._template = None
        if tokenizer and tokenizer.chat_template:
            self._template = ChatTemplate(tokenizer, options.chat_template_kwargs)
        self._vocab_size = vocab_size or (tokenizer.vocab_size if tokenizer else 2**31)

    def __call__(self, row: Row) -> Encoded:
        try:
            return self._encode(Fields(row, self._mapped, self._ignored), row.place)
        except RowError as error:
            raise UsageError(printable(f"{row.place}: {error}", keep="")) from None

    def _encode(self, fields: Fields, place: str) -> Encoded:
        has_template, findings = self._template is not None, fields.findings
        extras: dict[str, Any] = {}
        if self._kind == "sft":
            example, extras = as_sample(fields, has_template), rollout(fields)
            trained = self._is_trained(fields)
            items = [self._fit([each], trained, findings) for each in self._samples(example, findings)]
        elif self._kind == "pairs":
            pair, trained = as_pair(fields, has_template), self._is_trained(fields)
            sides = [each for side in pair for each in self._samples(side, findings)]
            if len(sides) > 2:
                raise RowError("a side of the pair has several turns to train. Set data.turns=together.")
            if all(map(_opens_with_targets, pair)):
                _share_prompt(*(side.sample for side in sides))
            items = [self._fit(sides, trained, findings)]
        else:
            example, extras = as_prompt(fields, has_template)
            items = [self._fit([self._prompt(example, findings)], self._is_trained(fields), findings)]
        others = [name for name, value in fields.unused().items() if value is not None]
        if self._kind == "prompts":  # The reward is given them.
            return Encoded(place, items, extras, findings, fields.used + others, [])
        return Encoded(place, items, extras, findings, fields.used, others)

    def _is_trained(self, fields: Fields) -> bool:
        """Judge the columns that the layout did not read, and follow those that switch the whole row."""
        switches = {}
        for name, value in fields.unused().items():
            if value is None or fields.findings.ignores(name) or fold(name) in FROM_TOKENIZERS:
                continue
            if is_switch(name) and as_number(value) is not None:
                switches[name] = value
            elif self._kind == "prompts":
                refuse_media(name, value, "the row")
            else:
                refuse_if_meaningful(name, value, "the row", is_column=True)
                if _marks_messages(value, fields.peek("messages")[0]):
                    raise may_be_mask(name, value, "the row")
        fields.used += switches
        return read_switches(switches, "the row") is not False

    def _fit(self, sides: list[Tokenized], trained: bool, findings: Findings) -> Item:
        limit, overlong = self._options.max_length, self._options.overlong
        length = max(len(side.sample.input_ids) + side.beyond for side in sides)
        too_long = length > limit
        if too_long and overlong == "error":
            raise RowError(
                f"the sample has {'about ' * any(side.beyond for side in sides)}{length} tokens, over "
                f"data.max_length={limit}. Raise that, or set data.overlong to truncate or drop."
            )
        # A prompt that is cut loses its question or its generation header.
        if too_long and (overlong == "drop" or self._kind == "prompts"):
            return Item([], length, ["dropped_overlong"])
        samples = [side.sample for side in sides]
        had_targets = trained and all(
            side.trains_beyond or count_targets(side.sample.labels) for side in sides
        )
        if too_long:  # Copies, so that the whole arrays are freed.
            samples = [Sample(ids[:limit].copy(), labels[:limit].copy()) for ids, labels in samples]
        if not trained:
            samples = [Sample(ids, np.full_like(ids, IGNORE)) for ids, _ in samples]
        has_targets = had_targets and (not too_long or all(count_targets(each.labels) for each in samples))
        if (not has_targets and (had_targets or self._kind == "pairs")) or (
            not trained and self._kind == "prompts"
        ):
            return Item([], length, ["dropped_untrained"])
        if self._kind == "pairs" and np.array_equal(samples[0].input_ids, samples[1].input_ids):
            findings.note("with equal sides")
        untrained = self._kind == "sft" and not has_targets
        return Item(samples, length, ["truncated"] * too_long + ["untrained"] * untrained)

    def _samples(self, example: Example, findings: Findings) -> Iterator[Tokenized]:
        if isinstance(example, Ids):
            sample = self._given(example)
            if _looks_shifted(sample):
                findings.note("with labels that look shifted, though each must stand at its own token")
            yield Tokenized(sample)
        elif isinstance(example, Text):
            yield self._text(example, findings)
        elif self._options.turns == "each":
            for text, spans in each_turn(self._chat_template(), example, findings):
                yield self._tokenize(text, spans)
        else:
            yield self._tokenize(*all_turns(self._chat_template(), example, findings))

    def _text(self, example: Text, findings: Findings) -> Tokenized:
        eos = self._need_tokenizer().eos_id
        if eos is None:
            raise RowError("the tokenizer has no EOS token. Set eos_token in tokenizer_config.json.")
        text = example.prompt + example.completion
        tokenized = self._with_bos(self._tokenize(text, [(len(example.prompt), len(text))]), example)
        if not example.completion.strip():
            findings.note("with no text to train")
        if example.prompt:
            findings.note("joined without a chat template")
        ids, labels = tokenized.sample
        if len(ids) and labels[-1] == eos:
            return tokenized
        self._check_range(np.array([eos]), "the tokenizer gives")
        return tokenized._replace(sample=Sample(np.append(ids, eos), np.append(labels, eos)))

    def _prompt(self, example: Example, findings: Findings) -> Tokenized:
        if isinstance(example, Ids):
            tokenized = Tokenized(self._given(example))
        elif isinstance(example, Chat):
            tokenized = self._tokenize(prompt_of(self._chat_template(), example, findings), [])
        else:
            tokenized = self._with_bos(self._tokenize(example.prompt, []), example)
        ids = tokenized.sample.input_ids
        if not len(ids):
            raise RowError("the prompt is empty.")
        return tokenized._replace(sample=Sample(ids, np.full_like(ids, IGNORE)))

    def _with_bos(self, tokenized: Tokenized, text: Text) -> Tokenized:
        tokenizer, (ids, labels) = self._need_tokenizer(), tokenized.sample
        bos = tokenizer.bos_id
        if bos is None or not tokenizer.adds_bos or ids[:1].tolist() == [bos]:
            return tokenized
        self._check_range(np.array([bos]), "the tokenizer gives")
        sample = Sample(np.insert(ids, 0, bos), np.insert(labels, 0, IGNORE if text.prompt else bos))
        return tokenized._replace(sample=sample)

    def _tokenize(self, text: str, spans: list[Span]) -> Tokenized:
        tokenized = tokenize(self._need_tokenizer(), text, spans, self._options.max_length)
        self._check_range(tokenized.sample.input_ids, "the tokenizer gives")
        return tokenized

    def _given(self, row: Ids) -> Sample:
        self._check_range(row.input_ids, "input_ids holds")
        self._check_range(row.labels[row.labels != IGNORE], f"labels (where {IGNORE} means untrained) holds")
        return Sample(*row)

    def _check_range(self, ids: np.ndarray, subject: str) -> None:
        outside = ids[ids.view(np.uint64) >= self._vocab_size]  # As unsigned, a negative id is huge.
        if len(outside):
            raise RowError(
                f"{subject} the id {outside[0]}, outside the vocabulary of {self._vocab_size}. "
                "Use the tokenizer that belongs to the model."
            )

    def _need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise RowError("the row holds text, but there is no tokenizer. Set model.tokenizer.")
        return self._tokenizer

    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            advice = self._need_tokenizer().template_advice()
            raise RowError(f"the row is a conversation, but the tokenizer has no chat template. {advice}")
        return self._template


def _marks_messages(value: Any, messages: Any) -> bool:
    """Whether `value` has a 0 or a 1 for each message, and some of each."""
    is_as_long = isinstance(value, list) and isinstance(messages, list) and len(value) == len(messages)
    return is_as_long and set(map(as_number, value)) == {0, 1}


def _looks_shifted(sample: Sample) -> bool:
    """Whether the labels name the next token, and so would train the model to predict two ahead."""
    ids, labels = sample.input_ids, sample.labels[:-1]
    trained = labels != IGNORE
    return bool((labels == ids[1:])[trained].all() and (labels != ids[:-1])[trained].any())


def _opens_with_targets(side: Example) -> bool:
    """Whether all that first follows the prompt is trained: not a tool's result, and not switched off."""
    if not isinstance(side, Chat):
        return True
    return side.context in side.trained_turns() and all(
        part.trained is not False for part in side.messages[side.context].parts
    )


def _share_prompt(*sides: Sample) -> None:
    """Start both sides' targets together: the prompt's last token may merge with one answer only."""
    starts = [np.flatnonzero(side.labels != IGNORE) for side in sides]
    if not all(len(start) for start in starts):
        return
    shared = min(start[0] for start in starts)
    differing = np.flatnonzero(sides[0].input_ids[:shared] != sides[1].input_ids[:shared])
    shared = differing[0] if len(differing) else shared
    for side, start in zip(sides, starts, strict=True):
        side.labels[shared : start[0]] = side.input_ids[shared : start[0]]
        if shared == 0:  # Nothing is shared, so the pair is to be dropped.
            side.labels[:] = IGNORE
