"""Fused operations of an MLP: a gated activation, and the ways to and from its experts.

They run on Triton's kernels on a GPU, and elsewhere on `Reference`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable


def gate(
    gates: torch.Tensor,
    ups: torch.Tensor | None = None,
    gelu: bool = False,
    scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(gates) * ups`, each row times its scale. The activation is SiLU, or GELU in its tanh form.

    Without `ups`, they are the second half of each row of `gates`.
    """
    rows = (each if each is None else each.flatten(0, -2).contiguous() for each in (gates, ups))
    result = _Gate.apply(*rows, scales, gelu)
    return result if gates.ndim == 2 else result.unflatten(0, gates.shape[:-1])


class Assignment(NamedTuple):
    """The pairs of a token and one of its experts, as rows in the order of their experts."""

    experts: torch.Tensor
    """Each row's."""
    tokens: torch.Tensor
    """Each row's."""
    pairs: torch.Tensor
    """Each row's index among the router's choices, once they are flattened."""
    places: torch.Tensor
    """(tokens, experts for each token): the row of each choice."""
    ends: torch.Tensor
    """Where each expert's rows end, as int32."""

    @classmethod
    def of(cls, choices: torch.Tensor, expert_count: int) -> "Assignment":
        experts, pairs = choices.flatten().int().sort(stable=True)
        places = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=pairs.device))
        every = torch.arange(expert_count, dtype=torch.int32, device=pairs.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        return cls(experts, pairs // choices.shape[1], pairs, places.view(choices.shape), ends)

    def spread(self, hidden: torch.Tensor) -> torch.Tensor:
        """For each row, its token's."""
        return _Route.apply(hidden, self, True)

    def collect(self, rows: torch.Tensor) -> torch.Tensor:
        """For each token, the sum of its rows."""
        return _Route.apply(rows, self, False)


class Reference:
    """What the kernels compute: in fp32, with each result rounded once."""

    @staticmethod
    def gate(gates: torch.Tensor, ups: torch.Tensor, scales: torch.Tensor | None, gelu: bool) -> torch.Tensor:
        result = (F.gelu(gates.float(), approximate="tanh") if gelu else F.silu(gates.float())) * ups
        return (result if scales is None else result * scales[:, None]).to(gates.dtype)

    @staticmethod
    def gate_gradients(
        gates: torch.Tensor,
        ups: torch.Tensor,
        scales: torch.Tensor | None,
        gelu: bool,
        grad_output: torch.Tensor,
        grad_gates: torch.Tensor,
        grad_ups: torch.Tensor,
    ) -> torch.Tensor | None:
        """Fills the last two, and returns the gradient of the scales in fp32."""
        inputs = [
            None if each is None else each.detach().float().requires_grad_() for each in (gates, ups, scales)
        ]
        with torch.enable_grad():
            result = Reference.gate(*inputs, gelu)  # type: ignore[call-arg, arg-type]
        found = torch.autograd.grad(
            result, [each for each in inputs if each is not None], grad_output.float()
        )
        grad_gates.copy_(found[0])
        grad_ups.copy_(found[1])
        return None if scales is None else found[2]

    @staticmethod
    def sum_places(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return rows[places].float().sum(1).to(rows.dtype)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gates: torch.Tensor, ups: torch.Tensor | None, scales: torch.Tensor | None, gelu: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(gates, ups, scales)
        ctx.gelu = gelu
        return _kernels_for(gates).gate(*_apart(gates, ups), scales, gelu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gates, ups, scales = ctx.saved_tensors
        gradients = torch.empty_like(gates), None if ups is None else torch.empty_like(ups)
        grad_scales = _kernels_for(gates).gate_gradients(
            *_apart(gates, ups), scales, ctx.gelu, grad_output.contiguous(), *_apart(*gradients)
        )
        return *gradients, grad_scales, None


class _Route(torch.autograd.Function):
    """Spreading and collecting are each other's gradient, so neither needs atomics or a sort."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, assignment: Assignment, spreads: bool) -> torch.Tensor:
        ctx.assignment, ctx.spreads = assignment, spreads
        if spreads:
            return values.index_select(0, assignment.tokens)
        return _kernels_for(values).sum_places(values.contiguous(), assignment.places)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Route.apply(grad_output, ctx.assignment, not ctx.spreads), None, None


def _apart(gates: torch.Tensor, ups: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    return gates.chunk(2, 1) if ups is None else (gates, ups)


def _kernels_for(tensor: torch.Tensor) -> Any:
    if not tensor.is_cuda:
        return Reference
    from odc.kernels.fused import mlp_kernels  # Triton comes only with PyTorch's GPU builds.

    return mlp_kernels
