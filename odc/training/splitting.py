"""Joins a plan's splits to the model: packs this rank's part, and hands the model split attention."""

import dataclasses
from collections.abc import Sequence

import torch

from odc.balance.plan import Split, longest_sample
from odc.comm import Accumulator, Connection
from odc.comm.accumulate import Direct
from odc.comm.daemon import Daemon
from odc.data import Sample
from odc.errors import UsageError
from odc.models import LanguageModel, Packed, pack
from odc.models.attention import Kernel
from odc.models.packing import Segments
from odc.sharding.ordered_split import OrderedExchange
from odc.sharding.split import KeyExchange, SplitExchange
from odc.training.config import Config
from odc.training.planner import check_agreement


def may_split(config: Config, model: LanguageModel) -> bool:
    return config.policy.splits and config.objective.splits_samples and model.splits_samples


def check_fits(longest: int, microbatch_tokens: int, sharers: int) -> None:
    """`sharers` is how many ranks can share a sample."""
    if longest > longest_sample(sharers, microbatch_tokens):
        where = f" on each of {sharers} ranks" if sharers > 1 else ", and this run cannot split it"
        raise UsageError(
            f"A sample has {longest} tokens, more than train.microbatch_tokens={microbatch_tokens}{where}. "
            "Raise that limit, or lower data.max_length."
        )


class Splitter:
    def __init__(
        self,
        config: Config,
        connection: Connection,
        model: LanguageModel,
        longest: int,
        tokens: int,
        dtype: torch.dtype,
    ) -> None:
        """Collective. `longest` is the most tokens in a sample, and `tokens` in a microbatch."""
        self._group = connection.group
        self._digests, self._digest = connection.counters(1), 0
        part = min(tokens, longest), model.keys_and_values_per_token, dtype
        self._exchange: KeyExchange
        if config.train.deterministic:
            self._exchange = OrderedExchange(connection, longest, *part)
        else:
            self._exchange = SplitExchange(connection, _accumulator_for(connection), *part)

    def announce(self, digest: int) -> None:
        """Of the plan. Called before each step, whose start then orders it before any peer's `pack`."""
        self._digests.fetch_add(self._group.rank, 0, digest - self._digest)
        self._digest = digest

    def pack(self, split: Split, samples: Sequence[Sample]) -> Packed:
        """This rank's part of the one sample in `samples`."""
        # A member with another plan would never come.
        check_agreement(self._digests.fetch_add(rank, 0, 0) for rank in split.ranks)
        (sample,), device = samples, self._group.device
        spans = dict(zip(split.ranks, split.spans, strict=True))
        mine, attention = spans[self._group.rank], self._exchange.attention(spans)
        # By the length of the prefix. Made once, since each is a copy to the device.
        shapes = {
            stop: (Segments.of([stop - start], device), Segments.of([stop], device)) for start, stop in mine
        }

        def attend(kernel: Kernel, *tensors: torch.Tensor) -> torch.Tensor:
            return attention(lambda q, k, v: kernel(q, k, v, *shapes[len(k)]), *tensors)

        packed = pack([sample] * len(mine), device, spans=[range(*span) for span in mine], attention=attend)
        # To the objective, the spans are one sample.
        whole = Segments.of([sum(packed.lengths)], device)
        return dataclasses.replace(
            packed,
            lengths=whole.lengths,
            boundaries=whole.boundaries,
            target_counts=(len(packed.targets),),
            largest_part=max(split.tokens),
        )

    def close(self) -> None:
        self._exchange.close()


def _accumulator_for(connection: Connection) -> Accumulator:
    """Collective. Members wait for these sums in every layer, so they skip the daemon wherever they can."""
    group = connection.group
    return Direct() if all(group.exchange(all(map(connection.can_add_to, group.peers)))) else Daemon()
