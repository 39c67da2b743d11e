"""What a pass over a batch came to, put together from every rank's report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from odc.balance import Measurement, Span, Timeline
from odc.training.planner import Planned, check_agreement


class Ran(NamedTuple):
    """One microbatch, or one part of a split sample."""

    items: Sequence[int]
    owner: int
    """The rank that the plan gave it to."""
    start: float
    end: float


class Report(NamedTuple):
    """One rank's account of a pass. It travels as JSON."""

    plan_digest: int
    ran: Sequence[Sequence]
    terms: Sequence[Sequence[float]]
    """A row for each item of `ran`, in order."""
    squared_norm: float
    peak_bytes: int


@dataclass(frozen=True)
class Outcome:
    """The same on every rank."""

    terms: dict[str, np.ndarray]
    """Each term's value for each item, in the batch's order, wherever it ran."""
    gradient_norm: float
    timeline: Timeline
    measurements: list[Measurement]
    """Of the microbatches of whole samples."""
    peak_bytes: int
    """The most GPU memory that any rank has used so far."""

    @classmethod
    def of(cls, planned: Planned, reports: Sequence[Report]) -> "Outcome":
        check_agreement(report.plan_digest for report in reports)
        work = [(rank, Ran(*each)) for rank, report in enumerate(reports) for each in report.ran if each[0]]
        spans, measurements = _times(planned, work)
        return cls(
            terms=_terms(planned, work, [row for report in reports for row in report.terms]),
            gradient_norm=sum(report.squared_norm for report in reports) ** 0.5,
            timeline=Timeline(len(reports), tuple(spans)),
            measurements=measurements,
            peak_bytes=max(report.peak_bytes for report in reports),
        )


def _terms(
    planned: Planned, work: list[tuple[int, Ran]], rows: list[Sequence[float]]
) -> dict[str, np.ndarray]:
    batch, order = planned.batch, [item for _, ran in work for item in ran.items]
    parts = {split.sample: len(split.ranks) for split in planned.plan.splits}
    assert Counter(order) == dict.fromkeys(range(len(batch.lengths)), 1) | parts, "each must run exactly once"
    totals = np.zeros((len(batch.lengths), len(batch.denominators)))
    np.add.at(totals, order, rows)
    return dict(zip(batch.denominators, totals.T, strict=True))


def _times(planned: Planned, work: list[tuple[int, Ran]]) -> tuple[list[Span], list[Measurement]]:
    splits = {split.sample: split for split in planned.plan.splits}
    # A split begins when its last member arrives: until then the others wait in their first layer.
    begins: defaultdict[int, float] = defaultdict(float)
    for _, ran in work:
        begins[ran.items[0]] = max(begins[ran.items[0]], ran.start)
    spans, measurements = [], []
    for rank, (items, owner, _, end) in work:
        start, lengths = min(begins[items[0]], end), tuple(planned.batch.lengths[item] for item in items)
        label = f"{len(items)} samples" if len(items) > 1 else f"sample {items[0]}"
        if split := splits.get(items[0]):
            spans.append(Span(rank, start, end, label, split.tokens[split.ranks.index(rank)], split=True))
        else:
            spans.append(Span(rank, start, end, label, sum(lengths), stolen=owner != rank))
            if samples := planned.batch.sample_lengths:
                lengths = tuple(length for item in items for length in samples[item])
            measurements.append(Measurement(rank, lengths, end - start))
    return spans, measurements
