"""Packs a microbatch that is more than whole samples end to end: parts of samples, and prefix trees."""

import dataclasses
from collections.abc import Sequence
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np
import torch

from odc.balance import SharedMicrobatch, Workload
from odc.balance.plan import Part
from odc.balance.trees import Tree
from odc.errors import UsageError
from odc.kernels.layout import Segments
from odc.kernels.repeats import DistinctTargets
from odc.kernels.transfer import send
from odc.models.packing import UNTRAINED, Packed
from odc.schedule.exchange import Contexts, Meeting
from odc.schedule.routes import Trade, keys_by_rank, most_states, spans_of_trees
from odc.schedule.samples import Tokens


class Share(NamedTuple):
    """A rank's share of a microbatch that it runs with others."""

    shared: SharedMicrobatch
    rank: int
    workload: Workload
    meeting: Meeting

    def pack(self, samples: Sequence[Tokens], device: torch.device) -> Packed:
        shared, workload, parts = self.shared, self.workload, self.shared.parts[self.rank]
        held = [(each, workload.tree(each)) for each in shared.samples_of(self.rank)]
        pieces = [(tree, parts.get(each, ((0, tree.tokens),))) for each, tree in held]
        follows = {split.sample for split in shared.splits if split.ranks[0] != self.rank}
        return dataclasses.replace(
            _pack(pieces, samples, device),
            attention=self.meeting.attend,
            recurrence=self.meeting.recur,
            largest_part=max(shared.tokens_of(rank, workload.lengths) for rank in shared.parts),
            most_keys=max(keys_by_rank(self.meeting.spans).values()),
            most_states=most_states(self.meeting.spans),
            add_up=self._add_up,
            counted_elsewhere=tuple(each in follows for each, tree in held for _ in tree.lengths),
        )

    def _add_up(self, sums: torch.Tensor) -> torch.Tensor:
        """`sums` has a number for each of this rank's samples. Those of split samples become totals."""
        splits = self.shared.splits
        held = [
            self.rank in split.ranks for split in splits for _ in self.workload.tree(split.sample).lengths
        ]
        mine = send(np.flatnonzero(held), sums.device)
        trade = Trade.of({pair: 1 for split in splits for pair in permutations(split.ranks, 2)}, self.rank)
        zeros = sums.new_zeros(len(held), *sums.shape[1:])
        totals = self.meeting.add_up(zeros.index_copy(0, mine, sums[: len(mine)]), trade)
        return torch.cat([totals[mine], sums[len(mine) :]])


def pack_trees(trees: Sequence[Tree], samples: Sequence[Tokens], device: torch.device) -> Packed:
    """Whole trees, on this rank alone."""
    pieces: list[tuple[Tree, Part]] = [(tree, ((0, tree.tokens),)) for tree in trees]
    spans = spans_of_trees((tree, {0: part}) for tree, part in pieces)
    return dataclasses.replace(
        _pack(pieces, samples, device),
        attention=(contexts := Contexts(spans, 0)).attend,
        recurrence=contexts.recur,
        largest_part=sum(tree.tokens for tree in trees),
        most_keys=keys_by_rank(spans)[0],
        most_states=most_states(spans),
    )


def _pack(pieces: Sequence[tuple[Tree, Part]], samples: Sequence[Tokens], device: torch.device) -> Packed:
    """These rows of these trees. A target goes with its row, and targets keep the order of `samples`."""
    expected = [n for tree, _ in pieces for _, n in sorted(zip(tree.places, tree.lengths, strict=True))]
    if (given := [len(ids) for ids, _ in samples]) != expected:
        raise UsageError(
            f"The microbatch was planned for samples of {expected} tokens, and was given {given}. Where "
            "samples are split or share prefixes, pack all of a microbatch's items in one call, in their "
            "order."
        )
    tokens: list[np.ndarray] = []
    positions, rows, targets, sample_rows, left = [], [], [], [], iter(samples)
    for tree, part in pieces:
        own, first = list(islice(left, len(tree.lengths))), sum(map(len, tokens))
        here = np.concatenate([np.arange(*span) for span in part])
        packed_at = np.full(tree.tokens, -1)
        packed_at[here] = first + np.arange(len(here))
        ids, paths = _lay_out(tree, own)
        tokens.append(ids[here])
        positions += [np.arange(*run) for span in part for run in tree.positions(*span)]
        for (_, labels), path in zip(own, paths, strict=True):
            successors, at = np.asarray(labels, np.int64)[1:], packed_at[path[:-1]]
            trained = (successors != UNTRAINED) & (at >= 0)
            rows.append(at[trained])
            targets.append(successors[trained])
            sample_rows.append(packed_at[path])
    segments = Segments.of([len(each) for each in tokens], device)
    on_host = np.concatenate(rows), np.concatenate(targets)
    sent = send(on_host[0], device), send(on_host[1], device)
    return Packed(
        input_ids=send(np.concatenate(tokens), device),
        positions=send(np.concatenate(positions), device),
        boundaries=segments.boundaries,
        lengths=segments.lengths,
        rows=sent[0],
        targets=sent[1],
        distinct=DistinctTargets.among(*on_host, sent),
        target_counts=tuple(map(len, targets)),
        longest_sample=max(given),
        sample_rows=sample_rows,
    )


def _lay_out(tree: Tree, samples: Sequence[Tokens]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The token in each of the tree's rows, and for each sample the rows of its tokens."""
    ids, path, paths = np.empty(tree.tokens, np.int64), np.empty(0, np.int64), {}
    for place, common, start, stop in zip(
        tree.places, tree.common, tree.starts, tree.starts[1:], strict=False
    ):
        input_ids = np.asarray(samples[place][0])
        if not np.array_equal(ids[path[:common]], input_ids[:common]):
            raise UsageError(
                f"The microbatch was planned for samples that have their first {common} tokens in common, "
                "and those that it was given do not. Pack the samples that the step has read, in their order."
            )
        ids[start:stop] = input_ids[common:]
        paths[place] = path = np.concatenate([path[:common], np.arange(start, stop)])
    return ids, [paths[place] for place in range(len(samples))]
