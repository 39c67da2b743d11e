"""A linear layer whose three products run in FP8. See [Note: one scale a row]."""

from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from odc.kernels.fp8 import reference
from odc.kernels.fp8.cast import Cast

_PADDED_TOKENS = 128  # Transposed rows then start on whole cache lines.


def kernels_for(tensor: torch.Tensor) -> ModuleType:
    if not tensor.is_cuda:
        return reference
    from odc.kernels.fp8 import launch  # Triton comes only with PyTorch's GPU builds.

    return launch


class Fp8Linear(nn.Linear):
    """It has the parameters of `nn.Linear`, and keeps the same input for backward."""

    replaces_weight = False
    """Whether casting a gathered weight frees its storage, and the casts serve until FSDP2 fills that again.

    That spares casting it for each microbatch, in no more memory. Nothing else may then read its values.
    """
    _by_rows: Cast | None = None
    _by_columns: Cast | None = None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.to(self.weight.dtype).contiguous()
        output = _Linear.apply(inputs, self, self.weight, self.bias)
        if inputs.numel():
            rows = inputs.detach().view(-1, self.in_features)
            self.fill(output.view(-1, self.out_features), kernels_for(rows).cast(rows))
        return output

    @torch.no_grad()
    def fill(self, output: torch.Tensor, inputs: Cast) -> torch.Tensor:
        """Write the layer's result into `output`, unseen by autograd.

        Recomputation stops once backward has all that it needs, which an autograd function hands over only
        when its `forward` has returned. So a function returns its output empty, and a closing product that
        follows here is left out.
        """
        kernels_for(output).multiply(inputs, self._cast_weight(), self.bias, output.detach(), fast=True)
        return output

    def input_gradient(self, grad_output: Cast) -> torch.Tensor:
        result = self.weight.new_empty(len(grad_output.values), self.in_features)
        kernels_for(result).multiply(grad_output, self._transposed_weight(), None, result, fast=True)
        return result

    def weight_gradient(self, grad_output: Cast, inputs: Cast) -> torch.Tensor:
        """A token's term has the product of its two scales, and each operand takes half the shift."""
        result, scales = torch.empty_like(self.weight), grad_output.scales * inputs.scales
        kernels, common, rows = (
            kernels_for(result),
            scales.amax(),
            len(scales) + -len(scales) % _PADDED_TOKENS,
        )
        left, right = (
            kernels.transpose(each.values, scales, common, rows, part, 2)
            for part, each in enumerate((grad_output, inputs))
        )
        kernels.multiply(Cast(left, common), Cast(right, torch.ones_like(common)), None, result, fast=False)
        return result

    def drop_casts(self) -> None:
        """Free what `replaces_weight` has kept, once FSDP2 has resharded the weight."""
        self._by_rows = self._by_columns = None

    def _cast_weight(self) -> Cast:
        weight = self.weight
        if not self.replaces_weight:
            return kernels_for(weight).cast(weight)
        if (storage := weight.untyped_storage()).size():
            self._by_columns = None
            self._by_rows = kernels_for(weight).cast(weight)
            storage.resize_(0)
        assert self._by_rows is not None
        return self._by_rows

    def _transposed_weight(self) -> Cast:
        """It is made only when backward asks, since in forward the host is less far ahead of the GPU."""
        by_rows = self._cast_weight()
        by_columns = self._by_columns or _transposed(by_rows)
        if self.replaces_weight:
            self._by_columns = by_columns
        return by_columns


def _transposed(weight: Cast) -> Cast:
    (rows, width), common = weight.values.shape, weight.scales.amax()
    values = kernels_for(common).transpose(*weight, common, rows, 0, 1)
    return Cast(values, common.expand(width).contiguous())


class _Linear(torch.autograd.Function):
    """Its output is for `Fp8Linear.fill` to write."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, layer: Fp8Linear, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.layer = layer
        return inputs.new_empty(*inputs.shape[:-1], layer.out_features)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, (inputs,), (wants_input, _, wants_weight, wants_bias) = (
            ctx.layer,
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        if not grad_output.numel():
            return grad_output.new_empty(*grad_output.shape[:-1], layer.in_features), None, None, None
        kernels, rows = kernels_for(grad_output), grad_output.contiguous().view(-1, layer.out_features)
        gradient, grad_input, grad_weight = kernels.cast(rows), None, None
        if wants_weight:
            grad_weight = layer.weight_gradient(gradient, kernels.cast(inputs.view(-1, layer.in_features)))
        if wants_input:
            grad_input = layer.input_gradient(gradient).view(*grad_output.shape[:-1], -1)
        return grad_input, None, grad_weight, rows.sum(0) if wants_bias else None
