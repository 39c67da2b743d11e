"""What a Gated DeltaNet layer has in place of attention: a short convolution, and a recurrence.

Both run on the spans of a microbatch: in one ragged call of flash-linear-attention where that can run, and
otherwise in plain PyTorch. chaining.py carries the recurrence from one span to the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from odc.kernels import fla_kernels
from odc.kernels.layout import Segments


@dataclass(frozen=True)
class Convolution:
    """One layer's causal convolution. Tensors are (tokens, channels)."""

    layer: int
    weight: torch.Tensor
    """(channels, window)"""
    bias: torch.Tensor | None
    silu: bool
    """Whether SiLU follows."""

    @property
    def window(self) -> int:
        """How many tokens it takes, the current one included."""
        return self.weight.shape[1]

    def on_samples(self, samples: Segments, rows: torch.Tensor) -> torch.Tensor:
        return self(rows, samples.lengths, None)

    def __call__(
        self, rows: torch.Tensor, lengths: tuple[int, ...], tails: torch.Tensor | None
    ) -> torch.Tensor:
        """`tails` is (segments, window, channels): the rows before each segment. Without it they are zero."""
        if fla_kernels.can_run(rows.device, rows.dtype):
            return fla_kernels.convolve(rows, lengths, tails, self.weight, self.bias, self.silu)
        tails = rows.new_zeros(len(lengths), self.window, rows.shape[1]) if tails is None else tails
        joined = torch.cat(
            [each for pair in zip(tails, rows.split(list(lengths)), strict=True) for each in pair]
        )
        result = F.conv1d(
            F.pad(joined.T, (self.window - 1, 0)), self.weight[:, None], self.bias, groups=rows.shape[1]
        )
        result = torch.cat(result.T.split([n for length in lengths for n in (self.window, length)])[1::2])
        return F.silu(result) if self.silu else result


@dataclass(frozen=True)
class DeltaRule:
    """One layer's gated delta rule.

    Its inputs are queries, keys and values as (tokens, heads, size), and then the logarithm of each token's
    decay and the rate of its update, as (tokens, heads).
    """

    layer: int
    function: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    """The plain form, for one sequence, with the arguments of fla's `chunk_gated_delta_rule`."""
    normalizes: bool
    """Whether queries and keys are first brought to a length of 1."""

    def on_samples(self, samples: Segments, *inputs: torch.Tensor) -> torch.Tensor:
        return self.run(inputs, samples.lengths, None)[0]

    def run(
        self, inputs: Sequence[torch.Tensor], lengths: tuple[int, ...], starts: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """All outputs and, given the state that each segment starts from, the states at their ends."""
        if fla_kernels.can_run(inputs[2].device, inputs[2].dtype):
            return fla_kernels.delta_rule(inputs, lengths, starts, self.normalizes)
        outputs, ends = [], []
        for n, segment in enumerate(
            zip(*(each[None].split(list(lengths), 1) for each in inputs), strict=True)
        ):
            output, end = self.function(
                *segment[:3],
                g=segment[3],
                beta=segment[4],
                initial_state=None if starts is None else starts[n : n + 1],
                output_final_state=True,
                use_qk_l2norm_in_kernel=self.normalizes,
            )
            outputs.append(output.squeeze(0))
            ends.append(end)
        return torch.cat(outputs), None if starts is None else torch.cat(ends)


Recurrent = Convolution | DeltaRule
