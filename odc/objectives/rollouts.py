"""Where rollouts come from: sampled by the ranks, or read from a file."""

import json
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from odc.data import IGNORE, DataOptions, Dataset, Prompt, Sample, Tokenizer
from odc.data.columns import Fields, is_column, mapped_fields
from odc.data.files import find_files, read_rows
from odc.data.keys import words
from odc.data.rows import RowError, brief
from odc.errors import UsageError
from odc.models import Rollout, Sampler
from odc.objectives.base import Services
from odc.objectives.experience import Experience, Scored
from odc.objectives.rewards import REWARDS, Answer, Reward

_ROLLOUT_COLUMNS = ("group", "reward")


class Phases(defaultdict[str, float]):
    """Seconds by phase."""

    def __init__(self) -> None:
        super().__init__(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[phase] += time.perf_counter() - started


def holds_rollouts(data: DataOptions) -> bool:
    """Whether the first row to train on has `group` and `reward`."""
    assert data.path is not None
    mapped, file = mapped_fields(data.columns), find_files(data.path, "data.path")[0]
    rows: Any = read_rows(file, lambda name: is_column(name, mapped))
    with closing(rows):
        row = next(rows, None)
    if row is None:
        return False
    try:
        fields = Fields(row, mapped, frozenset(map(words, data.ignored_keys)))
    except RowError as error:
        raise UsageError(f"{row.place}: {error}") from None
    missing = [column for column in _ROLLOUT_COLUMNS if column not in fields]
    # Read as a prompt, a rollout would have its own answer taken for the ground truth.
    if len(missing) == 1:
        raise UsageError(f"{row.place}: the row {_lacks(missing[0])} {fields.listing()}")
    return not missing


def _lacks(column: str) -> str:
    return (
        f"has no {column}, which rollouts made elsewhere need. Name its column with data.columns.{column}, "
        "or set objective.rollouts=sample if the rows are prompts."
    )


class Recorded:
    """Rollouts made elsewhere. A group is all rows of the file with one `group`, wherever they stand."""

    def __init__(self, dataset: Dataset[Sample], where: str, scale: bool) -> None:
        numbers: dict[str, int] = {}
        # A rollout counts once in its group, though `data.turns=each` makes several samples of it.
        firsts = np.flatnonzero(dataset.starts_row).tolist()
        rewards, groups = np.zeros(len(firsts)), np.zeros(len(firsts), np.int64)
        for row, first in enumerate(firsts):
            extras = dataset.extras(first)
            if missing := [column for column in _ROLLOUT_COLUMNS if column not in extras]:
                raise UsageError(f"{where}: {dataset.place(first)} {_lacks(missing[0])}")
            rewards[row] = extras["reward"]
            groups[row] = numbers.setdefault(json.dumps(extras["group"], sort_keys=True), len(numbers))
        rows = np.cumsum(dataset.starts_row) - 1
        self._dataset = dataset
        self.scored = Scored(*(array[rows] for array in Scored.of(rewards, groups, scale)))

    def experience(self, rows: Sequence[int]) -> Experience:
        scored = Scored(*(array[list(rows)] for array in self.scored))
        return Experience.of([self._dataset[row] for row in rows], scored)


class Request(NamedTuple):
    """Prompts that train in one step, or are evaluated together."""

    rows: Sequence[int]
    entropy: tuple[int, ...]
    """With a prompt's row, all that its rollouts' random numbers depend on."""


class Sampling:
    """Samples groups from the current weights, and scores them."""

    def __init__(
        self,
        dataset: Dataset[Prompt],
        where: str,
        sampler: Sampler,
        reward: Reward,
        tokenizer: Tokenizer | None,
        scale: bool,
    ) -> None:
        self._dataset, self._where, self._sampler = dataset, where, sampler
        self._reward, self._tokenizer, self._scale = reward, tokenizer, scale

    def experiences(
        self, requests: Sequence[Request], services: Services, phases: Phases
    ) -> list[Experience]:
        """Collective. Ranks meet when they take the weights, and again when all have finished."""
        group, size = services.group, self._sampler.group_size
        jobs = [(row, (*request.entropy, row)) for request in requests for row in request.rows]
        # Dealt by length, so that each rank gets prompts of every size.
        order = sorted(range(len(jobs)), key=lambda job: self._dataset.lengths[jobs[job][0]])
        mine = order[group.rank :: group.size]
        with phases.timing("weights"):
            model = services.whole_model()
        with phases.timing("sample"):
            with group.together():
                prompts = [self._dataset[jobs[job][0]].input_ids for job in mine]
                seeds = [np.random.SeedSequence(jobs[job][1]).generate_state(size, np.uint64) for job in mine]
                sampled = self._sampler.sample(model, prompts, [each.tolist() for each in seeds])
                with phases.timing("reward"):
                    records = [
                        (job, [self._record(jobs[job][0], rollout) for rollout in rollouts])
                        for job, rollouts in zip(mine, sampled, strict=True)
                    ]
            everyone = dict(record for each in group.exchange(records) for record in each)
        phases["sample"] -= phases["reward"]
        in_order = (everyone[job] for job in range(len(jobs)))
        return [self._experience(each.rows, [next(in_order) for _ in each.rows]) for each in requests]

    def _record(self, row: int, rollout: Rollout) -> list[Any]:
        """A rollout and its reward, as JSON values."""
        tokens = rollout.tokens if rollout.cut_off else rollout.tokens[:-1]
        reward = self._score(row, Answer(self._dataset[row], tokens.copy(), rollout.cut_off, self._tokenizer))
        return [rollout.tokens.tolist(), rollout.log_probs.tolist(), rollout.cut_off, reward]

    def _score(self, row: int, answer: Answer) -> float:
        try:
            value: Any = self._reward(answer)
        except Exception as error:  # It is the user's code.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        else:
            with suppress(TypeError, ValueError, OverflowError):
                if math.isfinite(value):
                    return float(value)
            problem = f"gave {brief(value)}, not a finite number,"
        shown = brief(answer.text if self._tokenizer else answer.tokens.tolist())
        name, place = REWARDS.describe(self._reward)["type"], self._dataset.place(row)
        raise UsageError(
            f"objective.reward={name} {problem} for the answer {shown} to {place} ({self._where})."
        )

    def _experience(self, rows: Sequence[int], groups: list[list[list[Any]]]) -> Experience:
        samples, old = [], []
        for row, records in zip(rows, groups, strict=True):
            prompt = self._dataset[row].input_ids
            for tokens, log_probs, *_ in records:
                labels = np.append(np.full_like(prompt, IGNORE), tokens)
                samples.append(Sample(np.append(prompt, tokens), labels))
                old.append(np.pad(np.array(log_probs, np.float32), (len(prompt) - 1, 1)))
        _, _, cut_off, rewards = zip(*(record for records in groups for record in records), strict=True)
        numbers = np.repeat(np.arange(len(rows)), self._sampler.group_size)
        scored = Scored.of(np.array(rewards), numbers, self._scale)
        return Experience.of(samples, scored, cut_off=np.array(cut_off), old=np.concatenate(old))
