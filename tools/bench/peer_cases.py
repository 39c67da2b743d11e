"""What the benchmark against transformers runs: a model, and one step's samples for each case."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from odc.cli.lengths import DATA_SUFFIXES, open_source
from odc.data import DataOptions, Sample, load_dataset, load_tokenizer
from odc.errors import UsageError

ACCURACY = "accuracy"
PEER = "peer"
TUNED = "tuned peer"
"""It runs in the peer's process."""
FAMILY = "transformers"
"""The side that takes the family of that name, with fused kernels, even where `gpt` would do."""
FP8 = "fp8"
"""The side `fused` with `train.fp8`."""
TORCHAO = {f"torchao-{setting}": setting for setting in ("tensorwise", "rowwise", "liger")}
"""The sides of peer_fp8.py, which run only tuned."""
FLOAT8_PEER = "torchao"
"""What the records of all those sides count as."""
PEERS = (PEER, *TORCHAO)
_ACCURACY_SHARES = (0.076, 0.023, 0.011, 0.005)


@dataclass(frozen=True)
class Settings:
    cases: tuple[str, ...]
    preset: str
    """A shape of peer_shapes.py, or the tiny model that stands in for it."""
    max_length: int
    step_tokens: int
    """In a step of equal lengths."""
    file_tokens: int
    """About how many a step from a file has."""
    repeats: int
    tokenizer: str | None
    attentions: tuple[str, ...]
    """The peer's back ends to try."""
    profile: Path | None
    side: str = PEER
    """`peer`, `transformers`, or a value of `train.kernels`."""
    only_best: bool = False
    """Whether the peer runs only tuned, and on the first of `attentions`."""
    fixed_tuning: bool = False
    turn: Path | None = None
    """A file that appears when the device is this process's. Until then the process prepares."""

    def samples(self, case: str, vocabulary: int) -> list[Sample]:
        """The same in every process."""
        if is_data(case):
            tokenizer = load_tokenizer(self.tokenizer) if self.tokenizer else None
            rows = load_dataset(
                case, DataOptions(max_length=self.max_length), tokenizer, None, where="--case"
            )
            picked = (rows[int(index)] for index in self._representative(rows.lengths))
            # The weights are random, so any tokenizer's ids will do.
            return [
                Sample(ids % vocabulary, np.where(labels < 0, labels, labels % vocabulary))
                for ids, labels in picked
            ]
        generator = np.random.default_rng(0)
        return [
            Sample(ids, ids) for ids in (generator.integers(vocabulary, size=n) for n in self.lengths(case))
        ]

    def lengths(self, case: str) -> list[int]:
        """Of a case that trains every token."""
        if case == ACCURACY:
            return [max(2, round(share * self.max_length)) for share in _ACCURACY_SHARES]
        if case.isdecimal():
            if not 2 <= int(case) <= self.max_length:
                raise UsageError(f"--case {case}: a length is from 2 to --max-length, {self.max_length}.")
            return [int(case)] * max(1, self.step_tokens // int(case))
        lengths = np.array(open_source(case, None, self.max_length).lengths).clip(2)
        if not len(lengths):
            raise UsageError(f"--case {case}: give a file of lengths, not a distribution.")
        return lengths[self._representative(lengths)].tolist()

    def _representative(self, lengths: np.ndarray) -> np.ndarray:
        """The rows at evenly spaced quantiles of length. So few random ones could miss the long tail."""
        count = math.ceil(self.file_tokens / lengths.mean())
        return np.argsort(lengths, kind="stable")[
            ((np.arange(count) + 0.5) * len(lengths) / count).astype(int)
        ]


def is_data(case: str) -> bool:
    return bool(DATA_SUFFIXES.intersection(Path(case).suffixes[-2:]))
